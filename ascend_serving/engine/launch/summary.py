"""What a resolved launch comes to: the start-up table, `check`, and the labels on /metrics."""

import math
from typing import Any

from ascend_serving.config.launch.line import LaunchLine
from ascend_serving.config.launch.resolve import Launch
from ascend_serving.config.sources.emulation import emulated_device


def summarise(line: LaunchLine, launch: Launch) -> dict[str, Any]:
    policy = launch.policy
    vllm_chunks = line.chunked_prefill_flag is not False and line.model.can_chunk
    summary: dict[str, Any] = {
        "device": line.device.value,
        "emulated": emulated_device(),
        "scheduler": "ascend" if policy else "vllm",
        "chunked_prefill": policy.chunking if policy else vllm_chunks,
        "prefix_caching": line.caches_prefixes(launch.prefix_caching),
        "cache_sharing": launch.sharing if launch.sharing != "all" or line.key_tenants else None,
        "max_model_len": line.model.max_length,
        "max_num_batched_tokens": launch.budget,
        "max_num_seqs": launch.seats,
        "tensor_parallel_size": line.tensor_parallel if line.tensor_parallel > 1 else None,
        "graph_mode": launch.graph.name is not None,
        "graph_backend": launch.graph.name,
        "graph_capture_sizes": list(launch.graph.sizes) or None,
        "swap_gib": launch.swap_bytes / (1 << 30) or None,
    }
    if policy:
        summary |= {
            "chunk_size": policy.step_tokens if policy.chunking else None,
            "buffer_tokens": launch.buffer_tokens,
            "policy": policy.policy.value,
            "order": policy.order.value,
            "ttft_ms": _milliseconds(policy.target.ttft),
            "max_ttft_ms": _milliseconds(policy.target.max_ttft),
            "tpot_ms": _milliseconds(policy.target.tpot),
            "itl_ms": _milliseconds(policy.max_gap),
        }
    if cache := launch.cache:
        summary["eviction"] = cache.settings.eviction.value
        summary["pinned_tokens"] = sum(len(pin.tokens) for pin in cache.pins) or None
    return summary


def _milliseconds(seconds: float) -> float | None:
    return None if seconds == math.inf else round(seconds * 1000, 3)


def as_table(summary: dict[str, Any]) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, bool):
            return "on" if value else "off"
        return f"{value:g}" if isinstance(value, float) else str(value)

    rows = [f"  {name:<24}{cell(value)}" for name, value in summary.items() if value is not None]
    return "\n".join(rows)

"""The keys that old vllm-ascend releases read for our sections' work, and today's spellings."""

from collections.abc import Iterator, Mapping
from typing import Any

from ascend_serving.config.schema import SCHEDULER, TORCHAIR, TURBO

OVERLAPS = "vLLM overlaps scheduling with the device instead"
_NO_TORCHAIR = "vllm-ascend has removed the TorchAir backend"
_OVERLAP_EXPERTS = 'use "multistream_overlap_shared_expert": true at the top level'
_DERIVED_SIZES = f'"enabled": true in {TURBO} derives the sizes from --max-num-seqs'

# Before 0.9, graph mode had no section of its own.
TOP_LEVEL = {
    "enable_graph_mode": f'use "{TURBO}": {{"enabled": true}}, or the same in {TORCHAIR}',
    "torchair_graph_batch_sizes": f"use graph_batch_sizes in {TURBO} or {TORCHAIR}",
    "torchair_graph_batch_sizes_init": _DERIVED_SIZES,
    "use_cached_npu_graph": f'{_NO_TORCHAIR}. For graph mode, use "enabled": true in {TURBO}',
    "chunked_prefill_for_mla": f'use "chunked_prefill_enabled": true in {SCHEDULER}',
}

# Besides its own keys, the old scheduler took every field of vLLM's scheduler settings.
IN_SCHEDULER = {
    "max_long_partial_prefills": 'use "order": "shortest" to let short prompts overtake',
    "max_num_partial_prefills": "use admission.prefill_max_requests",
    "long_prefill_token_threshold": "use chunk_size to limit a step",
    "enable_pd_transfer": "prefill and decode share one set of seats, --max-num-seqs",
    "decode_max_num_seqs": "use --max-num-seqs",
    "num_scheduler_steps": OVERLAPS,
    "multi_step_stream_outputs": OVERLAPS,
    "cuda_graph_sizes": f"use graph_batch_sizes in {TURBO}",
    "delay_factor": "use slo to pace prefill",
    "scheduler_delay_factor": "use slo to pace prefill",
    "num_lookahead_slots": "use --speculative-config",
    "runner_type": "use --runner",
    "send_delta_data": "vLLM always sends its workers only what changed",
    "is_multimodal_model": "vLLM reads this from the model",
    "max_num_encoder_input_tokens": "vLLM derives this from the size of a step",
    "encoder_cache_size": "vLLM derives this from the size of a step",
} | {
    key: "use --" + key.replace("_", "-")
    for key in (
        "async_scheduling",
        "disable_chunked_mm_input",
        "disable_hybrid_kv_cache_manager",
        "enable_prefix_caching",
        "max_model_len",
        "max_num_batched_tokens",
        "max_num_seqs",
        "scheduler_cls",
        "stream_interval",
    )
}

IN_TORCHAIR = {
    "graph_batch_size": "use graph_batch_sizes",
    "graph_batch_sizes_init": _DERIVED_SIZES,
    "enable_kv_nz": 'on a decode node, use "enable_kv_nz": true at the top level',
    "enable_multistream_moe": _OVERLAP_EXPERTS,
    "enable_multistream_shared_expert": _OVERLAP_EXPERTS,
} | dict.fromkeys(
    (
        "enable_frozen_parameter",
        "enable_multistream_mla",
        "enable_super_kernel",
        "enable_view_optimize",
        "mode",
        "use_cached_graph",
        "use_cached_kv_cache_bytes",
    ),
    f"{_NO_TORCHAIR}, and ascend_compilation_config tunes today's",
)

_SECTIONS: dict[tuple[str, ...], dict[str, str]] = {
    (SCHEDULER,): IN_SCHEDULER,
    (TURBO,): {},
    (TURBO, SCHEDULER): IN_SCHEDULER,
    (TORCHAIR,): IN_TORCHAIR,
}


def without_retired(config: Mapping[str, Any], path: tuple[str, ...] = ()) -> dict[str, Any]:
    """The config, less the retired keys inside our sections."""
    return {
        key: without_retired(value, (*path, key)) if _is_section(path, key, value) else value
        for key, value in config.items()
        if key not in _SECTIONS.get(path, ())
    }


def retired_notices(config: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[str]:
    retired = _SECTIONS.get(path, TOP_LEVEL)
    for key, value in config.items():
        if key in retired:
            yield f"{'.'.join((*path, key))} has no effect: {retired[key]}."
        elif _is_section(path, key, value):
            yield from retired_notices(value, (*path, key))


def _is_section(path: tuple[str, ...], key: str, value: Any) -> bool:
    return (*path, key) in _SECTIONS and isinstance(value, Mapping)

"""vllm-ascend's own keys of `--additional-config`: its schedulers, and the keys it has removed."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ascend_serving.config.modelarts.retired import TOP_LEVEL
from ascend_serving.config.schema import SchedulerKeys

KeyPath = tuple[str, ...]
SECTION = "scheduler_config"
RECOMPUTE = "recompute_scheduler_enable"


@dataclass(frozen=True)
class OtherScheduler:
    selected_by: str
    advice: str = "Remove one of them."


_ADVICE = {
    RECOMPUTE: "Remove {key}, which vllm-ascend takes only on a decode node.",
    "decoder_append_prefill_enable": (
        "Ours does not send a request back to the prefill node when its history is not cached. "
        "Remove one of them."
    ),
    "dyntra_lb_config": "Ours does not balance KV memory between ranks. Remove one of them.",
    "profiling_chunk_config": "Ours does not size chunks for pipeline stages. Remove one of them.",
    "batch_job_sched_config": "Ours does not group requests into jobs. Remove one of them.",
    "short_request_first_config": (
        'Remove {key}: with an slo or "order": "shortest", ours lets short prompts overtake.'
    ),
    "SLO_limits_for_dynamic_batch": "Remove {key}, and give its limit as tpot_ms in our slo.",
}

# Some release since 0.9 documented or read each of these, and a later one does not.
_REMOVED = """
    SLO_limits_for_dynamic_batch ascend_compilation_config.fuse_allreduce_rms
    c8_enable_reshape_optim dp_allreduce_on_npu draft_window_size dynamic_eplb dynamic_spec_config
    enable_async_exponential enable_dsa_cp enable_flashcomm2_parallel_size enable_matmul_allreduce
    enable_mc2_hierarchy_comm enable_npugraph_ex enable_prefetch enable_prefill_optimizations
    enable_reduce_sample enable_sleep_mode_extra_cleanup enable_sparse_c8 expert_map_path
    expert_map_record_path expert_tensor_parallel_size flashcomm2_parallel_size gate_eplb
    hamming_sparse init_redundancy_expert kv_cache_dtype layer_sharding lmhead_tensor_parallel_size
    multistream_overlap_gate num_iterations_eplb_update num_wait_worker_iterations
    oproj_tensor_parallel_size profiling_chunk_config scheduler_config.profiling_chunk_config
    weight_prefetch_config
"""


def other_schedulers(config: Mapping[str, Any], kv_role: str | None) -> Iterator[OtherScheduler]:
    """Ours runs on top of balance scheduling and the recompute scheduler."""
    for key, advice in _ADVICE.items():
        # On a prefill node, vllm-ascend ignores the recompute scheduler.
        fits = key == RECOMPUTE and kv_role in ("kv_producer", "kv_consumer")
        if not fits and (name := selecting_key(config, key)):
            yield OtherScheduler(name, advice.format(key=name))


def recomputes(config: Mapping[str, Any], kv_role: str | None) -> bool:
    return kv_role == "kv_consumer" and bool(selecting_key(config, RECOMPUTE))


def selecting_key(config: Mapping[str, Any], key: str) -> str | None:
    """Where the line switches a scheduler on. As in vllm-ascend, the nested key wins."""
    path = (SECTION, key) if _has(config, (SECTION, key)) else (key,)
    value = config[SECTION][key] if len(path) > 1 else config.get(key)
    if key == "SLO_limits_for_dynamic_batch":
        selected = value not in (None, -1)
    else:
        selected = _is_true(value.get("enabled") if isinstance(value, Mapping) else value)
    return ".".join(path) if selected else None


def _is_true(value: Any) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        return bool(value)


def keys_without_effect(config: Mapping[str, Any]) -> list[KeyPath]:
    """The top-level keys of which we say that they have no effect."""
    return [(key,) for key in config if key in TOP_LEVEL or key in SchedulerKeys.model_fields]


def removed_keys(config: Mapping[str, Any]) -> list[KeyPath]:
    """The keys on the line that some version of vllm-ascend no longer takes."""
    paths = (tuple(name.split(".")) for name in _REMOVED.split())
    return [path for path in paths if _has(config, path)]


def _has(config: Any, path: Iterable[str]) -> bool:
    for key in path:
        if not isinstance(config, Mapping) or key not in config:
            return False
        config = config[key]
    return True


def without(config: Mapping[str, Any], paths: Collection[KeyPath]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if (key,) not in paths}
    for key in kept.keys() & {path[0] for path in paths}:
        kept[key] = without(kept[key], [path[1:] for path in paths if path[0] == key])
    return kept

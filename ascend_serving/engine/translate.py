"""vLLM's objects as the policy's plain data."""

import math
from typing import Any

from ascend_serving.config.schema import read_request_keys
from ascend_serving.scheduler.job import Job, Target
from ascend_serving.scheduler.overload import Refusal
from ascend_serving.scheduler.settings import Engine

_REFUSAL_PREFIX = "ascend_serving:"


def describe_engine(scheduler: Any) -> Engine:
    config = scheduler.vllm_config
    parallel = config.parallel_config
    shards = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    # Sliding-window and state-space layers stop growing, each at its own size.
    groups = [
        (spec.block_size * shards, spec.max_memory_usage_bytes(config) // spec.page_size_bytes)
        for spec in (group.kv_cache_spec for group in scheduler.kv_cache_config.kv_cache_groups)
    ]

    def blocks_for(tokens: int) -> int:
        return sum([min(-(-tokens // size), most) for size, most in groups])

    return Engine(
        seats=scheduler.max_num_running_reqs,
        step_tokens=scheduler.max_num_scheduled_tokens,
        max_length=scheduler.max_model_len,
        total_blocks=scheduler.kv_cache_manager.block_pool.get_num_free_blocks(),
        blocks_for=blocks_for,
        decode_tokens=1 + scheduler.num_spec_tokens,
        graph_sizes=tuple(config.compilation_config.cudagraph_capture_sizes or ()),
        max_loras=config.lora_config.max_loras if config.lora_config else math.inf,
    )


def make_job(request: Any, default: Target, arrival: float, max_length: int) -> Job:
    # vLLM turns an omitted max_tokens into the rest of the context.
    limited = request.num_prompt_tokens + request.max_tokens < max_length
    return Job(
        id=request.request_id,
        arrival=arrival,
        prefill=request.num_tokens,
        max_tokens=request.max_tokens if limited else None,
        target=_target(request.sampling_params, default),
        lora=request.lora_request.lora_int_id if request.lora_request else None,
    )


def _target(params: Any, default: Target) -> Target:
    if params is None or not params.extra_args:
        return default
    try:
        keys = read_request_keys(params.extra_args)
    except ValueError:  # a caller went around the input processor; the engine must live
        return default
    return Target(
        ttft=keys.ttft_ms / 1000 if keys.ttft_ms else default.ttft,
        tpot=keys.tpot_ms / 1000 if keys.tpot_ms else default.tpot,
    )


def refusal_reason(refusal: Refusal) -> str:
    """The `stop_reason` that carries a refusal to the API process."""
    return _REFUSAL_PREFIX + refusal.value


def refusal_in(output: Any) -> Refusal | None:
    """The refusal that ended an output, if one did."""
    reason = output.stop_reason
    if output.finish_reason == "error" and str(reason).startswith(_REFUSAL_PREFIX):
        return Refusal(reason.removeprefix(_REFUSAL_PREFIX))
    return None

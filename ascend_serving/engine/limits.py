"""What vLLM's engine allows, as the policy's plain data."""

import math
from typing import Any

from ascend_serving.scheduler.settings import Engine


def describe_engine(scheduler: Any, pinned_blocks: int) -> Engine:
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
        total_blocks=scheduler.kv_cache_manager.block_pool.get_num_free_blocks() - pinned_blocks,
        blocks_for=blocks_for,
        decode_tokens=1 + scheduler.num_spec_tokens,
        graph_sizes=tuple(config.compilation_config.cudagraph_capture_sizes or ()),
        max_loras=config.lora_config.max_loras if config.lora_config else math.inf,
    )

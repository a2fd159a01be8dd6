"""What vLLM's engine allows, as the policy's plain data."""

import functools
import math
from collections.abc import Callable
from typing import Any

from ascend_serving.scheduler.settings import Engine

_LENGTHS_KEPT = 1 << 16


def describe_engine(scheduler: Any, pinned_blocks: int) -> Engine:
    config = scheduler.vllm_config
    transfer = config.kv_transfer_config
    return Engine(
        seats=scheduler.max_num_running_reqs,
        step_tokens=scheduler.max_num_scheduled_tokens,
        max_length=scheduler.max_model_len,
        total_blocks=scheduler.kv_cache_manager.block_pool.get_num_free_blocks() - pinned_blocks,
        blocks_for=_block_counter(scheduler),
        decode_tokens=1 + scheduler.num_spec_tokens,
        graph_sizes=tuple(config.compilation_config.cudagraph_capture_sizes or ()),
        max_loras=config.lora_config.max_loras if config.lora_config else math.inf,
        min_chunk=scheduler.cache_config.block_size if scheduler.aligns_to_blocks else 1,
        preempts=transfer is None or transfer.kv_role != "kv_producer",
    )


def _block_counter(scheduler: Any) -> Callable[[int], int]:
    """vLLM's own managers count, since windows, states and compression each have their rules."""
    manager, request_id = scheduler.kv_cache_manager, object()
    groups = scheduler.kv_cache_config.kv_cache_groups
    # A state that is copied from block to block holds both for a step.
    copies = scheduler.aligns_to_blocks * sum(
        hasattr(group.kv_cache_spec, "mamba_cache_mode") for group in groups
    )

    @functools.lru_cache(_LENGTHS_KEPT)
    def blocks_for(tokens: int) -> int:
        if not tokens:
            return 0
        blocks = manager.coordinator.get_num_blocks_to_allocate(
            request_id=request_id,
            num_tokens=min(tokens + scheduler.num_lookahead_tokens, scheduler.max_model_len),
            new_computed_blocks=manager.empty_kv_cache_blocks.blocks,
            num_encoder_tokens=0,
            total_computed_tokens=0,
            num_tokens_main_model=tokens,
            apply_admission_cap=True,
        )
        manager.coordinator.free(request_id)  # some managers note each id that they are asked about
        return blocks + copies * (tokens > scheduler.cache_config.block_size)

    return blocks_for

"""What vLLM's engine allows, as the policy's plain data."""

import functools
import math
from collections.abc import Callable
from typing import Any

from ascend_serving.engine.compat import kv
from ascend_serving.engine.compat.drafts import draft_lengths
from ascend_serving.engine.compat.scheduler import BLOCKS_KEPT
from ascend_serving.scheduler.settings import Engine

_LENGTHS_KEPT = 1 << 16


def describe_engine(scheduler: Any, pinned_blocks: int) -> Engine:
    config = scheduler.vllm_config
    transfer = config.kv_transfer_config
    # A state that is copied from block to block holds both for a step.
    copies = scheduler.aligns_to_blocks * sum(kv.holds_state(scheduler))
    return Engine(
        seats=scheduler.seats,
        step_tokens=_step_tokens(scheduler),
        max_length=scheduler.max_model_len,
        total_blocks=_usable_blocks(scheduler.kv_cache_manager) - pinned_blocks,
        blocks_for=_block_counter(scheduler, scheduler.num_lookahead_tokens, copies),
        least_blocks_for=_block_counter(scheduler),
        draft_lengths=draft_lengths(scheduler),
        graph_sizes=tuple(config.compilation_config.cudagraph_capture_sizes or ()),
        max_loras=config.lora_config.max_loras if config.lora_config else math.inf,
        min_chunk=_min_chunk(scheduler),
        preempts=scheduler.may_displace and (transfer is None or transfer.kv_role != "kv_producer"),
        decode_node=transfer is not None and transfer.kv_role == "kv_consumer",
        has_connector=scheduler.connector is not None,
        host_tier=transfer is not None and "Offload" in (transfer.kv_connector or ""),
        # The prefill node's clock starts before ours, and the copy takes time too.
        fetch_within=BLOCKS_KEPT.get() / 2,
    )


def _usable_blocks(manager: Any) -> int:
    """vllm-ascend 0.23 lets a model with states go on only while a block is free besides."""
    spare = kv.count_blocks(manager, 2, 2, computed=1) - kv.count_blocks(manager, 2, 2)
    return manager.block_pool.get_num_free_blocks() - max(0, spare)


def _min_chunk(scheduler: Any) -> int:
    block = scheduler.cache_config.block_size if scheduler.aligns_to_blocks else 1
    # An aligned chunk never leaves a single token, so the last may be longer by one.
    return max(block, scheduler.chunk_alignment) + (scheduler.chunk_alignment > 1)


def _step_tokens(scheduler: Any) -> int:
    """Some drafters add slots to each request. A step that left them no room would skip decodes."""
    speculation = scheduler.vllm_config.speculative_config
    slots = scheduler.seats * speculation.max_num_new_slots_for_drafting if speculation else 0
    room = scheduler.scheduler_config.max_num_batched_tokens - slots
    most = scheduler.max_num_scheduled_tokens
    return min(most, room) if room >= scheduler.seats * (1 + scheduler.num_spec_tokens) else most


def _block_counter(scheduler: Any, lookahead: int = 0, copies: int = 0) -> Callable[[int], int]:
    """vLLM's own managers count, since windows, states and compression each have their rules."""

    @functools.lru_cache(_LENGTHS_KEPT)
    def blocks_for(tokens: int) -> int:
        if not tokens:
            return 0
        most = min(tokens + lookahead, scheduler.max_model_len)
        blocks = kv.count_blocks(scheduler.kv_cache_manager, tokens, most)
        return blocks + copies * (tokens > scheduler.cache_config.block_size)

    return blocks_for

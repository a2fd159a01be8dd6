"""Spare a simulated scheduler the work for decodes that stay within their last block."""

from typing import Any

from ascend_serving.engine.compat.scheduler import SEATS
from ascend_serving.engine.compat.symbol import Symbol

_MANAGER = "vllm.v1.core.kv_cache_manager:KVCacheManager"
ALLOCATE = Symbol(f"{_MANAGER}.allocate_slots(self, request, num_new_tokens, ...)")
CACHE = Symbol(f"{_MANAGER}.cache_blocks(self, request, num_computed_tokens)")
NO_BLOCKS = Symbol(f"{_MANAGER}.empty_kv_cache_blocks")
BUDGET = Symbol("vllm.v1.core.sched.scheduler:Scheduler.max_num_scheduled_tokens")


class Allowance:
    """Counts decodes that are not in a scheduler's `running` against its seats and its budget."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._decodes = scheduler, 0
        self._limits = {name: getattr(scheduler, name) for name in (SEATS.name, BUDGET.name)}
        counts = scheduler.get_request_counts

        def get_request_counts() -> tuple[int, int]:
            running, waiting = counts()
            return running + self._decodes, waiting

        scheduler.get_request_counts = get_request_counts

    def withhold(self, decodes: int) -> None:
        self._decodes = decodes
        for name, limit in self._limits.items():
            setattr(self._scheduler, name, limit - decodes)


def skip_idle_accounting(scheduler: Any, drafts: int) -> None:
    """For full attention only. Such calls change nothing, and take a third of a run's time."""
    manager, size = scheduler.kv_cache_manager, scheduler.block_size
    allocate, cache = getattr(manager, ALLOCATE.name), getattr(manager, CACHE.name)
    no_blocks = getattr(manager, NO_BLOCKS.name)
    # A full block is cached once its tokens are known, which is up to two steps later.
    lag = 2 * (1 + drafts) + 1

    def is_settled(request: Any, tokens: int) -> bool:
        return tokens > request.num_prompt_tokens + lag and tokens % size > lag

    def allocate_slots(request: Any, num_new_tokens: int, *args: Any, **kwargs: Any) -> Any:
        computed = request.num_computed_tokens
        if is_settled(request, computed) and computed % size + num_new_tokens + drafts + 1 < size:
            return no_blocks
        return allocate(request, num_new_tokens, *args, **kwargs)

    def cache_blocks(request: Any, num_computed_tokens: int) -> None:
        if not is_settled(request, num_computed_tokens):
            cache(request, num_computed_tokens)

    setattr(manager, ALLOCATE.name, allocate_slots)
    setattr(manager, CACHE.name, cache_blocks)

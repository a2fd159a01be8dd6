"""Our say in what vLLM's prefix cache keeps."""

import time
from collections.abc import Iterable
from typing import Any

from vllm.v1.request import Request

from ascend_serving.config.launch.cache import CachePlan
from ascend_serving.engine.compat import kv
from ascend_serving.engine.kv.free_queue import FreeQueue
from ascend_serving.engine.log import logger
from ascend_serving.scheduler.cache.eviction import Eviction, Lane
from ascend_serving.scheduler.cache.reuse import SHARED, Lineage, ReuseModel
from ascend_serving.scheduler.job import Job
from ascend_serving.scheduler.settings import Settings

# The grain at which prompts are compared: to learn of reuse, and to wait for a shared prefix.
MARK_TOKENS = 128


class KvCache:
    """Does nothing: it serves with prefix caching off, or where vLLM keeps its own free list."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._manager = scheduler.kv_cache_manager
        self._pool = self._manager.block_pool

    def arrived(self, request: Request, job: Job, session: bool) -> None: ...

    def hits_at_stake(self, promised: int, blocks: int) -> float:
        return 0.0

    def hit_rate_when_fresh(self) -> float:
        return 0.0

    def will_run(self, jobs: Iterable[Job]) -> None: ...

    def wants(self, request_id: str, blocks: list[Any]) -> None: ...

    def releasing(self, request: Request, finished: bool) -> None: ...

    def was_reset(self) -> None: ...

    def reconfigure(self, settings: Settings) -> None: ...

    def figures(self) -> dict[str, Any]:
        return {}


class ManagedCache(KvCache):
    def __init__(self, scheduler: Any, plan: CachePlan, settings: Settings) -> None:
        super().__init__(scheduler)
        self._settings = settings
        self._is_partitioned = plan.settings.eviction is Eviction.PARTITION
        self._model = ReuseModel()
        self._queue = FreeQueue(self._pool, plan.settings, self._model)
        kv.replace_free_queue(self._pool, self._queue)
        self._stride = max(1, MARK_TOKENS // self._pool.hash_block_size)
        self._mark_tokens = self._stride * self._pool.hash_block_size
        self._live: dict[str, tuple[Lineage, Lane]] = {}

    def arrived(self, request: Request, job: Job, session: bool) -> None:
        marks = request.block_hashes[self._stride - 1 :: self._stride]
        lineage = self._model.arrived(marks, session, time.monotonic())
        lane = Lane(self._settings.label(job.tenant), lineage.own.kind, retained=session)
        self._live[request.request_id] = lineage, lane
        if kv.reads_cache(self._manager, request):
            # The last token is always computed, and with it the rest of its block.
            known = min(lineage.own.known * self._mark_tokens, job.prefill - 1)
            job.history = known - known % self._scheduler.block_size

    def hits_at_stake(self, promised: int, blocks: int) -> float:
        return self._queue.order.value_of_next(promised, blocks, time.monotonic())

    def hit_rate_when_fresh(self) -> float:
        return self._model.fresh

    def will_run(self, jobs: Iterable[Job]) -> None:
        if self._is_partitioned:
            in_use, size = self._queue.order.in_use, self._scheduler.block_size
            in_use.clear()
            for job in set(jobs):
                in_use[self._settings.label(job.tenant)] += -(
                    -max(job.prefill, job.computed) // size
                )

    def wants(self, request_id: str, blocks: list[Any]) -> None:
        self._queue.order.want(request_id, [block.block_id for block in blocks], time.monotonic())

    def releasing(self, request: Request, finished: bool) -> None:
        """Call this before vLLM frees the request's blocks."""
        if request.request_id not in self._live:
            return
        now = time.monotonic()
        lineage, lane = self._live[request.request_id]
        if finished:
            del self._live[request.request_id]
            # Some models end a tool call with a stop token of its own, and others just before it.
            self._model.released(lineage, tuple(request.output_token_ids[-2:]), now)
            self.wants(request.request_id, [])
        lane = lane._replace(kind=lineage.own.kind)
        shared_tokens = lineage.shared_marks * self._mark_tokens
        groups = self._manager.coordinator.single_type_managers
        held = self._manager.get_blocks(request.request_id).blocks
        for group, blocks in zip(groups, held, strict=False):
            shared = shared_tokens // group.block_size
            self._queue.label(blocks[:shared], lane._replace(kind=SHARED), now)
            self._queue.label(blocks[shared:], lane, now)

    def was_reset(self) -> None:
        self._queue.order.forget()

    def reconfigure(self, settings: Settings) -> None:
        self._settings = settings

    def figures(self) -> dict[str, Any]:
        order, size = self._queue.order, self._scheduler.block_size
        return {
            "retained_tokens": order.retained(time.monotonic()) * size,
            "evicted_tokens": {name: blocks * size for name, blocks in order.evicted.items()},
        }


def make_cache(scheduler: Any, plan: CachePlan | None, settings: Settings) -> KvCache:
    transfer = scheduler.vllm_config.kv_transfer_config
    # Lazy offloading walks the links of vLLM's own free list.
    lazy = transfer is not None and transfer.kv_connector_extra_config.get("lazy_offload")
    if plan is None or lazy or not scheduler.kv_cache_manager.enable_caching:
        return KvCache(scheduler)
    if missing := kv.missing_from_free_queue(FreeQueue, scheduler.kv_cache_manager.block_pool):
        logger.warning(
            "This vLLM's free list has %s, which ours lacks. vLLM's own eviction is used, and "
            "cache.eviction has no effect.", ", ".join(missing),
        )  # fmt: skip
        return KvCache(scheduler)
    return ManagedCache(scheduler, plan, settings)

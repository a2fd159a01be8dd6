"""Our eviction order, in the shape of the free list of vLLM's block pool."""

import time
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from ascend_serving.scheduler.cache.eviction import CacheSettings, FreeBlocks, Lane
from ascend_serving.scheduler.cache.reuse import TURN, ReuseModel
from ascend_serving.scheduler.job import EVERYONE_ELSE

_UNLABELLED = Lane(EVERYONE_ELSE, TURN, retained=False)


class FreeQueue:
    def __init__(self, pool: Any, settings: CacheSettings, model: ReuseModel) -> None:
        ids = [block.block_id for block in pool.free_block_queue.get_all_free_blocks()]
        self.order = FreeBlocks(settings, ids, model)
        self._blocks = pool.blocks
        self._ttl = settings.session_ttl
        self._lanes: dict[int, Lane] = {}
        self._retained_until: dict[int, float] = {}

    def label(self, blocks: Iterable[Any], lane: Lane, now: float) -> None:
        """Say where these blocks go once nobody holds them.

        A block that a live session shares with other traffic stays retained.
        """
        kept = lane._replace(retained=True)
        for block in blocks:
            if lane.retained:
                self._retained_until[block.block_id] = now + self._ttl
            retained = self._retained_until.get(block.block_id, now) > now
            self._lanes[block.block_id] = kept if retained else lane

    @property
    def num_free_blocks(self) -> int:
        return len(self.order)

    def popleft_n(self, n: int) -> list[Any]:
        taken = self.order.take(n, time.monotonic()) if n else []
        for block_id in taken:
            self._lanes.pop(block_id, None)
            self._retained_until.pop(block_id, None)
        return [self._blocks[block_id] for block_id in taken]

    def remove(self, block: Any) -> None:
        self.order.remove(block.block_id)

    def append_n(self, blocks: list[Any]) -> None:
        def lane_of(block: Any) -> Lane | None:
            return block.block_hash and self._lanes.get(block.block_id, _UNLABELLED)

        now = time.monotonic()
        for lane, group in groupby(blocks, lane_of):
            ids = [block.block_id for block in group]
            if lane:
                self.order.add(ids, lane, now)
            else:
                self.order.add_empty(ids)

    def prepend_n(self, blocks: list[Any]) -> None:
        self.order.add_empty(block.block_id for block in blocks)

    insert_before_cached = prepend_n

    def reset_cached_head(self) -> None:
        """vLLM's list marks where its cached blocks start. Ours keeps the two kinds apart."""

    def iter_blocks_after(self, cursor: Any) -> Iterator[Any]:
        blocks = self.get_all_free_blocks()
        return iter(blocks if cursor is None else blocks[blocks.index(cursor) + 1 :])

    def get_all_free_blocks(self) -> list[Any]:
        return [self._blocks[block_id] for block_id in self.order]

"""Arrival order, and the orders that move a job within it by its size."""

from collections.abc import Iterator

from ..job import TYPICAL_OUTPUT, Job
from ..step.bids import Bids
from .base import Order
from .ranked import RankedQueue

# Size is traded against waiting at this rate, so a job can be overtaken only for a bounded time.
SECONDS_PER_TOKEN = 0.004


class ByArrival(Order):
    """First come, first served. Subclasses rank differently."""

    def __init__(self) -> None:
        self._queue: RankedQueue[Job] = RankedQueue()

    def rank(self, job: Job) -> float:
        return job.arrival

    def put(self, job: Job) -> None:
        self._queue.put(job, self.rank(job))

    def discard(self, job: Job) -> None:
        self._queue.discard(job)

    def candidates(self, bids: Bids) -> Iterator[Job]:
        return iter(self._queue)

    def __len__(self) -> int:
        return len(self._queue)


class ShortestFirst(ByArrival):
    def rank(self, job: Job) -> float:
        output = TYPICAL_OUTPUT if job.max_tokens is None else job.max_tokens
        return job.arrival + _as_seconds(job.remaining + output, job)


class LongestCachedFirst(ByArrival):
    def rank(self, job: Job) -> float:
        return job.arrival - _as_seconds(job.position, job)


def _as_seconds(tokens: int, job: Job) -> float:
    """Being overtaken may use half of the longest wait, and the queue the other half."""
    return min(tokens * SECONDS_PER_TOKEN, job.fallback.max_ttft / 2)

"""Who prefills next. An order holds every job with prefill left, admitted or not."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .job import Job
from .ranked import RankedQueue

# Size is traded against waiting at this rate, so a job can be overtaken only for a bounded time.
SECONDS_PER_TOKEN = 0.004
_TYPICAL_OUTPUT = 256


@dataclass(frozen=True, slots=True)
class Outlook:
    """What an order may assume of the coming steps."""

    start: float
    prefill_time: Callable[[int, int], float]
    prefill_share: float  # of the device's time
    step_time: float


class Order:
    """First come, first served. Subclasses rank differently."""

    def __init__(self) -> None:
        self._queue = RankedQueue()

    def rank(self, job: Job) -> float:
        return job.arrival

    def put(self, job: Job) -> None:
        """Add a job, or take note that its cached prefix changed."""
        self._queue.put(job, self.rank(job))

    def discard(self, job: Job) -> None:
        self._queue.discard(job)

    def candidates(self, outlook: Outlook) -> Iterator[Job]:
        return iter(self._queue)

    def served(self, job: Job, seconds: float) -> None:
        """The job was given this much prefill time."""

    def is_late(self, job: Job) -> bool:
        return False


class ShortestFirst(Order):
    def rank(self, job: Job) -> float:
        output = _TYPICAL_OUTPUT if job.max_tokens is None else job.max_tokens
        return job.arrival + (job.remaining + output) * SECONDS_PER_TOKEN


class LongestCachedFirst(Order):
    def rank(self, job: Job) -> float:
        return job.arrival - job.computed * SECONDS_PER_TOKEN

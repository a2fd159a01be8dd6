"""Who prefills next. An order holds every job with prefill left, admitted or not."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from ..job import Job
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
    urgent: bool = False  # a less urgent class waits behind this one


class Order(ABC):
    @abstractmethod
    def put(self, job: Job) -> None:
        """Add a job, or take note that its cached prefix changed."""

    @abstractmethod
    def discard(self, job: Job) -> None: ...

    @abstractmethod
    def candidates(self, outlook: Outlook) -> Iterator[Job]:
        """Read only as far as a step needs. A job may come up twice."""

    @abstractmethod
    def __len__(self) -> int: ...

    def served(self, job: Job, seconds: float) -> None:  # noqa: B027
        """The job was given this much prefill time."""

    def charge(self, seconds: Mapping[str, float]) -> None:  # noqa: B027
        """Each tenant's part of a step, prefill and decode together."""

    def outranks_some(self, job: Job) -> bool:
        """Whether a less urgent job is waiting."""
        return False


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

    def candidates(self, outlook: Outlook) -> Iterator[Job]:
        return iter(self._queue)

    def __len__(self) -> int:
        return len(self._queue)


class ShortestFirst(ByArrival):
    def rank(self, job: Job) -> float:
        output = _TYPICAL_OUTPUT if job.max_tokens is None else job.max_tokens
        return job.arrival + (job.remaining + output) * SECONDS_PER_TOKEN


class LongestCachedFirst(ByArrival):
    def rank(self, job: Job) -> float:
        return job.arrival - job.computed * SECONDS_PER_TOKEN

"""The most urgent class first, with a way up for whoever starves."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import repeat

from ..job import BACKGROUND, Job, Payer
from ..step.bids import Bids
from .base import Order, Queued
from .ranked import RankedQueue

# A job that has gone unserved for this long earns a part of the prefill time of those above it.
AGED_AFTER = 30.0
_AGED_SHARE = 0.1


class ByPriority(Order):
    """The oldest job joins the top class once it has earned its prefill.

    Raising urgency with time alone would, in a long overload, put the whole backlog ahead of every
    urgent request. Background work never rises.
    """

    def __init__(self, new_order: Callable[[], Order], threshold: float) -> None:
        self._threshold = threshold
        self._new_order = new_order
        self._classes: dict[float, Order] = {}
        self._urgencies: RankedQueue[float] = RankedQueue()
        self._by_age: RankedQueue[Job] = RankedQueue()
        self._aged: Job | None = None
        self._earned = 0.0

    def put(self, job: Job) -> None:
        if job.urgency not in self._classes:
            self._classes[job.urgency] = self._new_order()
            self._urgencies.put(job.urgency, -job.urgency)
        self._classes[job.urgency].put(job)
        if job not in self._by_age:
            self._by_age.put(job, (job.background, job.arrival))

    def discard(self, job: Job) -> None:
        if job in self._by_age:
            self._by_age.discard(job)
            self._classes[job.urgency].discard(job)
            if not self._classes[job.urgency]:
                del self._classes[job.urgency]
                self._urgencies.discard(job.urgency)

    def candidates(self, bids: Bids) -> Iterator[Job]:
        for urgency in self._urgencies:
            yield from self._classes[urgency].candidates(bids)

    def promote(self, bids: Bids) -> None:
        if len(self._classes) - (BACKGROUND in self._classes) < 2:
            self._aged = None
            return
        top = self._urgencies.first
        oldest = next(job for job in self._by_age if job.urgency < top)
        if oldest is not self._aged or bids.start - oldest.arrival < AGED_AFTER:
            self._aged, self._earned = oldest, 0.0
        elif self._earned > bids.work(oldest):
            self.discard(oldest)
            oldest.urgency, oldest.promoted = top, True
            self.put(oldest)

    def served(self, job: Job, seconds: float) -> None:
        """The job was given this much prefill time."""
        if self._aged and job.urgency > self._aged.urgency:
            self._earned += seconds * _AGED_SHARE
        else:
            self._earned = 0.0

    def charge(self, seconds: Mapping[Payer, float]) -> None:
        """A tenant's background work must not use up the share of its other work."""
        for urgency, order in self._classes.items():
            order.charge({payer: spent for payer, spent in seconds.items() if payer[1] == urgency})

    def urgencies(self) -> Iterator[float]:
        """Of each job, the highest first."""
        for urgency in self._urgencies:
            yield from repeat(urgency, len(self._classes[urgency]))

    @property
    def oldest(self) -> Job:
        """Background work only if there is no other."""
        return self._by_age.first

    def outranks_some(self, job: Job) -> bool:
        """Whether a less urgent job is waiting."""
        return any(urgency < job.urgency for urgency in self._classes)

    def displaceable_by(self, job: Job, running: Iterable[Job]) -> list[Job]:
        """Those that must give up their seats and memory, should the job need them."""
        return [
            other
            for other in running
            if 0 < job.urgency - other.urgency >= self._threshold and not other.promoted
        ]

    def shed_before(self, job: Job, queued: Queued) -> Iterator[Job]:
        yield from queued.lesser(job)
        # Its class may have no job here, while quotas hold them all.
        yield from (self._classes.get(job.urgency) or self._new_order()).shed_before(job, queued)

    def __len__(self) -> int:
        return len(self._by_age)

"""What every order answers. An order holds every job with prefill left, admitted or not."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

from ..job import Job, Payer
from ..step.bids import Bids
from .ranked import RankedQueue

# Clients choose the names of tenants and calls, so only this many past ones are remembered.
NAMES_KEPT = 4096


class Queued:
    """The jobs that a full queue may shed."""

    def __init__(self) -> None:
        self.by_tenant: dict[str, dict[Job, None]] = {}
        self.least_urgent: RankedQueue[Job] = RankedQueue()

    def add(self, job: Job) -> None:
        self.by_tenant.setdefault(job.tenant, {})[job] = None
        self.least_urgent.put(job, (job.urgency, -job.arrival))

    def discard(self, job: Job) -> None:
        self.least_urgent.discard(job)
        del self.by_tenant[job.tenant][job]
        if not self.by_tenant[job.tenant]:
            del self.by_tenant[job.tenant]

    def lesser(self, job: Job) -> Iterator[Job]:
        """Those that are less urgent than the job, the least and newest first."""
        for other in self.least_urgent:
            if not other.promoted:
                if other.urgency >= job.urgency:
                    break
                yield other


class Order(ABC):
    @abstractmethod
    def put(self, job: Job) -> None:
        """Add a job, or take note that its cached prefix changed."""

    @abstractmethod
    def discard(self, job: Job) -> None: ...

    @abstractmethod
    def candidates(self, bids: Bids) -> Iterator[Job]:
        """Read only as far as a step needs."""

    @abstractmethod
    def __len__(self) -> int: ...

    def charge(self, seconds: Mapping[Payer, float]) -> None:  # noqa: B027
        """Each tenant's part of a step, prefill and decode together."""

    def shed_before(self, job: Job, queued: Queued) -> Iterator[Job]:
        """Those that a full queue sheds to take the job, the first to go first."""
        return iter(())

"""Bound the queue: which requests are turned away."""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import takewhile

from ..job import Job
from ..order.base import NAMES_KEPT, Order, Queued
from ..order.ranked import RankedQueue
from ..settings import Settings


class Refusal(str, Enum):
    QUEUE_FULL = "queue_full"
    TENANT_QUEUE_FULL = "tenant_queue_full"
    WAITED_TOO_LONG = "waited_too_long"
    NEVER_FITS = "never_fits"
    TOO_MANY_CHOICES = "too_many_choices"


@dataclass(frozen=True, slots=True)
class Shed:
    job: Job
    refusal: Refusal


class Backlog:
    """The requests that have never been admitted, oldest first."""

    def __init__(self) -> None:
        self.tokens = 0
        self._sizes: dict[Job, int] = {}
        self._queue = Queued()
        self._by_expiry: RankedQueue[Job] = RankedQueue()
        self._verdicts: OrderedDict[str, Refusal | None] = OrderedDict()

    def configure(self, settings: Settings, order: Order) -> None:
        """Those who are queued already stay, even over a lower limit on the queue's length."""
        self._settings, self._limits, self._order = settings, settings.queue, order
        for job in self._sizes:
            self._by_expiry.put(job, self._expiry(job))

    def shed_for(self, job: Job) -> list[Shed]:
        """Who must go for the queue to keep its limits: nobody, lesser jobs, or the new one.

        The first job of a call is judged for all of them, and the others share its fate.
        """
        if job.call is not None and job.call in self._verdicts:
            refusal = self._verdicts[job.call]
            return [Shed(job, refusal)] if refusal else []
        shed = self._make_room(job)
        if job.call is not None and job.call_size > 1:
            self._verdicts[job.call] = shed[0].refusal if shed and shed[0].job is job else None
            if len(self._verdicts) > NAMES_KEPT:
                self._verdicts.popitem(last=False)
        return shed

    def _make_room(self, job: Job) -> list[Shed]:
        size, max_queued = job.call_size, self._settings.tenant(job.tenant).max_queued
        if size > min(max_queued, self._limits.requests):
            return [Shed(job, Refusal.TOO_MANY_CHOICES)]
        if self._queued(job.tenant) + size > max_queued:
            return [Shed(job, Refusal.TENANT_QUEUE_FULL)]
        shed: list[Shed] = []
        requests, tokens = len(self._sizes), self.tokens
        lesser = self._order.shed_before(job, self._queue)
        # An empty queue takes any prompt, or one over the token limit could never be served.
        while requests and (
            requests + size > self._limits.requests
            or tokens + size * job.prefill > self._limits.tokens
        ):
            if (other := next(lesser, None)) is None:
                return [Shed(job, Refusal.QUEUE_FULL)]
            shed.append(Shed(other, Refusal.QUEUE_FULL))
            requests, tokens = requests - 1, tokens - self._sizes[other]
        return shed

    def _queued(self, tenant: str) -> int:
        return len(self._queue.by_tenant.get(tenant, ()))

    def add(self, job: Job) -> None:
        self._sizes[job] = job.prefill
        self.tokens += job.prefill
        self._queue.add(job)
        self._by_expiry.put(job, self._expiry(job))

    def discard(self, job: Job) -> None:
        if job in self._sizes:
            self.tokens -= self._sizes.pop(job)
            self._queue.discard(job)
            self._by_expiry.discard(job)

    def expired(self, now: float) -> list[Job]:
        return list(takewhile(lambda job: self._expiry(job) < now, self._by_expiry))

    def _expiry(self, job: Job) -> float:
        return job.arrival + (self._settings.tenant(job.tenant).max_wait or self._limits.wait)

    @property
    def by_tenant(self) -> Mapping[str, Collection[Job]]:
        return self._queue.by_tenant

    def __contains__(self, job: Job) -> bool:
        return job in self._sizes

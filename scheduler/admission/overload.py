"""Bound the queue: which requests are turned away."""

import math
from collections import OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import islice, takewhile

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
        self._begun: OrderedDict[str | None, None] = OrderedDict()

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
        over = int(max(0, len(self._queue.by_tenant.get(job.tenant, ())) + size - max_queued))
        own = (other for other in self._queue.lesser(job) if other.tenant == job.tenant)
        going = list(islice(own, over))
        if len(going) < over:
            return [Shed(job, Refusal.TENANT_QUEUE_FULL)]
        shed = [Shed(other, Refusal.TENANT_QUEUE_FULL) for other in going]
        requests, tokens = (
            len(self._sizes) - over,
            self.tokens - sum(map(self._sizes.__getitem__, going)),
        )
        lesser = (
            other for other in self._order.shed_before(job, self._queue) if other not in going
        )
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

    def begin(self, call: str) -> None:
        """A call has started once one of its jobs has. The others may wait for that very job."""
        if call not in self._begun:
            self._begun[call] = None
            if len(self._begun) > NAMES_KEPT:
                self._begun.popitem(last=False)
            for job in [job for job in self._sizes if job.call == call]:
                self._by_expiry.put(job, self._expiry(job))

    def fetched(self, job: Job) -> None:
        job.fetch_by = math.inf
        if job in self._sizes:
            self._by_expiry.put(job, self._expiry(job))

    def expired(self, now: float) -> list[Job]:
        return list(takewhile(lambda job: self._expiry(job) <= now, self._by_expiry))

    @property
    def next_expiry(self) -> float:
        return self._expiry(self._by_expiry.first) if self._by_expiry else math.inf

    def _expiry(self, job: Job) -> float:
        wait = self._settings.tenant(job.tenant).max_wait or self._limits.wait
        return min(job.fetch_by, math.inf if job.call in self._begun else job.arrival + wait)

    @property
    def by_tenant(self) -> Mapping[str, Collection[Job]]:
        return self._queue.by_tenant

    def __contains__(self, job: Job) -> bool:
        return job in self._sizes

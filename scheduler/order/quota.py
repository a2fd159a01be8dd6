"""A tenant's `max_running`: its further jobs wait aside, where no step has to pass over them."""

import math
from collections import Counter
from collections.abc import Callable

from ..job import Job
from .base import Order, StepForecast


class Quotas:
    def __init__(self, new_order: Callable[[], Order], limit: Callable[[str], float]) -> None:
        self._new_order = new_order
        self._limit = limit
        self._held: dict[str, Order] = {}
        self._passed: set[Job] = set()
        self._taken: Counter[str] = Counter()
        self._may_have_room: dict[str, None] = {}

    def holds(self, job: Job) -> bool:
        return job not in self._passed and self._limit(job.tenant) < math.inf

    def put(self, job: Job) -> None:
        if job.tenant not in self._held:
            self._held[job.tenant] = self._new_order()
        self._held[job.tenant].put(job)
        self._may_have_room[job.tenant] = None

    def release(self, forecast: StepForecast) -> list[Job]:
        """The jobs that now fit their tenant's quota. Each keeps its place until it ends."""
        released = []
        for tenant in self._may_have_room:
            while tenant in self._held and self._taken[tenant] < self._limit(tenant):
                job = next(self._held[tenant].candidates(forecast))
                self._held[tenant].served(job, forecast.prefill_time(job.position, job.remaining))
                self._drop(job)
                self.count(job)
                released.append(job)
        self._may_have_room.clear()
        return released

    def count(self, job: Job) -> None:
        """The job takes a place in its tenant's quota, whether or not there is room."""
        self._passed.add(job)
        self._taken[job.tenant] += 1

    def ended(self, job: Job) -> None:
        if job not in self._passed:
            self._drop(job)
            return
        self._passed.remove(job)
        self._taken[job.tenant] -= 1
        if not self._taken[job.tenant]:
            del self._taken[job.tenant]
        if job.tenant in self._held:
            self._may_have_room[job.tenant] = None

    def _drop(self, job: Job) -> None:
        if order := self._held.get(job.tenant):
            order.discard(job)
            if not order:
                del self._held[job.tenant]

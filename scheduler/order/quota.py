"""A tenant's `max_running`: its further jobs wait aside, where no step has to pass over them."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..job import Job
from .base import Order, StepForecast


@dataclass
class RankShare:
    """One rank's part of each quota: an even share, or for a contested tenant what is granted."""

    ranks: int = 1
    granted: dict[str, int] = field(default_factory=dict)  # unused places, by contested tenant

    def take(self, tenant: str, taken: int, limit: float) -> bool:
        if tenant not in self.granted:
            return taken < limit // self.ranks
        if has_place := self.granted[tenant] > 0:
            self.granted[tenant] -= 1
        return has_place


class Quotas:
    def __init__(
        self, new_order: Callable[[], Order], limit: Callable[[str], float], share: RankShare
    ) -> None:
        self._new_order = new_order
        self._limit = limit
        self._share = share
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
            limit = self._limit(tenant)
            while tenant in self._held and self._share.take(tenant, self._taken[tenant], limit):
                job = next(self._held[tenant].candidates(forecast))
                self._held[tenant].served(job, forecast.prefill_time(job.position, job.to_compute))
                self._drop(job)
                self.count(job)
                released.append(job)
        self._may_have_room.clear()
        return released

    def grant(self, ranks: int, places: Mapping[str, int]) -> None:
        """`places` names every contested tenant, with the further places that this rank gets."""
        unused, self._share.ranks = self._share.granted, ranks
        self._share.granted = {
            tenant: min(unused.get(tenant, 0) + more, len(self._held.get(tenant, ())))
            for tenant, more in places.items()
        }
        self._may_have_room = dict.fromkeys(self._held)

    def places(self) -> dict[str, tuple[int, int]]:
        """For each tenant with a quota, the places that it has here, and how many more it wants."""
        places = {}
        for tenant in (*self._taken, *self._held):
            if self._limit(tenant) < math.inf:
                held = len(self._held.get(tenant, ()))
                granted = min(self._share.granted.get(tenant, 0), held)
                places[tenant] = self._taken[tenant] + granted, held - granted
        return places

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

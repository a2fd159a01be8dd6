"""Weighted fair queuing on device time."""

import heapq
from collections.abc import Callable, Iterator, Mapping

from ..job import Job, Payer
from ..step.bids import Bids
from .base import NAMES_KEPT, Order, Queued
from .ranked import RankedQueue


class FairShares(Order):
    """Deficit round robin with no quantum: the tenant furthest behind its share goes next.

    `_used` is device time over weight. `_round` is that of the furthest behind, and a tenant that
    was idle starts from it, so it banks no credit. An order ends when it is empty, so time that
    nobody else wanted is no debt.
    """

    def __init__(self, new_order: Callable[[], Order], weight: Callable[[str], float]) -> None:
        self._new_order = new_order
        self._weight = weight
        self._orders: dict[str, Order] = {}
        self._backlogged: RankedQueue[str] = RankedQueue()
        self._used: dict[str, float] = {}
        self._round = 0.0

    def put(self, job: Job) -> None:
        if job.tenant not in self._orders:
            self._orders[job.tenant] = self._new_order()
            self._add_use(job.tenant, 0.0)
        self._orders[job.tenant].put(job)

    def discard(self, job: Job) -> None:
        if (order := self._orders.get(job.tenant)) is None:
            return
        order.discard(job)
        if not order:
            del self._orders[job.tenant]
            self._backlogged.discard(job.tenant)

    def candidates(self, bids: Bids) -> Iterator[Job]:
        """Merge the tenants' orders, charging each job in advance for the length of this step."""
        unread = iter(self._backlogged)
        heads: list[tuple[float, int, str, Iterator[Job] | None]] = []

        def read_next(place: int) -> None:
            if (tenant := next(unread, None)) is not None:
                heapq.heappush(heads, (self._used[tenant], place, tenant, None))

        read_next(0)
        while heads:
            used, place, tenant, jobs = heapq.heappop(heads)
            if jobs is None:
                jobs = self._orders[tenant].candidates(bids)
                read_next(place + 1)
            if job := next(jobs, None):
                yield job
                used += bids.work(job) / self._weight(tenant)
                heapq.heappush(heads, (used, place, tenant, jobs))

    def charge(self, seconds: Mapping[Payer, float]) -> None:
        if self._orders:
            self._round = self._used[self._backlogged.first]
        if len(self._used) > 2 * len(self._orders) + NAMES_KEPT:
            self._used = {tenant: self._used[tenant] for tenant in self._orders}
        for (tenant, _), spent in seconds.items():
            self._add_use(tenant, spent / self._weight(tenant))

    def shed_before(self, job: Job, queued: Queued) -> Iterator[Job]:
        """The newest jobs of the tenant with most queued for its weight, at this urgency."""
        peers = {
            tenant: [other for other in jobs if other.urgency == job.urgency]
            for tenant, jobs in queued.by_tenant.items()
        }

        def length(tenant: str, change: int = 0) -> float:
            return (len(peers.get(tenant, ())) + change) / self._weight(tenant)

        longest = max(peers, key=length)
        for taken, other in enumerate(reversed(peers[longest])):
            if length(longest, -taken) <= length(job.tenant, job.call_size):
                return
            yield other

    def _add_use(self, tenant: str, amount: float) -> None:
        used = self._used[tenant] = max(self._used.get(tenant, 0.0), self._round) + amount
        if tenant in self._orders:
            self._backlogged.put(tenant, used)

    def __len__(self) -> int:
        return sum(map(len, self._orders.values()))

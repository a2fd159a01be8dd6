"""A tenant's `max_running`: its further jobs wait aside, where no step has to pass over them.

The places go to the tenant's most urgent jobs, so a job may lose the one that it has.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from ..job import Job
from ..settings import Settings
from ..step.bids import Bids
from .factory import make_order
from .priority import AGED_AFTER, ByPriority


class Places(NamedTuple):
    """One rank's part in one tenant's quota."""

    taken: int = 0
    # By job id, the least urgency that would take its place.
    yield_at: Mapping[str, float] = {}
    wanted: Sequence[float] = ()  # the urgencies of those that wait, the highest first
    starved: bool = False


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
    def __init__(self, settings: Settings, share: RankShare) -> None:
        self.recalled: list[Job] = []  # their places are wanted on another rank
        self._settings = settings
        self._share = share
        self._held: dict[str, ByPriority] = {}
        self._taken: dict[str, dict[Job, None]] = {}
        self._to_review: dict[str, None] = {}

    def holds(self, job: Job) -> bool:
        """Whether the job needs a place, and has none."""
        return job not in self._taken.get(job.tenant, ()) and self._limit(job.tenant) < math.inf

    def put(self, job: Job) -> None:
        if job.tenant not in self._held:
            self._held[job.tenant] = make_order(self._settings)
        self._held[job.tenant].put(job)
        self._to_review[job.tenant] = None

    def review(self, bids: Bids) -> list[Job]:
        """Share out the places anew. Returns the jobs that have gained or lost one."""
        moved = list(self.recalled)
        for job in moved:
            self.ended(job)
        for tenant in list(self._to_review):
            while held := self._held.get(tenant):
                taken = self._taken.get(tenant, {})
                if not self._share.take(tenant, len(taken), self._limit(tenant)):
                    weakest = min(taken, key=self._weakness, default=None)
                    if weakest is None or next(held.urgencies()) < self._yields_at(weakest):
                        break
                    self.ended(weakest)
                    moved.append(weakest)
                held.promote(bids)
                job = next(held.candidates(bids))
                held.served(job, bids.work(job))
                # An order cannot promote a job over those who wait on other ranks.
                job.promoted |= self._share.ranks > 1 and _starved(job, bids.start)
                self._drop(job)
                self.count(job)
                moved.append(job)
        self._to_review.clear()
        return moved

    def grant(self, ranks: int, places: Mapping[str, int], recalled: Collection[str]) -> None:
        """`places` names every contested tenant, with the further places that this rank gets."""
        unused, self._share.ranks = self._share.granted, ranks
        self._share.granted = {
            tenant: min(unused.get(tenant, 0) + more, len(self._held.get(tenant, ())))
            for tenant, more in places.items()
        }
        self.recalled = [
            j for name in places for j in self._taken.get(name, ()) if j.id in recalled
        ]
        self._to_review = dict.fromkeys(self._held)

    def places(self, now: float) -> dict[str, Places]:
        places = {}
        for tenant in {*self._taken, *self._held}:
            if (limit := self._limit(tenant)) < math.inf:
                taken, held = self._taken.get(tenant, {}), self._held.get(tenant)
                granted = min(self._share.granted.get(tenant, 0), len(held or ()))
                places[tenant] = Places(
                    len(taken) + granted,
                    {job.id: self._yields_at(job) for job in sorted(taken, key=self._weakness)},
                    list(islice(held.urgencies(), granted, granted + int(limit))) if held else [],
                    bool(held and _starved(held.oldest, now)),
                )
        return places

    def count(self, job: Job) -> None:
        """The job takes a place in its tenant's quota, whether or not there is room."""
        self._taken.setdefault(job.tenant, {})[job] = None

    def ended(self, job: Job) -> None:
        """The job has no place from now on, and waits for none."""
        if job not in (taken := self._taken.get(job.tenant, {})):
            self._drop(job)
            return
        del taken[job]
        if not taken:
            del self._taken[job.tenant]
        if job in self.recalled:
            self.recalled.remove(job)
        if job.tenant in self._held:
            self._to_review[job.tenant] = None

    def _limit(self, tenant: str) -> float:
        return self._settings.tenant(tenant).max_running

    def _yields_at(self, job: Job) -> float:
        """The threshold protects work that would be lost, so it binds only once there is some."""
        if job.promoted:
            return math.inf
        threshold = self._settings.preemption_threshold if job.admitted else 0
        return max(job.urgency + threshold, math.nextafter(job.urgency, math.inf))

    def _weakness(self, job: Job) -> tuple[float, int, float]:
        return self._yields_at(job), job.computed, -job.arrival

    def _drop(self, job: Job) -> None:
        if order := self._held.get(job.tenant):
            order.discard(job)
            if not order:
                del self._held[job.tenant]


def _starved(job: Job, now: float) -> bool:
    return not (job.background or job.generated) and now - job.arrival >= AGED_AFTER

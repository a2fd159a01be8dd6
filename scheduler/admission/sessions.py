"""Admit sessions, not only requests: a cold start waits while it would evict histories in use.

Once the live sessions outgrow the cache, each cold start makes another session cold, and soon every
turn computes its whole history. So those in the cache go on, and the others come in one by one.
"""

import math
from collections import Counter
from collections.abc import Collection

from ..cost.model import CostModel
from ..job import NO_TARGET, Job, Payer
from ..settings import Engine, PolicyName, Settings
from .engine import EngineView

# Nobody is held while computing evicted histories takes under this part of the device's time.
_FREE_SHARE = 1 / 7
# The longest hold, in times that the device needs to compute every live session once.
# A longer one gives more turns a minute, and longer waits.
_ROTATION = 1.35
# A session that has lost this part of its history is cold: to compute that would evict the next.
_LOST = 0.05
_OF_MAX_WAIT = 2 / 3  # the rest is for the queue, or a held request would be refused
_REVIEW_SECONDS = 1.0
_RECENT_TURNS = 64


class SessionGate:
    def __init__(self, engine: Engine, view: EngineView, cost: CostModel) -> None:
        self.held: dict[Job, None] = {}
        self.recomputed = 0.0  # the seconds that evicted histories have taken, in all
        self._engine, self._view, self._cost = engine, view, cost
        self._cache_tokens = (
            engine.total_blocks * engine.max_length / engine.blocks_for(engine.max_length)
        )
        self._length = 0.0  # of a recent turn that continued a session
        self._held_work = 0.0  # the seconds to compute those who are held, as a mean
        self._paid_by = self.review_at = -math.inf

    def arrived(self, job: Job) -> None:
        if job.history:
            self._length += (job.prefill - self._length) / (_RECENT_TURNS if self._length else 1)
        has_target = job.fallback != NO_TARGET or job.background
        if has_target and _is_cold(job) and self._longest_hold(job.arrival):
            self.held[job], self.review_at = None, -math.inf

    def started(self, job: Job, cached: int, now: float) -> None:
        if job.history > cached:
            seconds = self._cost.prefill_time(cached, job.history - cached)
            self.recomputed += seconds
            # The hold moves slowly. If it fell as sessions came in, it would let in all the others.
            weight = seconds / (seconds + 2 * self._refill)
            self._held_work += weight * (sum(map(self._work, self.held)) - self._held_work)
            paid_by = max(self._paid_by, now) + seconds / _FREE_SHARE
            self._paid_by = min(paid_by, now + self._burst + 2 * self._rotation)

    def review(
        self, settings: Settings, running: Collection[Job], starting: Collection[Job], now: float
    ) -> list[Job]:
        """Let in those whose wait now outweighs the hits that they would evict."""
        self.review_at, longest = now + _REVIEW_SECONDS, self._longest_hold(now)
        promised, going = sum(map(self._new_blocks, starting)), []
        active = Counter((job.tenant, job.urgency) for job in running)
        for job in sorted(self.held, key=lambda job: (-job.urgency, job.arrival)):
            max_wait = settings.tenant(job.tenant).max_wait or settings.queue.wait
            bound, waited = min(longest, _OF_MAX_WAIT * max_wait), now - job.arrival
            # Blocks that are of no use count as taken by whoever has waited longer for them.
            ahead, promised = promised, promised + self._new_blocks(job)
            if _is_cold(job) and waited < bound:
                price = self._price(job, ahead, _delayed_by(job, active, settings))
                if price * (1 - (waited / bound) ** 2) > 1:
                    continue
            del self.held[job]
            job.held = waited
            going.append(job)
            active[job.tenant, job.urgency] += 1
        return going

    def _price(self, job: Job, promised: int, delayed: int) -> float:
        """The seconds of others' latency that one more second of its wait would save."""
        if not delayed:
            return 0.0  # the device would only stand idle
        hits = self._view.hits_at_stake(promised, self._new_blocks(job))
        # A session that comes back cold evicts another. That feeds on itself as far as the cache's
        # hits stand for more than the device could compute: under 1 for chat, near 10 for agents.
        knock_on = self._view.hit_rate_when_fresh() * self._refill
        return hits * self._work(job) * knock_on * (delayed + 1)

    def _longest_hold(self, now: float) -> float:
        """The time until recomputing is back within its free part, after a first burst."""
        if self._paid_by <= now:
            return 0.0
        return min(self._rotation, max(0.0, self._paid_by - now - self._burst))

    @property
    def _burst(self) -> float:
        """One cache full is free too, or a passing peak would hold a turn past `max_ttft_ms`."""
        return self._refill / _FREE_SHARE

    @property
    def _refill(self) -> float:
        """The seconds to compute a cache full of sessions."""
        return self.fit * self._cost.prefill_time(0, int(self._length))

    @property
    def _rotation(self) -> float:
        return _ROTATION * (self._refill + self._held_work)

    @property
    def fit(self) -> float:
        """How many sessions like the recent ones the cache holds. 0 until one has come back."""
        return self._cache_tokens / self._length if self._length else 0.0

    def _work(self, job: Job) -> float:
        return self._cost.prefill_time(job.computes_from, job.to_compute)

    def _new_blocks(self, job: Job) -> int:
        return self._engine.blocks_for(job.prefill) - self._engine.blocks_for(job.position)


def _is_cold(job: Job) -> bool:
    lost = job.history - job.computes_from
    return job.to_compute > job.prefill / 2 or lost > _LOST * job.prefill


def _delayed_by(job: Job, active: Counter[Payer], settings: Settings) -> int:
    """It waits for no less urgent job, nor for a tenant that has more of its share running."""
    peers = Counter[str]()
    for (tenant, urgency), count in active.items():
        peers[tenant] += count * (urgency >= job.urgency)
    if settings.policy is not PolicyName.WFQ:
        return peers.total()
    own = peers[job.tenant] / settings.tenant(job.tenant).weight
    return sum(n for name, n in peers.items() if n / settings.tenant(name).weight <= own)

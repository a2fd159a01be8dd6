"""What each waiting prompt bids, in missed targets for each second of its prefill."""

import math
from bisect import bisect_left
from collections.abc import Container
from dataclasses import dataclass, field
from itertools import accumulate

from ..cost.model import CostModel
from ..cost.usage import Usage
from ..job import Job
from ..order.ranked import RankedQueue

# Plans aim at this part of a time limit. The rest is for what the estimates miss.
AIM = 0.95
# At its deadline a prompt bids the first, and its part of the second. That is under one miss,
# because to serve one prompt of a crowd makes another late.
_AT_THE_DEADLINE, _SHARED_BY_ALL = 0.15, 0.45
# The part of a bid that grows from the start, or a small new prompt would wait behind a large one.
_FOR_WAITING = 0.1
# A prompt counts on getting this part of the device while its deadline nears.
_DEVICE_SHARE = 1 / 3
# The missed targets that one `ttft_ms` of prefill is worth, well before `max_ttft_ms`.
_LATENESS = 0.35
# The same, once prompts have been denied as much time as a request is allowed. It grows with the
# square, so it matters only where `tpot_ms` leaves almost no time for prefill.
_WITHHELD = 170.0
# In overload, a wait may be this many times what it would be in arrival order.
_OVERLOAD_STRETCH = 1.6
_TINY = 1e-6


@dataclass
class Bids:
    """As of the `start` of the next step, which takes `plain` seconds with no prefill.

    With any, it takes `floor` at least.
    """

    cost: CostModel
    start: float
    plain: float = 0.0
    floor: float = 0.0
    waiting: int = 1
    overloaded: bool = False  # the backlog is so long that `max_ttft` is stretched
    overdue: bool = False  # some prompt needs the whole device to keep its bound
    late_first: bool = False  # late prompts are owed their share of an overloaded device
    backlog: float = 0.0  # the seconds of prefill that wait
    oldest_wait: float = 0.0
    _bounds: list[float] = field(default_factory=list)
    _lifts: list[float] = field(default_factory=lambda: [_TINY])
    _work: dict[Job, float] = field(default_factory=dict)
    _rates: dict[Job, float] = field(default_factory=dict)

    def rate(self, job: Job) -> float:
        """The job's bid. Background work takes only time that costs nobody anything."""
        if job.background:
            return _TINY
        if (rate := self._rates.get(job)) is None:
            lift = self._lifts[bisect_left(self._bounds, job.bound)]
            rate = self._rates[job] = self._for_deadline(job) / self.work(job) + lift
        return rate

    def work(self, job: Job) -> float:
        if (seconds := self._work.get(job)) is None:
            seconds = self._work[job] = self.cost.prefill_time(job.computes_from, job.to_compute)
        return seconds

    def alone(self, job: Job) -> float:
        """How long its first token would take, if it had every step from now on."""
        return max(self.work(job) + self.plain, self.floor)

    def is_late(self, job: Job) -> bool:
        return not job.generated and self.start + self.alone(job) > job.deadline

    def deadlines(self, job: Job) -> list[float]:
        """Those for its first token that it could surely meet, the nearest first."""
        soonest = self.start + self.cost.at_worst(self.alone(job)) - job.arrival
        return [job.arrival + ttft for ttft in job.ttfts if soonest < ttft and not job.generated]

    def _for_deadline(self, job: Job) -> float:
        """More as its deadline nears, and nothing once that is lost."""
        if job.generated:  # it was preempted, and its client has had a first token
            return 1.0
        age, alone = self.start - job.arrival, self.alone(job)
        for ttft in job.ttfts:
            if age + alone < ttft:
                most = _AT_THE_DEADLINE + _SHARED_BY_ALL / self.waiting
                used = min(1.0, (age + alone / _DEVICE_SHARE) / ttft)
                return most * (used**3 + _FOR_WAITING * used)
        return 0.0

    def weigh_queue(
        self, queue: RankedQueue[Job], blocked: Container[Job], usage: Usage, free_places: float
    ) -> None:
        """Price lateness: a little from the start, and without limit at `max_ttft`.

        The `queue` is in order of that bound, and a job lifts the bids of all who are ahead of it.
        More time would not help the `blocked`, nor those who wait behind a more urgent class.
        """
        sample = queue.sample()
        if not (jobs := [job for job in sample if job not in blocked]):
            return
        top = max([job.urgency for job in jobs])
        self.waiting = round(sum([sample[job] for job in jobs]))
        self.backlog = sum([sample[job] * self.work(job) for job in jobs])
        self.oldest_wait = self.start - min([job.arrival + job.held for job in jobs])
        withheld, overhead = usage.withheld, usage.job_overhead
        # An engine with no target would seat all it could at once, and slow their decodes down.
        unseated = max(0, self.waiting - free_places)
        in_arrival_order = max(0, self.backlog - withheld) + unseated * overhead
        stretched = _OVERLOAD_STRETCH * in_arrival_order
        jobs = [job for job in jobs if job.urgency == top]
        self.overloaded = stretched > jobs[0].fallback.max_ttft
        self.late_first = self.overloaded and usage.owed_to_late > 0

        prices, ahead = [], 0.0
        for job in jobs:
            limit = max(job.max_ttft, stretched)
            # One long pause, such as a compilation, must not make every prompt overdue.
            stall = min(self.cost.stall, 2 * (1 - AIM) * limit)
            left = self.cost.at_worst(ahead + self.alone(job)) + stall
            wait = 0.0 if job.generated else self.start - job.arrival - job.held + left
            used = wait / (AIM * limit)
            prices.append(_LATENESS * math.sqrt(used) / max(_TINY, 1 - used) / job.ttfts[-1])
            self.overdue |= used >= 1
            ahead += sample[job] * (self.work(job) + overhead)
        for_all = _WITHHELD * (withheld / usage.allowed(jobs[0])) ** 2 / jobs[0].ttfts[-1]
        # Whoever is behind the last of the sample bids as that one does.
        self._bounds = [job.bound for job in jobs[:-1]]
        self._lifts = [for_all + _TINY + price for price in accumulate(reversed(prices), max)][::-1]

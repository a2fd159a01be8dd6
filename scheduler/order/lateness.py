"""Bound lateness: how much of the device the waiting prompts need to keep `max_ttft`."""

import math
from collections.abc import Container
from dataclasses import dataclass

from ..cost.model import CostModel
from ..cost.usage import Usage
from ..job import Job
from .ranked import RankedQueue

# Plans aim at this part of a time limit. The rest is for what the estimates miss.
AIM = 0.92
# In overload, a wait may be this many times what it would be in arrival order.
_OVERLOAD_STRETCH = 2.0
# The share that keeps the bound is raised to a power, since a burst may end before it is needed.
_SHARE_POWER = 1.5


@dataclass(frozen=True, slots=True)
class Demand:
    """What the waiting prompts ask of the device."""

    tokens: float = 0
    prefill_time: float = 0
    attention_per_token: float = 0  # what their length adds to the cost of a token
    oldest_wait: float = 0
    # The part of the device that is due to late jobs. It grows with their age, to 1 at the bound.
    share: float = 0
    overloaded: bool = False  # the backlog is so long that the bound is stretched


class Lateness:
    """The jobs with prefill left, in order of their second deadline."""

    def __init__(self, cost: CostModel, usage: Usage) -> None:
        self._cost = cost
        self._usage = usage
        self._jobs: RankedQueue[Job] = RankedQueue()

    def put(self, job: Job) -> None:
        if not job.background:
            self._jobs.put(job, (job.arrival + job.max_wait, job.arrival))

    def discard(self, job: Job) -> None:
        self._jobs.discard(job)

    def demand(self, start: float, withheld: float, blocked: Container[Job]) -> Demand:
        """`withheld` is the prefill time by which an engine with no target would be ahead.

        More time would not help the `blocked`, nor those who wait behind a more urgent class.
        """
        sample = self._jobs.sample()
        if not (jobs := [job for job in sample if job not in blocked]):
            return Demand()
        weight, overhead = len(self._jobs) / len(sample), self._usage.job_overhead
        top = max([job.urgency for job in jobs])
        seconds = [self._cost.prefill_time(job.position, job.to_compute) for job in jobs]
        prefill_time = weight * sum(seconds)
        tokens = weight * sum([job.to_compute for job in jobs])
        left_over = 1 - min(1.0, withheld / prefill_time) if prefill_time else 1.0
        in_arrival_order = left_over * (prefill_time + weight * len(jobs) * overhead)
        stretched = _OVERLOAD_STRETCH * in_arrival_order

        share = work = 0.0
        # A first token comes at the end of its step.
        now = start + self._usage.step_time
        for job, alone in zip(jobs, seconds, strict=True):
            if job.urgency < top:
                continue
            work += weight * (alone + overhead)
            if not job.generated:
                left = job.arrival + AIM * max(job.max_wait, stretched) - now
                share = max(share, work / self._cost.safe(left) if left > 0 else math.inf)
        overloaded = stretched > jobs[0].max_wait
        first_token = self._cost.prefill_time(0, 1)
        return Demand(
            tokens=tokens,
            attention_per_token=max(0.0, prefill_time / tokens - first_token) if tokens else 0.0,
            prefill_time=prefill_time,
            oldest_wait=start - min([job.arrival for job in jobs]),
            # In overload the bound recedes as the backlog grows, so nothing is given ahead of time.
            share=float(share >= 1) if overloaded else min(1.0, share) ** _SHARE_POWER,
            overloaded=overloaded,
        )

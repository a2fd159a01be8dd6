"""The order that meets the most first-token deadlines."""

import heapq
import math
from collections.abc import Iterator
from itertools import chain, islice

from ..job import Job
from .arrival import SECONDS_PER_TOKEN, ByArrival
from .base import StepForecast
from .ranked import WINDOW, RankedQueue

# However loose its target, a job waits no longer than this before it counts as late.
_MAX_PATIENCE = 300.0


class MostDeadlines(ByArrival):
    """Jobs that can be on time, then those deferred for them, then the late ones, oldest first.

    Late jobs go first whenever they are owed a step of their share.
    """

    def __init__(self) -> None:
        super().__init__()
        self._late: RankedQueue[Job] = RankedQueue()
        self._owed = 0.0
        self._late_share = self._job_overhead = 0.0

    def rank(self, job: Job) -> float:
        if job.deadline == math.inf:
            return job.arrival + min(job.prefill * SECONDS_PER_TOKEN, _MAX_PATIENCE)
        return min(job.deadline, job.arrival + _MAX_PATIENCE)

    def put(self, job: Job) -> None:
        if job not in self._late:
            super().put(job)

    def discard(self, job: Job) -> None:
        super().discard(job)
        self._late.discard(job)

    def __len__(self) -> int:
        return len(self._queue) + len(self._late)

    def served(self, job: Job, seconds: float) -> None:
        if self._late:
            # Where seats or memory are short, a job's start is worth far more than its prefill.
            seconds += 0.0 if job.admitted else self._job_overhead
            self._owed += seconds * (self._late_share - (job in self._late))
            # Spare capacity is no advance on the share, beyond the chunk that overshot it.
            if job in self._late:
                self._owed = max(self._owed, -seconds)

    def candidates(self, forecast: StepForecast) -> Iterator[Job]:
        self._late_share, self._job_overhead = forecast.late_share, forecast.job_overhead
        resumed, durations = self._weigh(forecast)
        # A prompt's last chunk waits for the end of its step.
        start = forecast.start + forecast.step_time / 2
        on_time, deferred = self._keep_most(durations, start)
        beyond = islice(self._queue, len(durations) + len(resumed), None)
        if self._late_share >= 1:
            return chain(resumed, self._late, on_time, deferred, beyond)
        owed = islice(self._late, int(self._owed > forecast.step_time))
        return chain(resumed, owed, on_time, deferred, beyond, self._late)

    def _weigh(self, forecast: StepForecast) -> tuple[list[Job], dict[Job, float]]:
        """The preempted jobs, and how long each other would take. Hopeless ones become late."""
        resumed, durations = [], {}
        share = forecast.prefill_share * (1 - self._late_share if self._late else 1)
        for job in list(islice(self._queue, WINDOW)):
            alone = forecast.prefill_time(job.position, job.to_compute)
            if job.generated:
                resumed.append(job)
            elif forecast.start + alone <= self.rank(job) or self._falls_back(job):
                durations[job] = alone / share if share else _MAX_PATIENCE
            else:
                self._queue.discard(job)
                self._late.put(job, job.arrival + min(job.max_wait, _MAX_PATIENCE))
                job.late = True
        return resumed, durations

    def _falls_back(self, job: Job) -> bool:
        if fell := job.fall_back():
            self.put(job)
        return fell

    def _keep_most(self, durations: dict[Job, float], start: float) -> tuple[list[Job], list[Job]]:
        """Moore-Hodgson: go by deadline, and whenever one would be missed, defer the longest."""
        jobs = sorted(durations, key=self.rank)
        longest: list[tuple[float, int, Job]] = []
        deferred = []
        end = start
        for index, job in enumerate(jobs):
            heapq.heappush(longest, (-durations[job], index, job))
            end += durations[job]
            if end > self.rank(job):
                *_, victim = heapq.heappop(longest)
                end -= durations[victim]
                deferred.append(victim)
        # Asking for less than the tenant's TTFT must never leave a job worse off.
        if [job for job in deferred if self._falls_back(job)]:
            return self._keep_most(durations, start)
        kept = [job for _, _, job in sorted(longest, key=lambda entry: entry[1])]
        return kept, sorted(deferred, key=durations.__getitem__)

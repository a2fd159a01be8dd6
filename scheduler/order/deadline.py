"""The order that meets the most first-token deadlines."""

import heapq
import math
from collections.abc import Iterator
from itertools import chain, islice

from ..job import Job
from .base import SECONDS_PER_TOKEN, ByArrival, Outlook
from .ranked import RankedQueue

# Only this many of the earliest deadlines are weighed, which bounds the work of a step.
_WINDOW = 128
# A job may be overtaken as long as it keeps this part of its TTFT target in reserve.
_RESERVE = 0.15
# However loose its target, a job waits no longer than this before it counts as late.
_MAX_PATIENCE = 300.0


class MostDeadlines(ByArrival):
    """Jobs that can be on time, then those deferred for them, then the late ones, oldest first.

    Late jobs go first whenever they are owed a step of their share.
    """

    def __init__(self, late_share: float) -> None:
        super().__init__()
        self._late: RankedQueue[Job] = RankedQueue()
        self._late_share = late_share
        self._owed = 0.0

    def rank(self, job: Job) -> float:
        if job.target.ttft == math.inf:
            return job.arrival + min(job.prefill * SECONDS_PER_TOKEN, _MAX_PATIENCE)
        return job.arrival + min(job.target.ttft, _MAX_PATIENCE)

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
            self._owed += seconds * (self._late_share - (job in self._late))
            # Spare capacity is no advance on the share, beyond the chunk that overshot it.
            if job in self._late:
                self._owed = max(self._owed, -seconds)

    def candidates(self, outlook: Outlook) -> Iterator[Job]:
        # A prompt's last chunk waits for the end of its step.
        start = outlook.start + outlook.step_time / 2
        resumed, durations = self._weigh(outlook)
        if self._late:
            start += max(0.0, self._owed) / outlook.prefill_share
        kept, deferred = self._keep_most(durations, start)
        # An urgent class is served at once as a rule, so overtaking would only lengthen its tail.
        on_time = kept if outlook.urgent else self._short_first(kept, durations, start)
        beyond = islice(self._queue, len(durations) + len(resumed), None)
        if self._late and self._owed > outlook.step_time:
            return chain(resumed, islice(self._late, 1), on_time, deferred, beyond, self._late)
        return chain(resumed, on_time, deferred, beyond, self._late)

    def _weigh(self, outlook: Outlook) -> tuple[list[Job], dict[Job, float]]:
        """The preempted jobs, and how long each other would take. Hopeless ones become late."""
        resumed, durations = [], {}
        for job in list(islice(self._queue, _WINDOW)):
            alone = outlook.prefill_time(job.computed, job.remaining)
            if job.generated:
                resumed.append(job)
            elif outlook.start + alone > self.rank(job):
                self._queue.discard(job)
                self._late.put(job, job.arrival)
                job.late = True
            else:
                durations[job] = alone / outlook.prefill_share
        return resumed, durations

    def _keep_most(self, durations: dict[Job, float], start: float) -> tuple[list[Job], list[Job]]:
        """Moore-Hodgson: go by deadline, and whenever one would be missed, defer the longest."""
        longest: list[tuple[float, int, Job]] = []
        deferred = set()
        end = start
        for index, (job, duration) in enumerate(durations.items()):
            heapq.heappush(longest, (-duration, index, job))
            end += duration
            if end > self.rank(job):
                *_, victim = heapq.heappop(longest)
                end -= durations[victim]
                deferred.add(victim)
        kept = [job for job in durations if job not in deferred]
        return kept, sorted(
            (job for job in durations if job in deferred), key=durations.__getitem__
        )

    def _short_first(self, jobs: list[Job], durations: dict[Job, float], start: float) -> list[Job]:
        """Smith's rule: from the back, place the longest job that can afford to end there."""
        end = start + sum(durations[job] for job in jobs)
        affordable: list[tuple[float, int, Job]] = []
        backwards = []
        while jobs or affordable:
            while jobs and (not affordable or self._comfortable_by(jobs[-1]) >= end):
                job = jobs.pop()
                heapq.heappush(affordable, (-durations[job], -len(jobs), job))
            *_, job = heapq.heappop(affordable)
            backwards.append(job)
            end -= durations[job]
        return backwards[::-1]

    def _comfortable_by(self, job: Job) -> float:
        due = self.rank(job)
        return due - _RESERVE * (due - job.arrival)

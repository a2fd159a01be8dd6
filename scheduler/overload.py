"""Bound the queue: which requests are turned away, and when they might try again."""

from dataclasses import dataclass
from enum import Enum

from .job import Job
from .settings import QueueLimits


class Refusal(str, Enum):
    QUEUE_FULL = "queue_full"
    WAITED_TOO_LONG = "waited_too_long"
    NEVER_FITS = "never_fits"


@dataclass(frozen=True, slots=True)
class Shed:
    job: Job
    refusal: Refusal


class Backlog:
    """The requests that have never been admitted, oldest first."""

    def __init__(self, limits: QueueLimits) -> None:
        self._limits = limits
        self._sizes: dict[Job, int] = {}
        self.tokens = 0

    def has_room_for(self, job: Job) -> bool:
        # An empty queue takes any prompt, or one over the token limit could never be served.
        return not self._sizes or (
            len(self._sizes) < self._limits.requests
            and self.tokens + job.prefill <= self._limits.tokens
        )

    def add(self, job: Job) -> None:
        self._sizes[job] = job.prefill
        self.tokens += job.prefill

    def discard(self, job: Job) -> None:
        self.tokens -= self._sizes.pop(job, 0)

    def expired(self, now: float) -> list[Job]:
        jobs = []
        for job in self._sizes:
            if now - job.arrival <= self._limits.wait:
                break
            jobs.append(job)
        return jobs

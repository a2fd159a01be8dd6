"""Give one step's room to the candidates, in order. Nobody is admitted past one that must wait."""

import math
from collections.abc import Collection, Iterator

from ..admission.reason import Reason
from ..admission.seats import Admission, Cache
from ..job import Job
from ..order.base import Order, Outlook
from .chunks import Chunks, WholePrompts

# Passing over a job costs a cache lookup, so a step passes over only this many.
_MAX_FOLLOWERS = 32


class Fill:
    def __init__(
        self, step: Chunks | WholePrompts, admission: Admission, cache: Cache, max_prefills: float
    ) -> None:
        self.followers: set[Job] = set()  # they wait for another job to compute their prefix
        self._step = step
        self._admission = admission
        self._cache = cache
        self._max_prefills = max_prefills

    def run(self, order: Order, outlook: Outlook, pace: int, loading: Collection[Job]) -> Reason:
        """Returns the limit that ended the step."""
        step, admission = self._step, self._admission
        for job, shared_blocks in self._ready(order.candidates(outlook), loading):
            if len(step.grants) >= self._max_prefills:
                return Reason.PREFILL_REQUESTS
            if (job.target.ttft == math.inf or job.late) and not order.outranks_some(job):
                step.slow_to(pace)
            if not (tokens := step.offer(job)):
                break
            if not job.admitted and (obstacle := admission.admit(job, shared_blocks, step.grants)):
                self._finish_admitted(loading)
                return obstacle
            step.add(job, tokens)
        return step.limit

    def _ready(
        self, candidates: Iterator[Job], loading: Collection[Job]
    ) -> Iterator[tuple[Job, int]]:
        """A job whose prefix another is computing lends its turn to that one."""
        for job in candidates:
            shared_blocks = 0
            if not job.admitted and job not in self._step.grants:
                job.computed, shared_blocks = self._cache.lookup(job)
                if leader := self._cache.leader(job, self._admission.prefilling):
                    self.followers.add(job)
                    job = leader
            taken = job in self._step.grants or job in self._admission.displaced
            if not taken and job not in loading:
                yield job, shared_blocks
            if len(self.followers) >= _MAX_FOLLOWERS:
                return

    def _finish_admitted(self, loading: Collection[Job]) -> None:
        """Only that can clear an obstacle."""
        step = self._step
        for job in self._admission.prefilling:
            room = len(step.grants) < self._max_prefills
            if room and job not in step.grants and job not in loading and (n := step.offer(job)):
                step.add(job, n)

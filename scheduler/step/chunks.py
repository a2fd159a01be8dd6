"""The tokens and the time left in one step, as prompt chunks are added to it."""

import math
from bisect import bisect_left

from ..admission.reason import Reason
from ..cost.model import SAME_COST, Work
from ..cost.sizes import SIZES
from ..job import Job
from .budget import HOLD, Allowance
from .efficiency import NextStep


class WholePrompts:
    """Chunking off. Prompts go first; the decodes join them if there is room."""

    def __init__(self, decodes: Work, tokens: int, decodes_first: bool) -> None:
        self.grants: dict[Job, int] = {}
        self.limit = Reason.STEP_TOKENS
        self.full = False
        self._decodes = decodes.tokens
        self._room = tokens - self._decodes * decodes_first
        self._tokens = tokens

    @property
    def decodes(self) -> bool:
        return sum(self.grants.values()) + self._decodes <= self._tokens

    def slow_down(self, job: Job) -> None:
        """A whole prompt cannot be spread out."""

    def offer(self, job: Job) -> int:
        return job.remaining if job.remaining <= self._room else 0

    def add(self, job: Job, tokens: int) -> None:
        self.grants[job] = tokens
        self._room -= tokens


class Chunks:
    """Chunking on. Decodes go first; chunks fill the tokens and the seconds that are left."""

    decodes = True

    def __init__(self, step: NextStep, start: float, allowance: Allowance, pace: int) -> None:
        decodes, tokens, cost = step.decodes, step.max_tokens, step.cost
        self.grants: dict[Job, int] = {}
        self.limit = Reason.HELD if allowance is HOLD else Reason.STEP_TOKENS
        self.full = allowance is HOLD
        self._work = decodes
        self._cost = cost
        self._start = start
        self._seconds = allowance.seconds
        self._least = max(1, allowance.least_tokens)
        self._tokens = tokens
        if allowance.seconds < math.inf:
            self._tokens = min(tokens, decodes.tokens + max(cost.trusted_tokens, self._least))
        self._buffer = tokens
        self._paced = decodes.tokens + pace

    def slow_down(self, job: Job) -> None:
        """End the step at the pace, or as far beyond it as costs nothing more."""
        if self._paced < self._tokens:
            tokens = max(0, self._paced - self._work.tokens)
            self._seconds = min(self._seconds, self._time_with(job, tokens) * SAME_COST)

    def offer(self, job: Job) -> int:
        """The largest chunk of this job that fits."""
        if job.remaining == 1 and self._work.tokens < self._buffer:
            return 1  # its KV is there already, so it runs as a decode does
        taken = self._work.tokens
        most = min(job.remaining, self._tokens - taken)
        if self.full or most <= 0:
            return 0
        if self._time_with(job, most) <= self._seconds:
            return most
        self.limit = Reason.STEP_TIME
        least = 1 if self._work.prefill else self._least
        ends = SIZES[bisect_left(SIZES, taken + least) : bisect_left(SIZES, taken + most)]
        chunks = [end - taken for end in ends]
        fit = bisect_left(chunks, self._seconds, key=lambda size: self._time_with(job, size))
        if not fit:
            return 0 if self._work.prefill else min([most, *chunks[:1]])
        # The largest may be just past a step in the cost, and so pay for tokens that it lacks.
        largest = chunks[max(0, fit - 2) : fit]
        return min(largest, key=lambda size: self._time_with(job, size) / (taken + size))

    def add(self, job: Job, tokens: int) -> None:
        self.grants[job] = tokens
        self._work = self._work.with_chunk(job.position, tokens)
        if tokens == job.remaining and not job.generated:
            # Its first token leaves with this step, so further chunks must not make it late.
            left = job.deadline - self._start
            if self._cost.predict(self._work) <= left:
                self._seconds = min(self._seconds, self._cost.safe(left))

    def _time_with(self, job: Job, tokens: int) -> float:
        return self._cost.predict(self._work.with_chunk(job.position, tokens))

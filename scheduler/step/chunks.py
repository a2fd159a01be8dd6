"""The tokens and the time left in one step, as prompt chunks are added to it."""

import math
from bisect import bisect_left

from ..admission.reason import Reason
from ..cost.model import SAME_COST
from ..cost.sizes import SIZES
from ..job import Job
from .bids import Bids
from .offers import NextStep

HOLD = 0.0  # as the seconds of a step: it has no prefill


class WholePrompts:
    """Chunking off. Prompts go first; the decodes join them if there is room."""

    def __init__(self, step: NextStep, decodes_first: bool) -> None:
        self.grants: dict[Job, int] = {}
        self.limit = Reason.STEP_TOKENS
        self.full = False
        self._decodes, self._tokens = step.decodes.tokens, step.max_tokens
        self._room = self._tokens - self._decodes * decodes_first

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

    def __init__(self, step: NextStep, bids: Bids, seconds: float, pace: int) -> None:
        self.grants: dict[Job, int] = {}
        self.full = seconds == HOLD
        self.limit = Reason.HELD if self.full else Reason.STEP_TOKENS
        self._work, self._cost, self._bids = step.decodes, step.cost, bids
        # Tokens that the model cannot tell from free ones ride along.
        self._seconds = seconds * SAME_COST
        self._least = step.min_chunk
        self._tokens = self._buffer = step.max_tokens
        if seconds < math.inf:
            self._tokens = min(self._tokens, step.decodes.tokens + step.chunks[-1])
        self._paced = step.decodes.tokens + pace

    def slow_down(self, job: Job) -> None:
        """If it has no deadline to meet, end the step at the pace, or beyond if that is free."""
        if self._paced < self._tokens and (job.deadline == math.inf or self._bids.is_late(job)):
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

    def _time_with(self, job: Job, tokens: int) -> float:
        return self._cost.predict(self._work.with_chunk(job.position, tokens))

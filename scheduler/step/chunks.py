"""The tokens and the time left in one step, as prompt chunks are added to it."""

import math
from bisect import bisect_left

from ..admission.reason import Reason
from ..cost.model import CostModel, Work
from ..job import Job

# A smaller piece of a prompt is not worth leaving the decode graph and reading its context.
_MIN_CHUNK = 16
# How many mean errors of the cost model are kept as a margin before a first token's deadline.
_DEADLINE_MARGIN = 2.0


class WholePrompts:
    """Chunking off. Prompts go first; the decodes join them if there is room."""

    def __init__(self, decodes: Work, tokens: int, decodes_first: bool) -> None:
        self.grants: dict[Job, int] = {}
        self.limit = Reason.STEP_TOKENS
        self._decodes = decodes.tokens
        self._room = tokens - self._decodes * decodes_first
        self._tokens = tokens

    @property
    def decodes(self) -> bool:
        return sum(self.grants.values()) + self._decodes <= self._tokens

    def slow_to(self, tokens: int) -> None:
        """A whole prompt cannot be spread out."""

    def offer(self, job: Job) -> int:
        return job.remaining if job.remaining <= self._room else 0

    def add(self, job: Job, tokens: int) -> None:
        self.grants[job] = tokens
        self._room -= tokens


class Chunks:
    """Chunking on. Decodes go first; chunks fill the tokens and the seconds that are left."""

    decodes = True

    def __init__(
        self, decodes: Work, tokens: int, cost: CostModel, start: float, seconds: float, force: bool
    ) -> None:
        """With `force`, the first prompt gets a chunk even if there is no time for it."""
        self.grants: dict[Job, int] = {}
        self.limit = Reason.STEP_TOKENS
        self._work = self._decodes = decodes
        self._cost = cost
        self._start = start
        self._seconds = seconds
        self._force = force
        self._full = False
        timed = seconds < math.inf
        self._tokens = min(tokens, decodes.tokens + cost.trusted_tokens) if timed else tokens

    def slow_to(self, tokens: int) -> None:
        """End the step on the tile that holds this much prefill, or on the last that is free."""
        if tokens < self._tokens:
            tile, decodes = self._cost.tile, self._decodes.tokens
            tokens = max(tokens + tile - 1, self._cost.free_tokens(self._decodes))
            self._tokens = min(self._tokens, (decodes + tokens) // tile * tile)

    def offer(self, job: Job) -> int:
        """The largest chunk of this job that fits."""
        most = min(job.remaining, self._tokens - self._work.tokens)
        if self._full or most <= 0:
            return 0
        if self._time_with(job, most) <= self._seconds:
            return most
        self.limit = Reason.STEP_TIME
        sizes = range(1, most + 1)
        tokens = bisect_left(sizes, self._seconds, key=lambda size: self._time_with(job, size))
        tile = self._cost.tile
        tokens -= (self._work.tokens + tokens) % tile
        if tokens >= _MIN_CHUNK or (tokens > 0 and self.grants):
            return tokens
        return min(most, max(_MIN_CHUNK, tile)) if self._force and not self.grants else 0

    def add(self, job: Job, tokens: int) -> None:
        self.grants[job] = tokens
        self._work = self._work.with_chunk(job.computed, tokens)
        if tokens < job.remaining:
            self._full = True
        elif not job.generated:
            # Its first token leaves with this step, so further chunks must not make it late.
            left = job.deadline - self._start
            if self._cost.predict(self._work) <= left:
                safe = left / (1 + _DEADLINE_MARGIN * self._cost.error)
                self._seconds = min(self._seconds, safe)

    def _time_with(self, job: Job, tokens: int) -> float:
        return self._cost.predict(self._work.with_chunk(job.computed, tokens))

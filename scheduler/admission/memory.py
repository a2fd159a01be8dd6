"""How much KV memory the running requests will need as their outputs grow."""

from bisect import bisect_right, insort
from collections import deque
from collections.abc import Iterable

from ..job import Job
from ..settings import Engine

_HISTORY = 512
_FIRST_GUESS = 256
_FIRST_GUESSES = range(_FIRST_GUESS, 3 * _FIRST_GUESS, 16)
# Caution is the quantile of past output lengths that a request is expected to reach.
_MIN_CAUTION, _MAX_CAUTION = 0.5, 0.98
_BACK_OFF = 0.25
_RELAX = 0.002


class OutputLengths:
    """Predicts how many more tokens a request will write, from the requests that finished."""

    def __init__(self) -> None:
        # The first to finish are the shortest, so guesses stand in for those still running.
        self._recent = deque(_FIRST_GUESSES)
        self._sorted = list(_FIRST_GUESSES)
        self._caution = _MIN_CAUTION

    def finished(self, length: int) -> None:
        self._recent.append(length)
        insort(self._sorted, length)
        if len(self._recent) > _HISTORY:
            self._sorted.remove(self._recent.popleft())
        self._caution = max(_MIN_CAUTION, self._caution - _RELAX)

    def back_off(self) -> None:
        self._caution += _BACK_OFF * (_MAX_CAUTION - self._caution)

    def remaining(self, generated: int) -> int:
        first_longer = bisect_right(self._sorted, generated)
        if longer := len(self._sorted) - first_longer:
            return self._sorted[first_longer + int(longer * self._caution)] - generated
        return max(_FIRST_GUESS, generated // 2)


class MemoryForecast:
    def __init__(self, engine: Engine, new_token_ratio: float | None) -> None:
        self._engine = engine
        self._ratio = new_token_ratio
        self.lengths = OutputLengths()

    def growth(self, prefilling: Iterable[Job], decoding: Iterable[Job]) -> float:
        """The blocks to keep free for these requests' outputs."""
        sizes = [(self._output_left(job, job.prefill), job.prefill) for job in prefilling]
        sizes += [(self._output_left(job, job.computed), job.computed) for job in decoding]
        if self._ratio is None:
            return self._peak_growth(sizes)
        blocks_for = self._engine.blocks_for
        return sum(blocks_for(now + more) - blocks_for(now) for more, now in sizes)

    def ratio(self, decoding: Iterable[Job]) -> float:
        """The part of the output that requests may still write for which room is kept."""
        if self._ratio is not None:
            return self._ratio
        jobs = list(decoding)
        allowed = sum(self._output_allowed(job, job.computed) for job in jobs)
        return sum(self._output_left(job, job.computed) for job in jobs) / max(1, allowed)

    def _output_allowed(self, job: Job, length: int) -> int:
        limit = self._engine.max_length - length
        return limit if job.max_tokens is None else min(limit, job.max_tokens - job.generated)

    def _output_left(self, job: Job, length: int) -> int:
        limit = self._output_allowed(job, length)
        if self._ratio is None:
            return max(0, min(limit, self.lengths.remaining(job.generated)))
        return max(0, round(limit * self._ratio))

    def _peak_growth(self, sizes: list[tuple[int, int]]) -> float:
        """The most blocks ever held above today's, as requests grow in step and end one by one."""
        alive, freed, peak = len(sizes), 0, 0
        for growth, length in sorted(sizes):
            peak = max(peak, alive * growth - freed)
            alive -= 1
            freed += length
        engine = self._engine
        return peak * engine.blocks_for(engine.max_length) / engine.max_length

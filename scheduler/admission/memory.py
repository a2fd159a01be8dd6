"""How much KV memory the running requests will need as their outputs grow."""

from bisect import bisect_right, insort
from collections import deque
from collections.abc import Collection, Iterable

from ..cost.usage import HISTORY
from ..job import TYPICAL_OUTPUT, Job
from ..settings import Engine

# Memory that is kept free is idle, and a preemption only costs a prompt again. So room is kept for
# one step of growth for each this many tokens by which a prompt is longer than its answer.
_TOKENS_PER_STEP_AHEAD = 4


class OutputLengths:
    """Predicts how many more tokens a request will write, from the requests that finished."""

    def __init__(self) -> None:
        # The first to finish are the shortest, so guesses stand in for those still running.
        self._sorted = list(range(TYPICAL_OUTPUT, 3 * TYPICAL_OUTPUT, 16))
        self._recent = deque(self._sorted)
        self._finished = 0

    def finished(self, length: int) -> None:
        self._finished += 1
        self._recent.append(length)
        insort(self._sorted, length)
        if len(self._recent) > HISTORY:
            self._sorted.remove(self._recent.popleft())

    @property
    def short(self) -> int:
        """All but one answer in a hundred are at least this long. It is 0 until 20 have ended."""
        return self._sorted[len(self._sorted) // 100] if self._finished >= 20 else 0

    def remaining(self, generated: int) -> int:
        first_longer = bisect_right(self._sorted, generated)
        if longer := len(self._sorted) - first_longer:
            return self._sorted[first_longer + longer // 2] - generated
        return max(TYPICAL_OUTPUT, generated // 2)


class MemoryForecast:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.fixed_ratio: float | None = None  # None learns output lengths instead
        self.lengths = OutputLengths()

    def growth(self, new: Job, running: Iterable[Job]) -> float:
        """The blocks to keep free for these requests' outputs, if the new one is to start."""
        sizes = [(self.output_left(job), job.prefill) for job in (new, *running)]
        if self.fixed_ratio is None:
            at_stake = new.prefill - new.generated - self.output_left(new)
            return self._peak_growth(sizes, at_stake // _TOKENS_PER_STEP_AHEAD)
        blocks_for = self._engine.blocks_for
        return sum(blocks_for(now + more) - blocks_for(now) for more, now in sizes)

    def blocks_at_end(self, job: Job) -> int:
        return self._engine.blocks_for(job.prefill + self.output_left(job))

    def ratio(self, decoding: Collection[Job]) -> float:
        """The part of the output that requests may still write which they are expected to."""
        if self.fixed_ratio is not None:
            return self.fixed_ratio
        allowed = sum(map(self._output_allowed, decoding))
        return sum(map(self.output_left, decoding)) / max(1, allowed)

    def _output_allowed(self, job: Job) -> int:
        limit = self._engine.max_length - job.prefill
        return limit if job.max_tokens is None else min(limit, job.max_tokens - job.generated)

    def output_left(self, job: Job) -> int:
        limit = self._output_allowed(job)
        if self.fixed_ratio is None:
            return max(0, min(limit, self.lengths.remaining(job.generated)))
        return max(0, round(limit * self.fixed_ratio))

    def _peak_growth(self, sizes: list[tuple[int, int]], steps: int) -> float:
        """The most blocks held above today's, as requests grow in step and end one by one."""
        alive, freed, peak = len(sizes), 0, 0
        for growth, length in sorted(sizes):
            peak = max(peak, alive * min(growth, steps) - freed)
            alive -= 1
            freed += length
        engine = self._engine
        return peak * engine.blocks_for(engine.max_length) / engine.max_length

"""What it takes to load KV from host memory, as timed from a load's start to its landing."""

from collections import deque

_LOADS_KEPT = 32
_MEMORY_SECONDS = 60.0  # or a link that was slow for a while would never be tried again


class LoadCost:
    def __init__(self) -> None:
        self._loads: deque[tuple[int, float, float]] = deque(maxlen=_LOADS_KEPT)

    def landed(self, tokens: int, began: float, now: float) -> None:
        if tokens > 0:
            self._loads.append((tokens, now - began, now + _MEMORY_SECONDS))

    def predict(self, tokens: int, now: float) -> float:
        """No longer than any larger load took, nor than a smaller one took for each token."""
        times = [took * max(1, tokens / size) for size, took, until in self._loads if now < until]
        return min(times, default=0.0)

"""What it takes to load KV from host memory, as timed from a load's start to its landing."""

from collections import deque

_LOADS_KEPT, _LEAST_LOADS = 32, 3  # fewer may all have met a stall, or the link's first use
_MEMORY_SECONDS = 60.0  # or a link that was slow for a while would never be tried again


class LoadCost:
    def __init__(self) -> None:
        self._loads: deque[tuple[int, float]] = deque(maxlen=_LOADS_KEPT)
        self._known_until = 0.0

    def landed(self, tokens: int, began: float, now: float) -> None:
        if tokens > 0:
            self._loads.append((tokens, now - began))
            self._known_until = now + _MEMORY_SECONDS

    def predict(self, tokens: int, now: float) -> float:
        """No longer than any larger load took, nor than a smaller one took for each token."""
        if len(self._loads) < _LEAST_LOADS or now >= self._known_until:
            return 0.0
        return min(took * max(1, tokens / size) for size, took in self._loads)

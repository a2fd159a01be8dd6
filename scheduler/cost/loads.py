"""What it takes to load KV from host memory, as timed from a load's start to its landing."""

from collections import deque

_LOADS_KEPT = 32


class LoadCost:
    def __init__(self) -> None:
        self._loads: deque[tuple[int, float]] = deque(maxlen=_LOADS_KEPT)

    def landed(self, tokens: int, seconds: float) -> None:
        if tokens > 0:
            self._loads.append((tokens, seconds))

    def skipped(self) -> None:
        """Forget one, or a link that was slow for a while would never be tried again."""
        self._loads.popleft()

    def predict(self, tokens: int) -> float:
        """No longer than any larger load took, nor than a smaller one took for each token."""
        return min([seconds * max(1, tokens / size) for size, seconds in self._loads], default=0.0)

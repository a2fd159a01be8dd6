"""What steps with prefill of each size really cost, which no smooth fit can tell."""

from bisect import bisect_left
from collections.abc import Sequence
from operator import mul, sub

# Kernels cost more in steps, wherever they change their tiling. Chunks end on these sizes.
SIZES = (*range(16, 128, 16), *range(128, 1024, 64), *range(1024, 1 << 14, 128))
_MEMORY_STEPS = 16
# The fit counts for as much as this many steps of the size itself.
_FIT_STEPS = 2


class CostBySize:
    """`apart` are the features of a step that its size does not tell, such as its context."""

    def __init__(self) -> None:
        # For each size: its samples, and their mean time and features.
        self._means: dict[int, tuple[int, Sequence[float]]] = {}

    def add(self, tokens: int, seconds: float, apart: Sequence[int]) -> None:
        if tokens <= SIZES[-1]:
            index, new = bisect_left(SIZES, tokens), (seconds, *apart)
            samples, old = self._means.get(index, (0, new))
            samples = min(samples + 1, _MEMORY_STEPS)
            means = [mean + (value - mean) / samples for mean, value in zip(old, new, strict=True)]
            self._means[index] = samples, means

    def corrected(
        self, tokens: int, fitted: float, apart: Sequence[int], weights: Sequence[float]
    ) -> float:
        if not (known := self._means.get(bisect_left(SIZES, tokens))):
            return fitted
        samples, (seconds, *means) = known
        seconds += sum(map(mul, weights, map(sub, apart, means)))
        return fitted + (seconds - fitted) * samples / (samples + _FIT_STEPS)

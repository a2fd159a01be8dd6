"""What steps of each size really cost, which no smooth fit can tell."""

from bisect import bisect_left

# Kernels cost more in steps, wherever they change their tiling. Chunks end on these sizes.
SIZES = (*range(16, 128, 16), *range(128, 1024, 64), *range(1024, 1 << 14, 128))
_MEMORY_STEPS = 16  # of each size
# The fit counts for as much as this many steps of the size itself.
_FIT_STEPS = 2


class CostBySize:
    """For steps with prefill. `attention` is the part of the time that the size does not set."""

    def __init__(self) -> None:
        # For each size, its samples and their mean time without attention.
        self._means: dict[int, tuple[int, float]] = {}
        self._quickest: dict[int, float] = {}
        self._floor = 0.0  # the least of those, which on an eager device is most of a step

    def saw(self, tokens: int, seconds: float) -> None:
        """Any step counts towards the floor, since a pause can only make it too long."""
        size = tokens.bit_length()
        quickest = self._quickest.get(size, seconds)
        # It creeps up again, so that one lucky step is forgotten.
        self._quickest[size] = min(seconds, quickest + (seconds - quickest) / _MEMORY_STEPS)
        self._floor = min(self._quickest.values())

    def add(self, tokens: int, seconds: float, attention: float) -> None:
        if tokens <= SIZES[-1]:
            index = bisect_left(SIZES, tokens)
            samples, mean = self._means.get(index, (0, 0.0))
            samples = min(samples + 1, _MEMORY_STEPS)
            self._means[index] = samples, mean + (seconds - attention - mean) / samples

    def corrected(self, tokens: int, fitted: float, attention: float) -> float:
        samples, mean = self._means.get(bisect_left(SIZES, tokens), (0, 0.0))
        fitted += (mean + attention - fitted) * samples / (samples + _FIT_STEPS)
        return max(self._floor, fitted)

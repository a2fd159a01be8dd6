"""The highest rate that passes a test."""

import math
from collections.abc import Callable

from ascend_serving.bench.run import Run

RANGE = 100
_ROUNDING = 1 + 1e-9


def highest_rate(
    passes: Callable[[float], bool], guess: float, precision: float = 1.01, stride: float = 1.3
) -> float:
    """Bracket from the guess, then bisect. 0 if nothing passes; at most 100 times the guess."""
    low, high = 0.0, math.inf
    rate, step = guess, stride
    while high > low * precision * _ROUNDING and guess / RANGE < rate < guess * RANGE:
        if passes(rate):
            low = rate
        else:
            high = rate
        rate = low * step if high == math.inf else math.sqrt(low * high) or high / step
        step *= stride
    return low


def worst_wait(run: Run) -> float:
    return max((record.ttft for record in run.records if record.token_times), default=math.nan)

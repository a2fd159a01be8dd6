"""What arithmetic on a profile says of a trace, before any simulation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ascend_serving.bench.profile import Profile
from ascend_serving.bench.trace import Trace
from ascend_serving.scheduler.cost.model import Work
from ascend_serving.scheduler.job import Target

Seconds = NDArray[np.float64]
_CHUNK, _BATCH = 2048, 64  # a step large enough to show what one more token costs
_RANGE, _PRECISION = 300, 1.005
_ROUND_FIGURES = (1, 1.5, 2, 3, 5, 7, 10)


@dataclass(frozen=True)
class Alone:
    """Each request's TTFT and TPOT on an idle replica that has kept every prefix."""

    ttft: Seconds
    tpot: Seconds

    def share_within(self, targets: Sequence[Target]) -> float:
        ttft, tpot = np.array([(target.ttft, target.tpot) for target in targets]).T
        return float(np.mean((self.ttft <= ttft) & (self.tpot <= tpot)))

    def best_target(self, share: float) -> Target:
        """What this share of the requests could meet, for each of the two by itself."""
        return Target(float(np.quantile(self.ttft, share)), float(np.quantile(self.tpot, share)))


def alone(trace: Trace, profile: Profile) -> Alone:
    rows = zip(trace.prompts.tolist(), trace.outputs.tolist(), _reused(trace).tolist(), strict=True)
    times = [
        (
            profile.seconds(Work().with_chunk(reused, prompt - reused)),
            profile.seconds(Work(decodes=1, context=prompt + output // 2)) if output > 1 else 0,
        )
        for prompt, output, reused in rows
    ]
    return Alone(*np.array(times).T)


def _reused(trace: Trace) -> NDArray[np.int64]:
    """The tokens at the start of each prompt that an earlier prompt had too."""
    seen: set[int] = set()
    blocks = np.zeros(len(trace), np.int64)
    for index, prefix in enumerate(trace.prefixes or ()):
        blocks[index] = len(list(takewhile(seen.__contains__, prefix)))
        seen.update(prefix)
    return np.minimum(blocks * trace.prefix_block, trace.prompts - 1)


def device_seconds(trace: Trace, profile: Profile) -> tuple[Seconds, Seconds]:
    """What each request's prompt, and its answer, add to large steps that run anyway."""
    chunk = Work(prefill=_CHUNK)
    base = profile.seconds(chunk)
    per_token = (profile.seconds(Work(prefill=2 * _CHUNK)) - base) / _CHUNK
    per_decode = per_token + profile.decode_us / 1e6
    prompts, outputs = trace.prompts.astype(float), trace.outputs.astype(float)
    return (
        prompts * (per_token + profile.pair_ns / 1e9 * prompts / 2),
        outputs * (per_decode + profile.context_ns / 1e9 * (prompts + outputs / 2)),
    )


class Queue:
    """A replica as one queue, served in arrival order. It is rough, but costs next to nothing."""

    def __init__(self, trace: Trace, profile: Profile, tpot: float, reuse: bool = False) -> None:
        prefill, decode = device_seconds(trace, profile)
        if reuse:
            prefill = prefill * (1 - _reused(trace) / trace.prompts)
        least_step = profile.seconds(Work(decodes=1))
        # About half of the least step is a fixed cost, which is paid once in each TPOT.
        usable = max(0.1, 1 - least_step / 2 / tpot)
        self._prefill = prefill / usable
        self._service = np.maximum(prefill + decode, least_step / _BATCH) / usable
        self._arrivals = trace.at_rate(1).arrivals
        self.saturation = 1 / float(self._service.mean())

    def waits(self, rate: float) -> Seconds:
        """The time before each request's turn."""
        ahead = np.cumsum(self._service) - self._service - self._arrivals / rate
        return ahead - np.minimum.accumulate(ahead)

    def capacity(self, ttft: float, share: float) -> float:
        patience = np.maximum(ttft - self._prefill, ttft / 10)
        return self._highest(lambda waits: np.mean(waits <= patience) >= share, self.saturation)

    def rate_for_wait(self, longest: float) -> float:
        return self._highest(lambda waits: waits.max() <= longest, self.saturation * _RANGE)

    def _highest(self, passes: Callable[[Seconds], Any], high: float) -> float:
        low = self.saturation / _RANGE
        while high > low * _PRECISION:
            rate = math.sqrt(low * high)
            low, high = (rate, high) if passes(self.waits(rate)) else (low, rate)
        return low


def budget_within(budgets: tuple[int, ...], trace: Trace, profile: Profile, tpot: float) -> int:
    """The largest budget whose full step is within the TPOT."""
    computed = math.ceil(trace.prompts.mean() / 2)
    fitting = [n for n in budgets if profile.seconds(Work().with_chunk(computed, n)) <= tpot]
    return max(fitting, default=min(budgets))


def round_up_ms(seconds: float) -> float:
    """The next figure that a person would choose for a target."""
    milliseconds = max(1, seconds * 1e3)
    decade = 10 ** math.floor(math.log10(milliseconds))
    return float(next(n * decade for n in _ROUND_FIGURES if n * decade >= milliseconds))

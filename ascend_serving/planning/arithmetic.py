"""What arithmetic on a profile says of a trace, before any simulation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ascend_serving.profiles.profile import Profile
from ascend_serving.scheduler.cost.model import Work
from ascend_serving.scheduler.job import Target
from ascend_serving.traces.trace import Trace

Seconds = NDArray[np.float64]
_CHUNK, _BATCH = 2048, 64  # a step large enough to show what one more token costs
_RANGE, _PRECISION = 300, 1.005
_ROUND_FIGURES = (1, 1.5, 2, 3, 5, 7, 10)


@dataclass(frozen=True)
class Costs:
    """A profile, and what the launch line changes in the work that a request brings."""

    profile: Profile
    ranks: int = 1  # in lock-step
    remote_prompts: bool = False  # a decode node
    remote_answers: bool = False  # a prefill node
    # For each draft token, the chance that it and all before it are accepted.
    acceptance: tuple[float, ...] = ()
    draft_model: bool = False
    has_prefixes: bool = False

    def lone_step(self, work: Work, drafts: int = 0) -> float:
        """While the other ranks are idle."""
        work = work._replace(drafts=drafts * self.draft_model)
        return self.profile.seconds(work, [Work()] * (self.ranks - 1))

    def lone_ttft(self, prompt: int, reused: int) -> float:
        if not self.remote_prompts:
            return self.lone_step(Work().with_chunk(reused, prompt - reused))
        fetch = self.profile.transfer_us * (prompt - reused) / 1e6
        return fetch + self.lone_step(Work(decodes=1, context=prompt))

    def lone_tpot(self, context: int) -> float:
        """At the best draft length."""
        return min(
            self.lone_step(Work(decodes=1 + drafts, context=context), drafts)
            / (1 + sum(self.acceptance[:drafts]))
            for drafts in range(len(self.acceptance) + 1)
        )

    def longest_mean_step(self, tpot: float) -> float:
        return math.inf if self.remote_answers else tpot * (1 + sum(self.acceptance))


@dataclass(frozen=True)
class Alone:
    """Each request's TTFT and TPOT on an idle replica that has kept every prefix."""

    ttft: Seconds
    tpot: Seconds

    def picked(self, rows: Sequence[int]) -> "Alone":
        return Alone(self.ttft[rows], self.tpot[rows])

    def share_within(self, target: Target) -> float:
        return float(np.mean((self.ttft <= target.ttft) & (self.tpot <= target.tpot)))

    def best_target(self, share: float) -> Target:
        """What this share of the requests could meet, for each of the two by itself."""
        return Target(float(np.quantile(self.ttft, share)), float(np.quantile(self.tpot, share)))


def alone(trace: Trace, costs: Costs) -> Alone:
    rows = zip(trace.prompts.tolist(), trace.outputs.tolist(), _reused(trace).tolist(), strict=True)
    times = [
        (
            costs.lone_ttft(prompt, reused),
            costs.lone_tpot(prompt + output // 2) if output > 1 else 0,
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


def device_seconds(trace: Trace, costs: Costs) -> tuple[Seconds, Seconds]:
    """What each request's prompt, and its answer, add to large steps that run anyway."""
    profile = costs.profile
    steps = [profile.seconds(Work(decodes=tokens)) for tokens in (_CHUNK, 2 * _CHUNK)]
    per_decode = (steps[1] - steps[0]) / _CHUNK
    per_token = per_decode - profile.decode_us / 1e6
    prompts, outputs = trace.prompts.astype(float), trace.outputs.astype(float)
    prefill = prompts * (per_token + profile.pair_ns / 1e9 * prompts / 2)
    decode = outputs * (per_decode + profile.context_ns / 1e9 * (prompts + outputs / 2))
    return prefill * (not costs.remote_prompts) / costs.ranks, decode / costs.ranks


class Queue:
    """A replica as one queue, served in arrival order. It is rough, but costs next to nothing."""

    def __init__(self, trace: Trace, costs: Costs, tpot: float, reuse: bool = False) -> None:
        prefill, decode = device_seconds(trace, costs)
        if reuse:
            prefill = prefill * (1 - _reused(trace) / trace.prompts)
        least_step = costs.profile.seconds(Work(decodes=1))
        # About half of the least step is a fixed cost, which is paid once in each TPOT.
        usable = max(0.1, 1 - least_step / 2 / costs.longest_mean_step(tpot))
        self._prefill = prefill * costs.ranks / usable
        self._service = np.maximum(prefill + decode, least_step / _BATCH / costs.ranks) / usable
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


def prefill_pace(trace: Trace, costs: Costs, tpot: float, budget: int, interval: int) -> float:
    """Prompt tokens a second, with a full step in every `interval`. 0 if that misses the TPOT."""
    full = costs.profile.seconds(Work().with_chunk(math.ceil(trace.prompts.mean() / 2), budget))
    longest = costs.longest_mean_step(tpot)
    batch = Work(decodes=_BATCH // 2, context=int(trace.prompts.mean()) * _BATCH // 2)
    # If that batch leaves no time for prefill, a server that holds its load runs a smaller one.
    seconds = full + (interval - 1) * min(costs.profile.seconds(batch), longest * 0.6)
    return budget / seconds if seconds <= interval * longest else 0.0


def round_up_ms(seconds: float) -> float:
    """The next figure that a person would choose for a target."""
    milliseconds = max(1, seconds * 1e3)
    decade = 10 ** math.floor(math.log10(milliseconds))
    return float(next(n * decade for n in _ROUND_FIGURES if n * decade >= milliseconds))

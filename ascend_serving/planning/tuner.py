"""vLLM at its best: the options that are tuned for it, and the order in which they are tried."""

import argparse
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs

from ascend_serving.engine.compat.commands import has_prefill_interval
from ascend_serving.errors import counted
from ascend_serving.planning.arithmetic import Costs, prefill_pace
from ascend_serving.simulation.replica import Replica, make_replica, policy_for, stock_line
from ascend_serving.traces.trace import Trace

Tuning = dict[str, Any]  # by vLLM's names, without the options that are left at their defaults
BUDGET, INTERVAL = "max_num_batched_tokens", "prefill_schedule_interval"
DRAFTS, HOLD = "num_speculative_tokens", "enable_prefill_hold"
_THRESHOLD, _WEIGHT = "long_prefill_token_threshold", "prefill_hold_ttft_weight"
_WINDOW, _USAGE = "cache_aware_admission_window", "cache_aware_admission_threshold"
_ADAPTIVE, _LONGEST_HOLD = f"{_THRESHOLD}_adaptive", "prefill_hold_max_wait"
_POLICY = "scheduling_policy"
_TUNED = (
    *(BUDGET, INTERVAL, HOLD, _WEIGHT, _LONGEST_HOLD, _THRESHOLD, _ADAPTIVE, _WINDOW, _USAGE),
    *("watermark", "max_num_active_seqs", _POLICY),
)
# A line with one of these is also a line for a vLLM that lacks the option.
_OFF = {INTERVAL: 1, _THRESHOLD: 0, _ADAPTIVE: False}
BUDGETS = (128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 16384)
_INTERVALS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# Places along the budgets and the intervals. Where prefill has a fixed cost, a longer interval
# helps only with a larger budget, so they also move together.
_DIRECTIONS = ((0, 1), (1, 1), (1, 0), (0, -1), (-1, -1), (-1, 0))
_MOVES = [(far * budget, far * interval) for far in (1, 2) for budget, interval in _DIRECTIONS]
_MOVES.append((2, 1))  # the first interval doubles, where a budget grows by half
_LIKELY = 3


@dataclass(frozen=True)
class Tuner:
    line: argparse.Namespace  # ours
    ours: Replica
    costs: Costs

    def replica(self, tuning: Tuning) -> Replica:
        """Our line under vLLM's scheduler, with these options."""
        line = stock_line(self.line, tuning[BUDGET])
        vars(line).update({k: tuning.get(k, getattr(AsyncEngineArgs, k, None)) for k in _TUNED})
        line.speculative_config = line.spec_method = line.spec_model = line.spec_tokens = None
        if (drafts := tuning.get(DRAFTS)) and (asked := self.ours.speculation):
            rates = asked.synthetic_acceptance_rates
            line.speculative_config = {
                "method": asked.method,
                "num_speculative_tokens": drafts,
                "synthetic_acceptance_rates": rates and rates[:drafts],
            }
        return make_replica(line, self.ours.profile)

    def starts(self, trace: Trace, tpot: float, ttft: float) -> list[Tuning]:
        """The lines with the fastest prefill within the TPOT, vLLM's own hold, and the user's."""

        def pace(each: Tuning) -> tuple[float, int]:
            speed = prefill_pace(trace, self.costs, tpot, each[BUDGET], each[INTERVAL])
            # A long interval prefills a little faster, but makes each prompt wait for it.
            return speed / each[INTERVAL] ** 0.25, -each[BUDGET]

        profile, lines = self.costs.profile, list[Tuning]()
        has_fixed_cost = self.costs.ranks > 1 or profile.prefill_floor_ms or profile.prefill_ms
        for interval in self._intervals if has_fixed_cost else (1,):
            lines.append(max(({BUDGET: n, INTERVAL: interval} for n in self._budgets), key=pace))
        lines = sorted(lines, key=pace, reverse=True)[:_LIKELY]
        if self.costs.remote_prompts:
            lines = [{BUDGET: self._budgets[-1]}]
        elif self.costs.ranks > 1 and not self.costs.remote_answers:
            hold = {HOLD: True, _LONGEST_HOLD: round(ttft / 2, 3)}
            lines += [lines[0] | hold | {INTERVAL: 1, _WEIGHT: w} for w in (1.0, 0.1, 0.01)]
        if self._reuses_prefixes:  # most prefill is then short, and must get past the cold prompts
            lines.insert(0, {BUDGET: 2048, _THRESHOLD: 1024, _WINDOW: 64})
        own = {name: value for name in _TUNED if (value := getattr(self.line, name, None))}
        drafts = {DRAFTS: (len(self.costs.acceptance) + 1) // 2} if self.ours.speculation else {}
        common = drafts | {_POLICY: policy_for(trace)}
        return list(self._usable(each | common for each in [*lines, *[own] * (BUDGET in own)]))

    def neighbours(self, best: Tuning) -> Iterator[Tuning]:
        budget, interval = best[BUDGET], best.get(INTERVAL, 1)
        changes: list[Tuning] = [
            {
                BUDGET: _along(self._budgets, budget, more_tokens),
                INTERVAL: 1 if HOLD in best else _along(self._intervals, interval, more_steps),
            }
            for more_tokens, more_steps in _MOVES
        ]
        changes += [{DRAFTS: n} for n in range(len(self.costs.acceptance) + 1) if DRAFTS in best]
        for name in (_WEIGHT, _LONGEST_HOLD) if HOLD in best else ():
            value = best.get(name, getattr(AsyncEngineArgs, name))
            changes += [{name: round(value * factor, 4)} for factor in (0.5, 2)]
        if not self.costs.remote_prompts:
            parts = [n for n in (0, budget // 2, budget // 4, 3 * budget // 4) if not 0 < n < 128]
            changes += [{_THRESHOLD: tokens, _ADAPTIVE: False} for tokens in parts]
            # The adaptive cap is a fair share of the budget, so it pays with a large one.
            changes += [{BUDGET: n, _THRESHOLD: 128, _ADAPTIVE: True} for n in (budget, 4096)]
        if self._reuses_prefixes:
            changes += [{_WINDOW: 64, _USAGE: usage} for usage in (0.0, 0.5)]
        changes += [{"watermark": 0.05}, {"max_num_active_seqs": 96}, {_POLICY: "fcfs"}]
        return self._usable(best | change for change in changes)

    def _usable(self, tunings: Iterator[Tuning]) -> Iterator[Tuning]:
        """Those that this vLLM takes."""
        seats = self.ours.config.scheduler_config.max_num_seqs
        for each in tunings:
            each = {
                name: value
                for name, value in each.items()
                if value != _OFF.get(name, getattr(AsyncEngineArgs, name, None))
            }
            fits = each.get(_THRESHOLD, 0) < each[BUDGET]
            fits &= each.get("max_num_active_seqs", 0) < min(seats, each[BUDGET])
            if fits and all(hasattr(self.line, k) for k in each if k != DRAFTS):
                yield each

    @property
    def _reuses_prefixes(self) -> bool:
        return self.ours.config.cache_config.enable_prefix_caching and self.costs.has_prefixes

    @property
    def _budgets(self) -> Sequence[int]:
        if not self.costs.remote_prompts:
            return BUDGETS
        # Once every seat's decode fits, a larger budget changes nothing.
        full = self.ours.config.scheduler_config.max_num_seqs * (1 + len(self.costs.acceptance))
        return BUDGETS[: 1 + bisect_left(BUDGETS, full)]

    @property
    def _intervals(self) -> Sequence[int]:
        mixes = not (self.costs.remote_prompts or self.costs.remote_answers)
        return _INTERVALS if mixes and has_prefill_interval(self.costs.ranks) else (1,)


def _along(values: Sequence[int], value: int, places: int) -> int:
    if not places:
        return value
    place = bisect_right(values, value) - 1 if places > 0 else bisect_left(values, value)
    return values[min(len(values) - 1, max(0, place + places))]


def climb(
    starts: Sequence[Tuning],
    neighbours: Callable[[Tuning], Iterator[Tuning]],
    score: Callable[[Tuning, float], float],
) -> tuple[Tuning, float]:
    """Go from the best of the starts to a better neighbour, for as long as there is one.

    `score` is told the score to beat, and may give 0 as soon as it knows that it cannot.
    """
    best, highest, tried = starts[0], 0.0, list[Tuning]()

    def wins(tuning: Tuning) -> bool:
        nonlocal best, highest
        if tuning in tried:
            return False
        tried.append(tuning)
        if (found := score(tuning, highest)) > highest:
            best, highest = tuning, found
        return best is tuning and found > 0

    for tuning in starts:
        wins(tuning)
    while any(map(wins, neighbours(best))):
        pass
    return best, highest


def flags_of(tuning: Tuning) -> str:
    words = [
        f"--{name.replace('_', '-')}" + f" {value}" * (value is not True)
        for name, value in tuning.items()
        if name != DRAFTS
    ]
    if (drafts := tuning.get(DRAFTS)) is not None:
        words.append(f"and {counted(drafts, 'draft token') if drafts else 'no speculation'}")
    return " ".join(words)

"""vLLM at its best: the options that a plan tunes for it, and the order in which it tries them."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ascend_serving.bench.planning.arithmetic import Costs, prefill_pace
from ascend_serving.bench.replica import Replica, stock_line
from ascend_serving.bench.trace import Trace
from ascend_serving.engine.compat.commands import has_prefill_interval

BUDGETS = (128, 256, 384, 512, 768, 1024, 1536, 2048, 4096, 8192)
_THRESHOLDS = (0, 256, 512)
_INTERVALS = (1, 2, 4, 8, 16, 32)
# Going outwards from the best value of an option, the search stops after this many losers.
_PATIENCE = 2
_NAMES = {
    "budget": "max_num_batched_tokens",
    "threshold": "long_prefill_token_threshold",
    "interval": "prefill_schedule_interval",
    "drafts": "num_speculative_tokens",
}


class Tuning(NamedTuple):
    budget: int
    threshold: int = 0  # the most tokens of one prompt in a step
    interval: int = 1  # one step in this many may prefill
    drafts: int = 0

    def line(self, ours: argparse.Namespace, replica: Replica) -> argparse.Namespace:
        """Our line under vLLM's scheduler, with these options."""
        line = stock_line(ours, self.budget)
        line.long_prefill_token_threshold = self.threshold
        line.prefill_schedule_interval = self.interval
        line.speculative_config = line.spec_method = line.spec_model = line.spec_tokens = None
        if self.drafts and (asked := replica.speculation):
            rates = asked.synthetic_acceptance_rates
            line.speculative_config = {
                "method": asked.method,
                "num_speculative_tokens": self.drafts,
                "synthetic_acceptance_rates": rates and rates[: self.drafts],
            }
        return line

    def options(self, speculates: bool) -> dict[str, int]:
        """By vLLM's names, without those that are left at their defaults."""
        return {
            _NAMES[field]: value
            for field, value in self._asdict().items()
            if value != self._field_defaults.get(field) or (field == "drafts" and speculates)
        }

    @classmethod
    def of(cls, options: Mapping[str, int]) -> "Tuning":
        return cls(**{field: options[name] for field, name in _NAMES.items() if name in options})


Choices = Mapping[str, Sequence[int]]  # by the fields of `Tuning`, in rising order


def choices_for(line: argparse.Namespace, ours: Replica, costs: Costs) -> Choices:
    """The line's own values are among them."""
    profile, drafts = costs.profile, len(costs.acceptance)
    budgets = sorted({*BUDGETS, line.max_num_batched_tokens or BUDGETS[0]})
    if costs.remote_prompts:  # once every seat's decode fits, a larger budget changes nothing
        full = ours.config.scheduler_config.max_num_seqs * (1 + drafts)
        budgets = budgets[: 1 + sum(budget < full for budget in budgets)]
    # A cadence pays where a step with prefill has a cost of its own, or holds up other ranks.
    has_fixed_cost = costs.ranks > 1 or profile.prefill_floor_ms or profile.prefill_ms
    mixes = not (costs.remote_prompts or costs.remote_answers)
    has_cadence = has_fixed_cost and mixes and has_prefill_interval(costs.ranks)
    intervals = {*_INTERVALS, getattr(line, _NAMES["interval"], 1)}
    thresholds = {*_THRESHOLDS, line.long_prefill_token_threshold or 0}
    return {
        "budget": budgets,
        "interval": sorted(intervals) if has_cadence else (1,),
        "drafts": range(drafts + 1),
        "threshold": (0,) if costs.remote_prompts else sorted(thresholds),
    }


def likely_tunings(choices: Choices, trace: Trace, costs: Costs, tpot: float) -> list[Tuning]:
    """Each interval with its largest budget within the TPOT. The fastest prefill comes first."""

    def pace(tuning: Tuning) -> tuple[float, int]:
        return prefill_pace(trace, costs, tpot, tuning.budget, tuning.interval), -tuning.budget

    budgets, drafts = choices["budget"], (choices["drafts"][-1] + 1) // 2
    if costs.remote_prompts:
        return [Tuning(budgets[-1], drafts=drafts)]
    likely = [
        max((Tuning(budget, 0, interval, drafts) for budget in budgets), key=pace)
        for interval in choices["interval"]
    ]
    # A long interval prefills a little faster, but makes each prompt wait for it.
    return sorted(likely, key=lambda each: -pace(each)[0] / each.interval**0.25)


def climb(
    choices: Choices, likely: Sequence[Tuning], wins: Callable[[Tuning], bool | None]
) -> None:
    """Offer tunings to `wins`, which says if one is the best so far, or None while none holds."""
    best, tried = likely[0], set()

    def offer(tuning: Tuning) -> bool | None:
        nonlocal best
        if tuning in tried or tuning.threshold >= tuning.budget:
            return False
        tried.add(tuning)
        if won := wins(tuning):
            best = tuning
        return won

    for tuning in likely:
        offer(tuning)
    before = None
    while best != before:
        before = best
        for name, values in choices.items():
            place = values.index(getattr(best, name))
            for outwards in (values[:place][::-1], values[place + 1 :]):
                losers = 0
                for value in outwards:
                    losers = losers + 1 if offer(best._replace(**{name: value})) is False else 0
                    if losers == _PATIENCE:
                        break

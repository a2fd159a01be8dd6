"""Switch each mechanism of the policy off in turn, and show what it was worth, in simulation.

python -m benchmarks.ablation TRACE_FOLDER [--only borrowing,pace,...]
"""

import argparse
import math
from dataclasses import replace
from functools import partialmethod
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ascend_serving.scheduler.admission import memory
from ascend_serving.scheduler.cost import sizes
from ascend_serving.scheduler.job import Target
from ascend_serving.scheduler.order import deadline, lateness
from ascend_serving.scheduler.step import budget, pace, slack
from benchmarks.conditions import Condition, Figures, devices, hard_conditions, made_up
from benchmarks.workloads import load


def never_forgiving(*args: Any, **kwargs: Any) -> float:
    return slack.next_token_due(*args, **kwargs | {"catch_up_steps": math.inf})


def never_held_back(self: Any, *args: Any, spent: Any) -> None:
    spent(self, *args[:-1], held_back=False)


SWITCHES = {
    "bank": (budget, "next_token_due", lambda *args, **kwargs: math.inf),
    "forgiveness": (budget, "next_token_due", never_forgiving),
    "borrowing": (budget, "_MAX_LEAST_OUTPUT", 0),
    "own_targets_yield": (budget, "_AT_RISK", math.inf),
    "floor": (budget, "PREFILL_FLOOR", 0),
    "efficient_steps": (budget.Budget, "efficient_chunk", lambda self, _: self._min_chunk),
    "waiting_for_more": (budget.Budget, "_waits_for_more", lambda *args: False),
    "hold_limit": (
        budget.Budget,
        "spent",
        partialmethod(never_held_back, spent=budget.Budget.spent),
    ),
    "late_share_by_age": (lateness, "_AIM", math.inf),
    "overload": (lateness, "_OVERLOAD_STRETCH", 0),
    "cost_by_size": (sizes.CostBySize, "add", lambda *args: None),
    "short_first": (deadline.MostDeadlines, "_short_first", lambda self, jobs, *args: jobs),
    "pace": (pace, "_SLOW_DOWN", 1),
    "memory_forecast": (memory, "_TOKENS_PER_STEP_AHEAD", 1 << 30),
}


def probes(folder: Path) -> list[Condition]:
    conv, code, on = load(folder, "conv", 700, 700), load(folder, "code", count=600), devices(None)
    hard = {condition.name: condition for condition in hard_conditions(folder, None)}
    short = replace(conv, trace=conv.trace.window(0, 400))
    tight = replace(short, target=Target(0.6, 0.024))
    return [
        Condition("conv, 7/s", conv, 7),
        Condition("conv, 12/s", conv, 12),
        Condition("code", code, 0.8),
        Condition("experts", replace(short, profile=on["experts"], target=Target(2, 0.045)), 2.5),
        Condition(
            "eager, short prompts",
            replace(conv, trace=made_up(400, 150, 100), profile=on["eager"]),
            12,
        ),
        Condition("tight targets", replace(tight, trace=made_up(60, 300, 900)), 1.2),
        Condition("stepped", replace(short, profile=on["stepped"], target=Target(2, 0.12)), 6),
        hard["long prompts"],
        Condition("own targets", short, 6, every_twentieth={"tpot_ms": 22}),
        Condition("little memory", short, math.inf, {"kv_share": 0.1, "slo": False}),
    ]


def changes(before: Figures, after: Figures) -> list[str]:
    points = 100 * (after.attainment - before.attainment)
    throughput, latency = after.throughput / before.throughput, after.latency / before.latency
    found = {
        f"{points:+.0f} points": abs(points) >= 1.5,
        f"throughput {throughput:.2f}x": abs(throughput - 1) >= 0.02,
        f"mean latency {latency:.2f}x": abs(latency - 1) >= 0.05,
        f"worst wait {before.wait:.0f} to {after.wait:.0f} s": abs(after.wait - before.wait)
        > max(1, before.wait / 4),
        f"preemptions {before.preemptions} to {after.preemptions}": (
            abs(after.preemptions - before.preemptions) > 5
        ),
    }
    return [text for text, matters in found.items() if matters]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default=",".join(SWITCHES))
    options = parser.parse_args()
    whole = [(probe, probe.figures()) for probe in probes(options.folder)]
    for name in options.only.split(","):
        print(f"without {name}:", flush=True)
        with patch.object(*SWITCHES[name]):
            for probe, before in whole:
                if found := changes(before, probe.figures()):
                    print(f"  {probe.name}: {', '.join(found)}", flush=True)


if __name__ == "__main__":
    main()

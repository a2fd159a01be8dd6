"""Switch each mechanism of the policy off in turn, and show what it was worth, in simulation.

python -m benchmarks.ablation TRACES [--only floor,pace,...]
"""

import argparse
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ascend_serving.planning.workers import run_all
from ascend_serving.scheduler.admission import memory
from ascend_serving.scheduler.cost import sizes
from ascend_serving.scheduler.job import Target
from ascend_serving.scheduler.order import lateness
from ascend_serving.scheduler.step import budget, efficiency, pace, slack
from benchmarks.conditions import Condition, hard_conditions, made_up
from benchmarks.devices import hard_devices
from benchmarks.workloads import Figures, load


def with_slack(**changes: Any) -> tuple[Any, ...]:
    def due(*args: Any, **kwargs: Any) -> float:
        return slack.next_token_due(*args, **kwargs | changes)

    return budget, "next_token_due", due


def with_need(**changes: Any) -> tuple[Any, ...]:
    need = budget.Budget.need
    return budget.Budget, "need", lambda *args: need(*args)._replace(**changes)


def with_demand(**changes: Any) -> tuple[Any, ...]:
    demand = lateness.Lateness.demand
    return lateness.Lateness, "demand", lambda *args: replace(demand(*args), **changes)


def never_waiting_for_more(self: Any, step: Any, now: Any, need: Any = budget.Budget.need) -> Any:
    return need(self, step, replace(now, arrival_gap=math.inf))


SWITCHES = {
    "bank": (budget, "next_token_due", lambda *args, **kwargs: math.inf),
    "forgiveness": with_slack(catch_up=math.inf),
    "own_targets_yield": with_slack(own_targets=True),
    "lending": with_slack(repaid_by=0),
    "ease": with_need(enough=math.inf),
    "floor": with_need(paying=False),
    "efficient_steps": (efficiency.NextStep, "efficient_chunk", property(lambda s: s.min_chunk)),
    "waiting_for_more": (budget.Budget, "need", never_waiting_for_more),
    "hold_limit": with_need(overdue=False),
    "late_share_by_age": with_demand(share=0),
    "overload": (lateness, "_OVERLOAD_STRETCH", 0),
    "cost_by_size": (sizes.CostBySize, "add", lambda *args: None),
    "pace": (pace, "_SLOW_DOWN", 1),
    "memory_forecast": (memory, "_TOKENS_PER_STEP_AHEAD", 1 << 30),
}


def probes(folder: Path) -> list[Condition]:
    conv, code = load(folder, "conv", 700, 700), load(folder, "code", count=600)
    on = hard_devices(None)
    hard = {condition.name: condition for condition in hard_conditions(folder, None)}
    short = replace(conv, trace=conv.trace.window(0, 400))
    tight = replace(short, target=Target(0.6, 0.024))
    return [
        Condition("conv, 7/s", conv, 7),
        Condition("conv, 12/s", conv, 12),
        Condition("code", code, 0.8),
        Condition("code, a light load", replace(code, trace=code.trace.window(0, 300)), 0.1),
        Condition("experts", replace(short, profile=on["experts"], target=Target(2, 0.045)), 2.5),
        Condition(
            "eager, short prompts",
            replace(conv, trace=made_up(400, 150, 100), profile=on["eager"]),
            12,
        ),
        Condition("tight targets", replace(tight, trace=made_up(60, 300, 900)), 1.2),
        Condition("tight TTFT", replace(short, profile=on["32B"], target=Target(0.8, 0.07)), 1.2),
        Condition("stepped", replace(short, profile=on["stepped"], target=Target(2, 0.08)), 5),
        hard["long prompts"],
        Condition("own targets", short, 6, every_twentieth={"tpot_ms": 22}),
        Condition("little memory", short.with_cache(0.1), math.inf, {"slo": False}),
    ]


def changes(before: Figures, after: Figures) -> list[str]:
    points = 100 * (after.attainment - before.attainment)
    throughput, latency = (
        after.requests_per_s / before.requests_per_s,
        after.latency_s / before.latency_s,
    )
    tpot = after.tpot_ms.mean / before.tpot_ms.mean
    found = {
        f"{points:+.0f} points": abs(points) >= 1.5,
        f"throughput {throughput:.2f}x": abs(throughput - 1) >= 0.02,
        f"mean latency {latency:.2f}x": abs(latency - 1) >= 0.05,
        f"mean TPOT {tpot:.2f}x": abs(tpot - 1) >= 0.05,
        f"worst wait {before.wait_s:.0f} to {after.wait_s:.0f} s": abs(after.wait_s - before.wait_s)
        > max(1, before.wait_s / 4),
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
    conditions = probes(options.folder)
    whole = run_all([probe.ours for probe in conditions])

    def without(name: str) -> None:
        lines = [f"without {name}:"]
        with patch.object(*SWITCHES[name]):
            for probe, before in zip(conditions, whole, strict=True):
                if found := changes(before, probe.ours()):
                    lines.append(f"  {probe.name}: {', '.join(found)}")
        print("\n".join(lines), flush=True)

    run_all([partial(without, name) for name in options.only.split(",")])


if __name__ == "__main__":
    main()

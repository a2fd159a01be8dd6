"""Take each term of the policy out in turn, and show what it was worth, in simulation.

python -m benchmarks.ablation TRACES [--only charges,pace,...]
"""

import argparse
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

from ascend_serving.planning.workers import run_all
from ascend_serving.scheduler import planner
from ascend_serving.scheduler.admission import memory
from ascend_serving.scheduler.cost import fit, model, sizes, usage
from ascend_serving.scheduler.job import Target
from ascend_serving.scheduler.step import bids, choice, pace
from benchmarks.conditions import Condition
from benchmarks.devices import hard_devices
from benchmarks.workloads import Figures, load

# Each with the probe on which it matters.
SWITCHES = {
    "charges": ("code", planner, "risks_of", lambda *args: []),
    "deadlines": ("code", bids.Bids, "_for_deadline", lambda *args: 0.0),
    "lateness": ("overload", bids, "_LATENESS", 0),
    "stretch": ("overload", bids, "_OVERLOAD_STRETCH", 0),
    "late_share": ("overload", usage.Usage, "shared", lambda *args: None),
    "withheld": ("tight TPOT", bids, "_WITHHELD", 0),
    "latency": ("light load", choice, "_LATENCY", 0),
    "floor": ("fixed cost", model, "fit_with_floor", lambda *args: (fit.fit(*args), 0.0)),
    "cost_by_size": ("stepped", sizes.CostBySize, "add", lambda *args: None),
    "pace": ("little memory", pace, "_SLOW_DOWN", 1),
    "memory_forecast": ("little memory", memory, "_TOKENS_PER_STEP_AHEAD", 1 << 30),
}


def probes(folder: Path) -> dict[str, Condition]:
    conv, code = load(folder, "conv", 700, 500), load(folder, "code", count=400)
    on = hard_devices(None)
    tight = replace(code, profile=on["stepped"], target=Target(1.3, 0.025))
    conditions = [
        Condition("code", code, 0.8),
        Condition("overload", replace(conv, target=Target(1, 0.05)), 12),
        Condition("tight TPOT", tight, 0.5),
        Condition("fixed cost", replace(conv, profile=on["experts"]), 8.5),
        Condition("light load", replace(conv, profile=on["eager"], target=Target(5, 0.1)), 4),
        Condition("stepped", replace(conv, profile=on["stepped"], target=Target(2, 0.08)), 6),
        Condition("little memory", conv.with_cache(0.1), math.inf, {"slo": False}),
    ]
    return {condition.name: condition for condition in conditions}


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
    conditions, names = probes(options.folder), options.only.split(",")
    used = list(dict.fromkeys(SWITCHES[name][0] for name in names))
    whole = dict(zip(used, run_all([conditions[probe].ours for probe in used]), strict=True))

    def without(name: str) -> None:
        probe, *switch = SWITCHES[name]
        with patch.object(*switch):
            found = changes(whole[probe], conditions[probe].ours())
        print(f"without {name}, on {probe}: {', '.join(found) or 'no change'}", flush=True)

    run_all([partial(without, name) for name in names])


if __name__ == "__main__":
    main()

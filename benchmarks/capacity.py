"""The scheduler's simulated figures in docs/benchmarks.md: ours against vLLM's.

    python -m benchmarks.capacity TRACE_FOLDER [--kernels FOLDER] [--only bounded,sweep,...]

The folder holds azure2023_conv.csv, azure2023_code.csv and mooncake_conversation.jsonl.
"""

import argparse
import math
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ascend_serving.planning.reports.charts import capacity_figure
from ascend_serving.simulation.replica import Replica
from ascend_serving.simulation.loop import Simulation
from ascend_serving.traces.trace import Trace
from benchmarks import tuning
from benchmarks.conditions import edge_conditions, hard_conditions, never_worse, random_condition
from benchmarks.runs import Figures
from benchmarks.workloads import WORKLOADS, Workload, load, say

# Where each search for our capacity starts, as a multiple of vLLM's. A poor guess costs only time.
LIKELY = {"conv": (1.1, 1.37, 1.08), "code": (1.65, 2.2, 1.3), "mooncake": (1.35, 1.9, 1.3)}


def compare_capacity(work: Workload, share: float, likely: float, bounded: bool = True) -> float:
    line, base = work.baseline(share)
    replica, name = work.ours(bounded=bounded), "ours" if bounded else "ours, with no bound"
    ours = work.capacity(replica, share, base * likely or work.guess)
    if not base or not ours:
        say(work, f"at {share:.0%}: vLLM {base:.3f}/s, {name} {ours:.3f}/s")
        return math.nan
    flags = " ".join(tuning.flags(line))
    say(work, f"at {share:.0%}: vLLM with {flags} {work.describe(work.tuned(line), base)}")
    say(work, f"at {share:.0%}: {name} {work.describe(replica, ours)} = {ours / base:.2f}x")
    if len(line) > 1:
        _, plain = work.baseline(share, budget_only=True)
        say(
            work,
            f"at {share:.0%}: {ours / plain:.2f}x its {plain:.3f}/s with only the budget tuned",
        )
    return ours / base


def bounded(work: Workload) -> float:
    return compare_capacity(work, 0.9, LIKELY[work.name][0])


def lifted(work: Workload) -> float:
    return compare_capacity(work, 0.9, LIKELY[work.name][1], bounded=False)


def strict(work: Workload) -> None:
    if not work.caching:
        compare_capacity(work, 0.99, LIKELY[work.name][2])


def overload(work: Workload) -> None:
    line, base = work.baseline(0.9)
    stock = [work.report(work.tuned(line), base * factor) for factor in (1, 1.1, 1.2, 1.4, 1.7, 2)]
    ours, theirs = (work.report(replica, 2 * base) for replica in (work.ours(), work.vllm(2048)))
    peak = max(report.attainment * report.rate for report in (*stock, theirs))
    say(
        work,
        f"overload: goodput while requests arrive {ours.attainment * 2 * base / peak:.2f}x vLLM's "
        f"peak, {ours.completed} of {ours.requests} finish, worst wait {ours.wait_s:.0f} s to "
        f"vLLM's {theirs.wait_s:.0f}",
    )


def best_at_once(work: Workload, kv_share: float) -> tuple[str, Figures]:
    def report(line: tuning.Line) -> Figures:
        return work.report(work.tuned(line, kv_share=kv_share), math.inf)

    line, _ = tuning.best_line(
        {tuning.BUDGET: 2048},
        partial(tuning.for_throughput, caching=work.caching),
        lambda line, _: report(line).total_tokens_per_s,
    )
    return " ".join(tuning.flags(line)), report(line)


def at_once(work: Workload, kv_share: float) -> None:
    flags, best = best_at_once(work, kv_share)
    for slo in (False, True):
        report = work.report(work.ours(slo=slo, kv_share=kv_share), math.inf)
        say(
            work,
            f"all at once, {kv_share:.0%} of the KV, {'an' if slo else 'no'} slo: "
            f"{report.total_tokens_per_s / best.total_tokens_per_s:.3f}x against {flags}, "
            f"{report.preemptions} preemptions to {best.preemptions}, "
            f"{report.completed} to {best.completed} finish",
        )


def throughput(work: Workload) -> None:
    at_once(work, 1)


def memory(work: Workload) -> None:
    at_once(work, 0.2)


def gaps(work: Workload) -> None:
    if work.name == "conv":
        _, base = work.baseline(0.9)
        for factor in (0.25, 0.5, 0.75, 1):
            report = work.report(work.ours(itl_ms=50), base * factor)
            say(work, f"itl_ms 50 at {factor}x vLLM's capacity: p99 gap {report.itl_ms.p99:.1f} ms")


def host_seconds(replica: Replica, running: int, waiting: int) -> float:
    """The median CPU time of `schedule` plus `update_from_output`, once the seats are full."""
    count = running + waiting
    trace = Trace(np.zeros(count), np.full(count, 128), np.full(count, 10_000))
    simulation = Simulation(trace, replica)
    scheduler, spent = simulation.scheduler, []

    def timed(method: Any) -> Any:
        def call(*args: Any) -> Any:
            start = time.thread_time()
            result = method(*args)
            spent.append(time.thread_time() - start)
            return result

        return call

    with simulation.clock():
        while len(scheduler.running) < running:
            simulation.advance()
        scheduler.schedule = timed(scheduler.schedule)
        scheduler.update_from_output = timed(scheduler.update_from_output)
        for _ in range(150):
            simulation.advance()
    return statistics.median(map(sum, zip(spent[::2], spent[1::2], strict=False)))


def host(work: Workload) -> None:
    if work.name == "conv":
        cases = [(work.vllm(2048), 0), (work.ours(), 0), (work.ours(), 1000), (work.ours(), 10_000)]
        rounds = [[host_seconds(replica, 256, queue) for replica, queue in cases] for _ in range(5)]
        stock, ours, some, many = map(min, zip(*rounds, strict=True))
        say(work, f"host time with 256 running: {ours / stock:.2f}x vLLM's {stock * 1e3:.2f} ms")
        say(
            work,
            f"with 1,000 waiting: {some / stock:.2f}x; from there to 10,000: {many / some:.2f}x",
        )


def slowdown(work: Workload) -> None:
    simulation = Simulation(work.trace.at_rate(work.guess / 2), work.ours())
    samples = simulation.scheduler.planner.timeline.samples
    with simulation.clock():
        for _ in range(3000):
            simulation.advance()
        costs = ("floor_ms", "base_ms", "token_us", "context_ns", "pair_ns")
        profile = simulation.profile
        simulation.profile = profile.model_copy(update={c: 2 * getattr(profile, c) for c in costs})
        samples.clear()
        while len(samples) < 1000 and simulation.advance():
            pass
    errors = [abs(sample.predicted / sample.seconds - 1) for sample in samples]
    means = np.convolve(errors, np.ones(20) / 20, "valid")
    steps = np.flatnonzero(means > 0.1)[-1] + 20
    say(work, f"device twice as slow: the 20-step mean error stays under 10% after {steps} steps")


def plot(works: list[Workload], path: Path) -> None:
    panels = {}
    for work in works:
        line, base = work.baseline(0.9)
        panels[f"{work.name}, {work.profile.name}"] = [
            work.report(replica, base * factor).model_copy(update={"label": label})
            for label, replica in (
                ("ascend-serving", work.ours()),
                ("vLLM at its best", work.tuned(line)),
            )
            for factor in (0.5, 1, 1.2, 1.4, 1.7, 2)
        ]
    capacity_figure(panels).savefig(path, metadata={"Software": None})


def main() -> None:
    sections = [bounded, lifted, strict, overload, throughput, memory, gaps, host, slowdown]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("--kernels", type=Path, help="LLMServingSim's timings of Llama-3.1-8B on an RTX PRO 6000")
    add(
        "--only",
        default=",".join([*(s.__name__ for s in sections), "conditions", "edges", "sweep"]),
    )
    add("--workloads", default=",".join(WORKLOADS))
    add("--skip", type=int, default=0, help="use a later part of each trace")
    add("--seeds", type=int, nargs=2, default=(0, 40), help="the sweep's first, and its end")
    add("--plot", type=Path, help="write the capacity plot here")
    options = parser.parse_args()
    only, folder, kernels = options.only.split(","), options.folder, options.kernels

    works = [load(folder, name, options.skip) for name in options.workloads.split(",")]
    for section in (section for section in sections if section.__name__ in only):
        ratios = [section(work) for work in works]
        if None not in ratios:
            mean = math.prod(ratios) ** (1 / len(ratios))
            print(f"{section.__name__}, geometric mean: {mean:.2f}x", flush=True)
    if "conditions" in only:
        never_worse("hard conditions", hard_conditions(folder, kernels), show_all=True)
    if "edges" in only:
        never_worse("edges", edge_conditions(folder), show_all=True)
    if "sweep" in only:
        drawn = (random_condition(seed, folder, kernels) for seed in range(*options.seeds))
        never_worse("sweep", drawn, show_all=False)
    if options.plot:
        plot(works, options.plot)


if __name__ == "__main__":
    main()

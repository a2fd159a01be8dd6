"""Ours against vLLM's scheduler in overload and with little memory, and the scheduler's own time.

python -m benchmarks.overload TRACES [--only overload,throughput,memory,gaps,host,slowdown]
"""

import argparse
import math
import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ascend_serving.planning.tuner import BUDGET, Tuning, climb, flags_of
from ascend_serving.planning.workers import run_all
from ascend_serving.simulation.loop import Simulation
from ascend_serving.simulation.replica import Replica
from ascend_serving.traces.trace import Trace
from benchmarks.workloads import WORKLOADS, Workload, load, say


def overload(work: Workload) -> None:
    best = work.baseline()
    rate = 2 * best.load
    stock = [work.stock_report(best.tuning, best.load * n) for n in (1, 1.1, 1.2, 1.4, 1.7, 2)]
    ours, theirs = work.report(work.ours(), rate), work.stock_report(2048, rate)
    peak = max(report.attainment * report.rate for report in (*stock, theirs))
    say(
        work,
        f"overload: goodput while requests arrive {ours.attainment * rate / peak:.2f}x vLLM's "
        f"peak, {ours.completed} of {ours.requests} finish, worst wait {ours.wait_s:.0f} s to "
        f"vLLM's {theirs.wait_s:.0f}",
    )


def at_once(work: Workload, kv_share: float) -> None:
    work = work.with_cache(kv_share)

    def others(line: Tuning) -> Iterator[Tuning]:
        """With everything queued, only the size of a step and the use of memory matter."""
        yield from (line | {BUDGET: tokens} for tokens in (384, 512, 1024, 2048, 8192))
        yield line | {"watermark": 0.02}
        if work.caching:
            yield line | {"cache_aware_admission_window": 32, "cache_aware_admission_threshold": 0}

    line, _ = climb(
        [{BUDGET: 2048}],
        others,
        lambda line, _: work.stock_report(line, math.inf).total_tokens_per_s,
    )
    best = work.stock_report(line, math.inf)
    for slo in (False, True):
        report = work.report(work.ours(slo=slo), math.inf)
        say(
            work,
            f"all at once, {kv_share:.0%} of the KV, {'an' if slo else 'no'} slo: "
            f"{report.total_tokens_per_s / best.total_tokens_per_s:.3f}x against {flags_of(line)}, "
            f"{report.preemptions} preemptions to {best.preemptions}, "
            f"{report.completed} to {best.completed} finish",
        )


def throughput(work: Workload) -> None:
    at_once(work, 1)


def memory(work: Workload) -> None:
    at_once(work, 0.2)


def gaps(work: Workload) -> None:
    if work.name == "conv":
        for factor in (0.25, 0.5, 0.75, 1):
            report = work.report(work.ours(itl_ms=50), work.baseline().load * factor)
            say(work, f"itl_ms 50 at {factor}x vLLM's capacity: p99 gap {report.itl_ms.p99:.1f} ms")


def timed_steps(simulation: Simulation, steps: float = math.inf) -> list[float]:
    """The CPU time of `schedule` plus `update_from_output`, for each of the next steps."""
    scheduler, spent = simulation.schedulers[0], []

    def timed(method: Any) -> Any:
        def call(*args: Any) -> Any:
            start = time.thread_time()
            result = method(*args)
            spent.append(time.thread_time() - start)
            return result

        return call

    scheduler.schedule = timed(scheduler.schedule)
    scheduler.update_from_output = timed(scheduler.update_from_output)
    with simulation.clock():
        while len(spent) < 2 * steps and simulation.advance():
            pass
    return list(map(sum, zip(spent[::2], spent[1::2], strict=False)))


def with_full_seats(replica: Replica, waiting: int, running: int = 256) -> float:
    count = running + waiting
    trace = Trace(np.zeros(count), np.full(count, 128), np.full(count, 10_000))
    simulation = Simulation(trace, replica)
    with simulation.clock():
        while len(simulation.schedulers[0].running) < running:
            simulation.advance()
    return statistics.median(timed_steps(simulation, 150))


def host(work: Workload) -> None:
    if work.name == "conv":
        cases = [(work.vllm(2048), 0), (work.ours(), 0), (work.ours(), 10_000)]
        rounds = [[with_full_seats(replica, queue) for replica, queue in cases] for _ in range(3)]
        stock, ours, many = map(min, zip(*rounds, strict=True))
        say(work, f"host time with 256 running: {ours / stock:.2f}x vLLM's {stock * 1e3:.2f} ms")
        say(work, f"with 10,000 waiting too: {many / stock:.2f}x")
        stock, ours = (
            statistics.fmean(timed_steps(Simulation(work.trace.at_rate(math.inf), replica)))
            for replica in (work.vllm(2048), work.ours())
        )
        say(work, f"with the trace queued at once: {ours / stock:.2f}x vLLM's {stock * 1e3:.2f} ms")


def slowdown(work: Workload) -> None:
    simulation = Simulation(work.trace.at_rate(work.baseline().load / 2), work.ours())
    samples = simulation.schedulers[0].planner.timeline.samples
    with simulation.clock():
        for _ in range(3000):
            simulation.advance()
        simulation.profile = simulation.profile.scaled(2)
        samples.clear()
        while len(samples) < 1000 and simulation.advance():
            pass
    errors = [abs(sample.predicted / sample.seconds - 1) for sample in samples]
    means = np.convolve(errors, np.ones(20) / 20, "valid")
    steps = np.flatnonzero(means > 0.1)[-1] + 20
    say(work, f"device twice as slow: the 20-step mean error stays under 10% after {steps} steps")


def main() -> None:
    sections = {s.__name__: s for s in (overload, throughput, memory, gaps, host, slowdown)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default=",".join(sections))
    options = parser.parse_args()
    works = [load(options.folder, name) for name in WORKLOADS]
    run_all([partial(sections[name], work) for name in options.only.split(",") for work in works])


if __name__ == "__main__":
    main()

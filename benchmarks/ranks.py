"""The figures in docs/ranks.md: ranks in lock-step, ours against vLLM's best prefill interval.

    python -m benchmarks.ranks TRACE_FOLDER [--only capacity,loads] [--workloads conv,code,...]
    python -m benchmarks.ranks TRACE_FOLDER --only emulated

The folder holds azure2023_conv.csv and azure2023_code.csv. Exits 1 if a target is missed.
"""

import argparse
import gc
import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ascend_serving.traces.trace import Trace
from ascend_serving.scheduler.job import Target
from benchmarks import tuning
from benchmarks.conditions import by_the_rules, made_up
from benchmarks.emulation import OURS, replay_emulated
from benchmarks.tuning import BUDGET, Line
from benchmarks.workloads import WORKLOADS, Workload, load, say
from tests.support.model_kinds import write_kind
from tests.support.ranks import LOCKSTEP

INTERVAL = "prefill_schedule_interval"
TARGET, SHARE = Target(3, 0.07), 0.9
# Times vLLM's capacity, and how many times over the trace runs.
LOADS = ((0.5, 1), (1, 1), (2, 1), (2, 2))
# On Azure conv, our capacity over vLLM's with its best interval, and with none.
OVER_CADENCE, OVER_PLAIN = 1.15, 2
SLO = {"ttft_ms": TARGET.ttft * 1e3, "tpot_ms": TARGET.tpot * 1e3}
SERVED = {
    "vLLM": tuning.flags({BUDGET: 8192}),
    "vLLM with an interval": tuning.flags({BUDGET: 16384, INTERVAL: 24}),
    "ours": ["--additional-config", json.dumps({"ascend_scheduler_config": OURS | {"slo": SLO}})],
}


def workloads(folder: Path, skip: int) -> dict[str, Workload]:
    """Each guess is near vLLM's capacity. A poor one costs only time."""
    profile = LOCKSTEP.model_copy(update={"data_parallel_size": 4})
    rows: dict[str, tuple[Trace, Target, float]] = {
        "conv": (load(folder, "conv", skip, 1500).trace, TARGET, 7.4),
        "code": (load(folder, "code", skip, 1000).trace, TARGET, 0.45),
        "chat": (made_up(600, 700, 150, skip + 1, burst=1.5), Target(2, 0.055), 8),
        "short": (made_up(1500, 150, 60, skip + 2, burst=2), TARGET, 75),
        "bursts": (made_up(400, 3000, 40, skip + 3, burst=3), TARGET, 2.4),
        "long": (made_up(100, 9000, 250, skip + 4), Target(6, 0.07), 0.6),
    }
    return {
        name: Workload(name, trace, profile, target, False, guess)
        for name, (trace, target, guess) in rows.items()
    }


def other_budgets(_: Line) -> Iterator[Line]:
    yield from ({BUDGET: tokens} for tokens in (4096, 16384, 2048))


def other_lines(line: Line) -> Iterator[Line]:
    yield from ({INTERVAL: steps} for steps in (16, 32, 8, 48))
    yield from other_budgets(line)


def baseline(work: Workload, cadence: bool = True) -> tuple[Line, float]:
    """vLLM's best line and its capacity. Another is searched only if it beats the best."""

    def capacity(line: Line, best: float) -> float:
        replica, rate = work.tuned(line), best * 1.01 or work.guess * (1 if cadence else 0.45)
        beaten = best and not work.passes(replica, SHARE, rate)
        return 0 if beaten else work.capacity(replica, SHARE, rate)

    if cadence:
        return tuning.best_line({BUDGET: 8192, INTERVAL: 24}, other_lines, capacity)
    return tuning.best_line({BUDGET: 8192}, other_budgets, capacity)


def capacity(work: Workload) -> bool:
    if work.name not in WORKLOADS:
        return True
    conv = work.name == "conv"
    baselines = [baseline(work), *([baseline(work, cadence=False)] if conv else [])]
    replica = work.ours()
    ours = work.capacity(replica, SHARE, baselines[0][1] * (1.3 if conv else 2.6))
    say(work, f"ours {work.describe(replica, ours)}")
    held = True
    for (line, rate), least in zip(
        baselines, (OVER_CADENCE, OVER_PLAIN) if conv else (1,), strict=True
    ):
        flags, missed = " ".join(tuning.flags(line)), ours < least * rate
        theirs = f"vLLM with {flags} {work.describe(work.tuned(line), rate)}"
        say(work, f"{theirs}: ours is {ours / rate:.2f}x" + f"; MISSES {least}x" * missed)
        held &= not missed
    return held


def loads(once: Workload) -> bool:
    """Never worse than the best of four lines, in each measure apart."""
    best, base = baseline(once)
    say(once, f"vLLM's capacity is {base:.2f}/s, with {' '.join(tuning.flags(best))}")
    at_2048 = [{BUDGET: 2048}, best | {BUDGET: 2048}]
    held = True
    for factor, laps in LOADS:
        work, rate = replace(once, trace=once.trace.repeated(laps)), base * factor
        ours = work.report(work.ours(), rate)
        stock = [work.report(work.tuned(line), rate) for line in (*at_2048, best, {BUDGET: 512})]
        assert ours.completed == ours.requests
        figures, broken = by_the_rules(ours, stock, stock[: len(at_2048)], work.target)
        breaks = f"; BREAKS {', '.join(broken)}" * bool(broken)
        say(work, f"at {factor}x, {laps} laps: {figures}{breaks}")
        held &= not broken
    return held


def replay_two_ranks(folder: Path, rate: float, name: str) -> float:
    """The real server. It and the client need two cores that are otherwise idle."""
    model = Path(tempfile.mkdtemp())
    write_kind(model, "deepseek_v3", vocab_size=49152, eos_token_id=2)
    (profile := model / "profile.yaml").write_text(LOCKSTEP.model_dump_json())
    traffic = [folder / WORKLOADS["conv"][0], "--requests", 400, "--rate", rate]
    traffic += ["--ttft-ms", SLO["ttft_ms"], "--tpot-ms", SLO["tpot_ms"]]
    flags = ["--data-parallel-size", 2, "--api-server-count", 1, "--max-model-len", 16384]
    flags += ["--no-enable-prefix-caching", *SERVED[name]]
    report = replay_emulated(model, profile, flags, traffic)
    mean, worst = report["tpot_ms"]["mean"], report["ttft_ms"]["max"] / 1e3
    figures = f"mean TPOT {mean:.1f} ms, worst wait {worst:.1f} s"
    print(f"emulated, {name}: {report['attainment']:.1%} within target, {figures}", flush=True)
    return report["attainment"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="capacity,loads")
    parser.add_argument("--workloads", help="by default, all")
    parser.add_argument("--skip", type=int, default=0, help="later requests, and other seeds")
    parser.add_argument("--rate", type=float, default=5.5, help="for the emulated server")
    options = parser.parse_args()
    only, works = options.only.split(","), workloads(options.folder, options.skip)
    names = options.workloads.split(",") if options.workloads else works
    gc.freeze()  # the collector would walk all of torch and vLLM again and again
    held = [
        section(works[name])
        for section in (capacity, loads)
        if section.__name__ in only
        for name in names
    ]
    if "emulated" in only:
        shares = {name: replay_two_ranks(options.folder, options.rate, name) for name in SERVED}
        held.append(shares["ours"] == max(shares.values()))
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())

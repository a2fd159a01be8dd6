"""Ranks in lock-step: never worse than vLLM at several loads, and on an emulated server.

    python -m benchmarks.ranks TRACES [--workloads conv,code,...]
    python -m benchmarks.ranks TRACES --emulated

Exits 1 if a rule is broken. Their capacity is among the headline figures, in `benchmarks.capacity`.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from ascend_serving.planning.tuner import BUDGET, INTERVAL, flags_of
from ascend_serving.planning.workers import run_all
from ascend_serving.scheduler.job import Target
from ascend_serving.traces.trace import Trace
from benchmarks.conditions import by_the_rules, made_up
from benchmarks.devices import FOUR_RANKS, changed
from benchmarks.emulation import OURS, replay_emulated
from benchmarks.workloads import WORKLOADS, Workload, load, say
from tests.support.model_kinds import write_kind

TARGET = Target(3, 0.07)
# Times vLLM's capacity, and how many times over the trace runs.
LOADS = ((0.5, 1), (1, 1), (2, 1), (2, 2))
SLO = {"ttft_ms": TARGET.ttft * 1e3, "tpot_ms": TARGET.tpot * 1e3}
SERVED = {
    "vLLM": flags_of({BUDGET: 8192}).split(),
    "vLLM with an interval": flags_of({BUDGET: 8192, INTERVAL: 12}).split(),
    "ours": ["--additional-config", json.dumps({"ascend_scheduler_config": OURS | {"slo": SLO}})],
}


def workloads(folder: Path, skip: int) -> dict[str, Workload]:
    rows: dict[str, tuple[Trace, Target]] = {
        "conv": (load(folder, "conv", skip).trace, TARGET),
        "code": (load(folder, "code", skip).trace, TARGET),
        "chat": (made_up(600, 700, 150, skip + 1, burst=1.5), Target(2, 0.055)),
        "short": (made_up(1500, 150, 60, skip + 2, burst=2), TARGET),
        "bursts": (made_up(400, 3000, 40, skip + 3, burst=3), TARGET),
        "long": (made_up(100, 9000, 250, skip + 4), Target(6, 0.07)),
    }
    return {name: Workload(name, trace, FOUR_RANKS, aim) for name, (trace, aim) in rows.items()}


def loads(once: Workload) -> bool:
    """Never worse than the best of four lines, in each measure apart."""
    best = once.baseline()
    say(once, f"vLLM holds {best.load:.2f} requests/s, with {flags_of(best.tuning)}")
    lines = [{BUDGET: 2048}, {BUDGET: 512}, best.tuning]
    lines.append({BUDGET: 2048} | {k: v for k, v in best.tuning.items() if k == INTERVAL})
    held = True
    for factor, laps in LOADS:
        work, rate = replace(once, trace=once.trace.repeated(laps)), best.load * factor
        ours = work.report(work.ours(), rate)
        assert ours.completed == ours.requests
        stock = [work.stock_report(line, rate) for line in lines]
        figures, broken = by_the_rules(ours, stock, work.target)
        breaks = f"; BREAKS {', '.join(broken)}" * bool(broken)
        say(work, f"at {factor}x, {laps} laps: {figures}{breaks}")
        held &= not broken
    return held


def replay_two_ranks(folder: Path, rate: float, name: str) -> float:
    """The real server. It and the client need two cores that are otherwise idle."""
    model = Path(tempfile.mkdtemp())
    write_kind(model, "deepseek_v3", vocab_size=49152, eos_token_id=2)
    (profile := model / "profile.yaml").write_text(
        changed(FOUR_RANKS, data_parallel_size=2).model_dump_json()
    )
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
    parser.add_argument("--emulated", action="store_true")
    parser.add_argument("--workloads", help="by default, all")
    parser.add_argument("--skip", type=int, default=0, help="later requests, and other seeds")
    parser.add_argument("--rate", type=float, default=10, help="for the emulated server")
    options = parser.parse_args()
    if options.emulated:
        shares = {name: replay_two_ranks(options.folder, options.rate, name) for name in SERVED}
        return int(shares["ours"] < max(shares.values()))
    works = workloads(options.folder, options.skip)
    names = options.workloads.split(",") if options.workloads else works
    return int(not all(run_all([partial(loads, works[name]) for name in names])))


if __name__ == "__main__":
    sys.exit(main())

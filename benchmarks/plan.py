"""How far is `plan`'s answer, which comes from a sample, from the answer for the whole trace?

    python -m benchmarks.plan TRACE [--profile P] [--ttft-ms MS] [--tpot-ms MS]

For each scheduler, the load is searched again on every request, with the plan's tuning of vLLM.
Exits 1 if one is off by over 10%.
"""

import argparse
import contextlib
import io
import json
import sys
from functools import partial
from pathlib import Path

from ascend_serving.cli.main import main as command
from ascend_serving.planning.sizing import PRECISION, highest
from ascend_serving.planning.workers import run_all
from ascend_serving.profiles.profile import read_profile
from ascend_serving.scheduler.job import Target
from ascend_serving.simulation.replica import Replica
from benchmarks.workloads import Workload, read_once

TOLERANCE = 0.1


def error_of(name: str, work: Workload, replica: Replica, planned: float) -> float:
    def passes(load: float) -> bool:
        return bool(work.sizing.traffic.holds(load, replica, work.sizing.goal, 0))

    true = highest(passes, planned, PRECISION**2, PRECISION)
    print(f"{name} holds {true:.3g} requests/s: plan's {planned:.3g} is {planned / true - 1:+.1%}")
    return planned / true - 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--profile", default="8b-910b")
    parser.add_argument("--ttft-ms", type=float, default=2000)
    parser.add_argument("--tpot-ms", type=float, default=50)
    options = parser.parse_args()
    flags = [f"--{name.replace('_', '-')}={vars(options)[name]}" for name in ("ttft_ms", "tpot_ms")]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        command(["plan", str(options.trace), "--profile", options.profile, *flags, "--json"])
    (plan,) = json.loads(printed.getvalue())["plans"]
    print(plan["verdict"], flush=True)
    if not plan["gain"]:
        return 1
    trace, target = read_once(options.trace), Target(options.ttft_ms / 1e3, options.tpot_ms / 1e3)
    work = Workload("", trace, read_profile(options.profile), target, bool(trace.prefixes))
    stock = work.sizing.tuner.replica(plan["vllm"])
    sides = ("ascend-serving", work.sizing.replica, plan), ("vLLM", stock, plan["vllm"])
    errors = run_all([partial(error_of, a, work, b, c["rate_per_replica"]) for a, b, c in sides])
    return int(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())

"""How far is `plan`'s answer, from a sample, from full simulations of the whole trace?

    python -m benchmarks.plan TRACE [--profile P] [--ttft-ms MS] [--tpot-ms MS] [--at-its-rates]

The full simulations take none of `plan`'s shortcuts. They keep its tuning of vLLM, and find the
highest rate, to 2%, at which 90% of all requests are within the target. Exits 1 if a rate is off
by over 10%.
"""

import argparse
import contextlib
import functools
import io
import json
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ascend_serving.cli.flags import parse_simulated_line
from ascend_serving.cli.main import main as command
from ascend_serving.scheduler.job import Target

if TYPE_CHECKING:
    from ascend_serving.simulation.replica import Replica
    from ascend_serving.traces.trace import Trace

TOLERANCE = 0.1
SHARE, PRECISION, STRIDE = 0.9, 1.02, 1.04


def in_full(
    name: str, trace: "Trace", replica: "Replica", target: Target, side: Any, search: bool
) -> float:
    """Prints one scheduler's rows, and returns the error of its rate."""
    from ascend_serving.bench.capacity import highest_rate, worst_wait
    from ascend_serving.simulation.replica import run_replica

    @functools.cache
    def at(rate: float) -> tuple[float, float]:
        run = run_replica(trace.at_rate(rate), replica, seed=0)
        return run.attainment(target), worst_wait(run)

    rate = side["rate_per_replica"]
    print(
        f"{name} at {rate:.3g} requests/s: {at(rate)[0]:.1%} within target (plan: "
        f"{side['attainment']:.1%}), worst wait {at(rate)[1]:.1f} s (plan: "
        f"{side['worst_wait_s']:.1f} s)",
        flush=True,
    )
    if not search:
        return 0.0
    true = highest_rate(lambda rate: at(rate)[0] >= SHARE, rate, PRECISION, STRIDE)
    print(
        f"{name} holds {true:.3g} requests/s, with a worst wait of {at(true)[1]:.1f} s: plan is "
        f"off by {rate / true - 1:+.1%}",
        flush=True,
    )
    return rate / true - 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--profile", default="8b-910b")
    parser.add_argument("--ttft-ms", type=float, default=2000)
    parser.add_argument("--tpot-ms", type=float, default=50)
    parser.add_argument("--at-its-rates", action="store_true", help="one run each, and no search")
    options = parser.parse_args()
    flags = [f"--{name.replace('_', '-')}={vars(options)[name]}" for name in ("ttft_ms", "tpot_ms")]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        command(["plan", str(options.trace), "--profile", options.profile, *flags, "--json"])
    (plan,) = json.loads(printed.getvalue())["plans"]
    print(plan["verdict"], flush=True)
    if not plan["gain"]:
        return 1

    from ascend_serving.planning.tuner import Tuning
    from ascend_serving.planning.workers import run_all
    from ascend_serving.profiles.profile import read_profile
    from ascend_serving.simulation.replica import make_replica
    from ascend_serving.traces.formats.files import read_trace

    trace, profile = read_trace(options.trace), read_profile(options.profile)
    line = parse_simulated_line(["--additional-config", shlex.split(plan["launch_line"])[-1]])
    ours = make_replica(line, profile)
    stock = make_replica(Tuning.of(plan["vllm"]).line(line, ours), profile)
    target = Target(options.ttft_ms / 1e3, options.tpot_ms / 1e3)
    sides = (("ascend-serving", ours, plan), ("vLLM", stock, plan["vllm"]))
    errors = run_all(
        [
            functools.partial(in_full, name, trace, replica, target, side, not options.at_its_rates)
            for name, replica, side in sides
        ]
    )
    return int(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())

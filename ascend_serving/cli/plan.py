"""`ascend-serving plan`: the rate one replica holds, the replicas needed, and the launch line."""

import argparse
import json
import math
import shlex
from typing import TYPE_CHECKING, Any

from ascend_serving.cli import workload
from ascend_serving.cli.flags import (
    command_parser,
    parse_simulated_line,
    prepare_for_reading,
    split_options,
)
from ascend_serving.cli.simulate import DEFAULT_PROFILE, split_trace
from ascend_serving.config.retired import without_retired
from ascend_serving.config.schema import SCHEDULER, read_our_keys
from ascend_serving.errors import UserError

if TYPE_CHECKING:
    from ascend_serving.bench.profile import Profile
    from ascend_serving.bench.replica import Replica
    from ascend_serving.bench.trace import Trace

_DEFAULT_REQUESTS = 1000
_LEAST_REQUESTS = 20
_NOT_GIVEN = 0


def run(argv: list[str]) -> int:
    parser = command_parser(
        "plan",
        "[TRACE] [--profile P]... --ttft-ms MS --tpot-ms MS [options] [launch flags]",
        "Find, by simulation, the highest rate that one replica holds for ever within a target.\n"
        f"It uses the trace's first {_DEFAULT_REQUESTS} requests, and takes minutes a profile.",
    )
    add = parser.add_argument
    add(
        "--profile",
        action="append",
        metavar="P",
        help="a file or a shipped name; repeat to compare",
    )
    add("--rate", type=workload.positive, help="requests a second to carry (default: the trace's)")
    add("--attainment", type=workload.positive, default=0.9, metavar="SHARE", help="default: 0.9")
    add("--model", default="MODEL", help="the model to name in the launch line")
    add("--json", action="store_true", help="print the result as JSON")
    workload.add_trace_options(parser)
    trace_name, argv = split_trace(argv)
    options, flags = split_options(parser, argv)
    if options.attainment > 1:
        parser.error("--attainment is a share: give 0.9 for 90%")

    from ascend_serving.bench.profile import read_profile

    profiles = [read_profile(name) for name in options.profile or [DEFAULT_PROFILE]]
    options.requests = options.requests or _DEFAULT_REQUESTS
    trace = workload.load_trace(trace_name, options)
    if len(trace) < _LEAST_REQUESTS:
        raise UserError(f"A plan needs at least {_LEAST_REQUESTS} requests. Use a longer trace.")
    options.rate = options.rate or trace.rate
    if options.rate == math.inf:
        raise UserError("The traffic has no finite rate. Give --rate in requests a second.")
    prepare_for_reading()

    from ascend_serving.bench.replica import make_replica

    line = parse_simulated_line(flags, tensor_parallel_size=_NOT_GIVEN)
    line.additional_config = _with_target(line, options)
    replicas = [make_replica(line, profile) for profile in profiles]
    workload.show_warnings(*replicas)
    kept = _without(flags, "--additional-config", "--max-num-seqs")
    kept += ["--additional-config", json.dumps(line.additional_config)]
    plans = [
        _plan(trace, replica, [*_parallelism(line, replica.profile), *kept], options)
        for replica in replicas
    ]
    if options.json:
        print(json.dumps({"version": 1, "rate": options.rate, "plans": plans}, indent=2))
    else:
        print("\n\n".join(_describe(plan, options) for plan in plans))
    return 0 if all(plan["rate_per_replica"] for plan in plans) else 1


def _plan(
    trace: "Trace", replica: "Replica", flags: list[str], options: argparse.Namespace
) -> dict[str, Any]:
    from rich.console import Console

    from ascend_serving.bench.capacity import long_run
    from ascend_serving.bench.sizing import size_replica

    profile = replica.profile
    target = workload.target_of(options, replica.switches)
    plan = {"profile": profile.name, "source": f"simulated; step costs: {profile.source}"}
    with Console(stderr=True).status("Searching"):
        sizing = size_replica(trace, replica, target, options.attainment, options.seed)
        if sizing is None:
            return plan | {"rate_per_replica": 0}
        replicas = math.ceil(options.rate / sizing.rate)
        alone = None
        if replicas > 1:
            alone = long_run(trace.at_rate(options.rate), replica, target, options.seed)
    launch = ["ascend-serving", "serve", options.model, "--max-num-seqs", str(sizing.seats), *flags]
    return plan | {
        "rate_per_replica": sizing.rate,
        "attainment": sizing.attainment,
        "worst_wait_s": sizing.worst_wait,
        "replicas": replicas,
        "one_replica_attainment": alone.attainment if alone else None,
        "one_replica_must_shed": min(1.0, alone.excess) if alone else 0.0,
        "max_num_seqs": sizing.seats,
        "max_num_seqs_rule_of_thumb": sizing.rule_of_thumb_seats,
        "launch_line": shlex.join(launch),
    }


def _parallelism(line: argparse.Namespace, profile: "Profile") -> list[str]:
    """The flags that give a replica the cards that its profile was timed on."""
    cards, given = profile.tensor_parallel_size, line.tensor_parallel_size
    if given not in (_NOT_GIVEN, cards):
        workload.warn(
            f"the launch line keeps --tensor-parallel-size {given}, but the plan is for "
            f"{profile.name}, whose tensor_parallel_size is {cards}."
        )
    return ["--tensor-parallel-size", str(cards)] if given == _NOT_GIVEN and cards > 1 else []


def _with_target(line: argparse.Namespace, options: argparse.Namespace) -> dict[str, Any]:
    read_our_keys(without_retired(line.additional_config))
    keys = dict(line.additional_config.get(SCHEDULER) or {})
    given = {name: ms for name in ("ttft_ms", "tpot_ms") if (ms := getattr(options, name))}
    keys["slo"] = (keys.get("slo") or {}) | given
    if not {"ttft_ms", "tpot_ms"} <= set(keys["slo"]):
        raise UserError("A plan needs a target. Give --ttft-ms and --tpot-ms.")
    defaults: dict[str, Any] = {"enabled": True}
    if "enable_chunked_prefill" not in keys:
        defaults["chunked_prefill_enabled"] = True
    if line.enable_prefix_caching is not False:  # the documented rules would turn it off
        defaults["constraints"] = "engine"
    return {**line.additional_config, SCHEDULER: defaults | keys}


def _without(flags: list[str], *names: str) -> list[str]:
    kept, dropping = [], False
    for word in flags:
        if word.startswith("-"):
            dropping = word.replace("_", "-").split("=")[0].split(".")[0] in names
        if not dropping:
            kept.append(word)
    return kept


def _describe(plan: dict[str, Any], options: argparse.Namespace) -> str:
    head = f"{plan['profile']} ({plan['source']})"
    if not plan["rate_per_replica"]:
        return (
            f"{head}\n  No rate puts {options.attainment:.0%} of these requests within the target. "
            "Loosen the target, or use a faster device."
        )
    lines = [
        f"One replica holds {plan['rate_per_replica']:.3g} requests/s for ever: "
        f"{plan['attainment']:.1%} within target, worst wait {plan['worst_wait_s']:.1f} s.",
        f"Replicas for {options.rate:.3g} requests/s: {plan['replicas']}.",
    ]
    if plan["replicas"] > 1:
        lines.append(
            f"One alone would put {plan['one_replica_attainment']:.0%} within target, and would "
            f"have to shed {plan['one_replica_must_shed']:.0%} of the prompt tokens."
        )
    lines += [
        f"--max-num-seqs {plan['max_num_seqs']} covers the most that ran at once. A rule of thumb "
        f"(peak QPS x p99 output length / decode rate) gives {plan['max_num_seqs_rule_of_thumb']}.",
        plan["launch_line"],
    ]
    return "\n  ".join([head, *lines])

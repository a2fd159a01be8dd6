"""`ascend-serving plan`: whether to switch from vLLM's scheduler, and the replicas needed."""

import argparse
import copy
import json
import math
import shlex
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

from ascend_serving.cli import workload
from ascend_serving.cli.flags import (
    command_parser,
    parse_simulated_line,
    prepare_for_simulating,
    split_options,
)
from ascend_serving.cli.quick_check import refuse_flags_quickly
from ascend_serving.cli.simulate import DEFAULT_PROFILE, split_traces
from ascend_serving.errors import UserError

if TYPE_CHECKING:
    from ascend_serving.bench.planning.result import Plan
    from ascend_serving.bench.planning.sizing import Sizing
    from ascend_serving.bench.profile import Profile
    from ascend_serving.bench.trace import Trace
    from ascend_serving.config.schema import SchedulerKeys

_SYNTHETIC_REQUESTS = 1000
_LEAST_REQUESTS = 20
_NOT_GIVEN = 0
# A sweep's tight, middle and loose targets, as multiples of what an idle device does.
_TTFT_FACTORS, _TPOT_FACTORS = (2, 5, 15), (1.5, 3, 6)
_SWEEP_REQUESTS = 5000


def _parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "plan",
        "[TRACE]... [--profile P]... [--ttft-ms MS] [--tpot-ms MS] [options] [launch flags]",
        "Find, by simulation, the rate that one replica holds within a target, under our\n"
        "scheduler and under vLLM's at its best. With no target, it tries several.\n"
        "It simulates a sample of the trace's busiest hour, or with\n"
        "--requests N all of the first N requests.",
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
    add(
        "--max-ttft-ms",
        type=workload.positive,
        metavar="MS",
        help="the longest wait, which must hold even in the worst burst",
    )
    add("--model", default="MODEL", help="the model to name in the launch line")
    add("--json", action="store_true", help="print the result as JSON")
    add("--html", type=workload.writable, metavar="FILE", help="write one self-contained page")
    workload.add_trace_options(parser)
    return parser


def run(argv: list[str]) -> int:
    parser = _parser()
    names, argv = split_traces(argv)
    options, flags = split_options(parser, argv)
    refuse_flags_quickly(flags, parser)
    if options.attainment > 1:
        parser.error("--attainment is a share: give 0.9 for 90%")

    from ascend_serving.bench.profile import read_profile

    profiles = [read_profile(name) for name in options.profile or [DEFAULT_PROFILE]]
    trace = workload.load_trace(names, options, _SYNTHETIC_REQUESTS)
    _require_enough(trace, options)
    _progress("Loading vLLM")
    prepare_for_simulating()
    line = parse_simulated_line(
        flags, tensor_parallel_size=_NOT_GIVEN, data_parallel_size=_NOT_GIVEN
    )
    _progress(None)
    sizings = _sizings(trace, profiles, line, options)
    plans = _plans(sizings, flags, options)
    _show(plans, sizings, len(plans) // len(profiles), options)
    served = {plan.profile.name for plan in plans if plan.ours}
    return 0 if served == {profile.name for profile in profiles} else 1


def _require_enough(trace: "Trace", options: argparse.Namespace) -> None:
    if len(trace) < _LEAST_REQUESTS:
        raise UserError(f"A plan needs at least {_LEAST_REQUESTS} requests. Use a longer trace.")
    if (options.rate or trace.rate) == math.inf:
        raise UserError("The traffic has no finite rate. Give --rate in requests a second.")


def _progress(text: str | None) -> None:
    """On a terminal each line replaces the last, and None clears it."""
    if sys.stderr.isatty():
        print(f"\r\033[K{text or ''}", end="", file=sys.stderr, flush=True)
    elif text:
        print(f"{text}\n", end="", file=sys.stderr, flush=True)


def _sizings(
    trace: "Trace", profiles: list["Profile"], line: argparse.Namespace, options: argparse.Namespace
) -> list["Sizing"]:
    """One for each profile and target."""
    from ascend_serving.bench.planning.sample import (
        Part,
        busiest_hour,
        sample_size,
        take_sample,
        with_large_blocks,
    )
    from ascend_serving.bench.planning.sizing import Sizing, settings_of
    from ascend_serving.bench.replica import make_replica

    keys = _scheduler_keys(line)
    trace = _foreground(trace, keys, options)
    options.rate = options.rate or trace.rate
    trace = _timed(trace, options)
    size = options.requests or sample_size(trace)
    whole = Part(trace, 0, 1) if options.requests else busiest_hour(trace, profiles[0])
    targets = _targets(whole.trace, profiles, keys, options)
    longest = options.max_ttft_ms or (keys.slo and keys.slo.max_ttft_ms)
    share, strict = options.attainment, bool(longest)
    count, sizings = len(profiles) * len(targets), []
    for profile in profiles:
        for target in targets:
            own = copy.copy(line)
            own.additional_config = _with_target(line, *target, longest)
            replica = make_replica(own, with_large_blocks(profile, trace))
            slo = settings_of(replica).target
            sample = take_sample(whole, profile, slo, share, size)
            place = f"Plan {len(sizings) + 1} of {count}: " if count > 1 else ""
            say = partial(lambda place, text: _progress(place + text), place)
            sizings.append(Sizing(sample, own, replica, share, strict, options.seed, say))
    workload.show_warnings(*(sizing.replica for sizing in sizings))
    return sizings


def _scheduler_keys(line: argparse.Namespace) -> "SchedulerKeys":
    from ascend_serving.config.retired import without_retired
    from ascend_serving.config.schema import SchedulerKeys, read_our_keys

    config = read_our_keys(without_retired(line.additional_config))
    turbo = config.ascend_turbo_graph_config
    keys = config.ascend_scheduler_config or (turbo and turbo.ascend_scheduler_config)
    if keys and keys.enabled is False:
        raise UserError('A plan compares our scheduler with vLLM\'s. Take out "enabled": false.')
    return keys or SchedulerKeys()


def _foreground(trace: "Trace", keys: "SchedulerKeys", options: argparse.Namespace) -> "Trace":
    from ascend_serving.bench.planning.sample import without_tenants

    def is_background(name: str) -> bool:
        tenant = keys.tenants.get(name) or keys.tenants.get("*")
        return bool(tenant and tenant.background)

    if not any(tenant.background for tenant in keys.tenants.values()):
        return trace
    kept = without_tenants(trace, is_background)
    if len(kept) < len(trace):
        workload.warn(
            f"{len(trace) - len(kept)} requests of background tenants are left out of the plan, "
            "since they use only what the others leave."
        )
    _require_enough(kept, options)
    return kept


def _timed(trace: "Trace", options: argparse.Namespace) -> "Trace":
    if trace.rate == math.inf:
        return trace.at_rate(options.rate)
    if (trace.arrivals[1:] == trace.arrivals[:-1]).mean() > 0.5:
        workload.warn(
            "most requests share a timestamp, and so arrive at once. If the trace's clock is "
            "merely coarse, give --spread."
        )
    return trace


def _targets(
    trace: "Trace",
    profiles: list["Profile"],
    keys: "SchedulerKeys",
    options: argparse.Namespace,
) -> list[tuple[float, float]]:
    """A TTFT or TPOT that is not given is swept, with the other at its middle value."""
    from ascend_serving.bench.planning.arithmetic import alone, round_up_ms

    first = trace.window(0, _SWEEP_REQUESTS)
    best = [alone(first, profile).best_target(options.attainment) for profile in profiles]

    def values(name: str, factors: tuple[float, ...]) -> list[float]:
        given = getattr(options, f"{name}_ms") or getattr(keys.slo, f"{name}_ms", None)
        least = max(getattr(target, name) for target in best)
        most = options.max_ttft_ms or math.inf
        return [given or min(most, round_up_ms(least * factor)) for factor in factors]

    ttfts, tpots = values("ttft", _TTFT_FACTORS), values("tpot", _TPOT_FACTORS)
    return sorted({(ttft, tpots[1]) for ttft in ttfts} | {(ttfts[1], tpot) for tpot in tpots})


def _with_target(
    line: argparse.Namespace, ttft_ms: float, tpot_ms: float, max_ttft_ms: float | None
) -> dict[str, Any]:
    from ascend_serving.config.schema import SCHEDULER

    keys = dict(line.additional_config.get(SCHEDULER) or {})
    target = {"ttft_ms": ttft_ms, "tpot_ms": tpot_ms, "max_ttft_ms": max_ttft_ms}
    whole = {name: int(ms) if ms % 1 == 0 else ms for name, ms in target.items() if ms}
    keys["slo"] = (keys.get("slo") or {}) | whole
    defaults: dict[str, Any] = {"enabled": True}
    if "enable_chunked_prefill" not in keys:
        defaults["chunked_prefill_enabled"] = True
    if line.enable_prefix_caching is not False:  # the documented rules would turn it off
        defaults["constraints"] = "engine"
    return {**line.additional_config, SCHEDULER: defaults | keys}


def _plans(sizings: list["Sizing"], flags: list[str], options: argparse.Namespace) -> list["Plan"]:
    from ascend_serving.bench.planning.result import Plan
    from ascend_serving.bench.planning.workers import run_all

    reasons = [_out_of_reach(sizing) for sizing in sizings]
    for reason in dict.fromkeys(filter(None, reasons)):
        workload.warn(f"the device cannot meet the target. {reason}")
    lines = [_launch_flags(sizing.line, sizing.replica.profile, flags) for sizing in sizings]
    tasks = {
        (index, job): task
        for index, sizing in enumerate(sizings)
        if not reasons[index]
        for job, task in (
            ("ours", sizing.ours),
            ("vllm", sizing.vllm),
            ("one replica", partial(sizing.one_replica, options.rate)),
        )
    }
    found = dict(zip(tasks, run_all(list(tasks.values())), strict=True))
    _progress(None)
    plans = []
    for index, sizing in enumerate(sizings):
        ours, details = found.get((index, "ours")), {}
        if ours:
            serve = ["ascend-serving", "serve", options.model, "--max-num-seqs", str(ours.seats)]
            details = {
                "one_replica": found[index, "one replica"] if options.rate > ours.rate else None,
                "rule_of_thumb_seats": sizing.rule_of_thumb_seats(ours.rate),
                "launch_line": shlex.join([*serve, *lines[index]]),
            }
        plans.append(
            Plan(
                sizing.replica.profile,
                sizing.sample,
                sizing.target.ttft * 1e3,
                sizing.target.tpot * 1e3,
                sizing.target.max_ttft * 1e3,
                options.attainment,
                options.rate,
                ours,
                found.get((index, "vllm")),
                reasons[index],
                **details,
            )
        )
    return plans


def _out_of_reach(sizing: "Sizing") -> str | None:
    from ascend_serving.bench.verdict import describe_target

    trace, share, target = sizing.trace, sizing.share, sizing.target
    longest = sizing.replica.config.model_config.max_model_len
    if (fitting := (trace.prompts + trace.outputs <= longest).mean()) < share:
        return (
            f"{1 - fitting:.0%} of the requests are longer than {longest:,} tokens. Raise "
            "--max-model-len, or use a profile with a larger KV cache."
        )
    if sizing.reachable_share >= share:
        return None
    best = sizing.alone.best_target(share)
    return (
        f"Even alone on {sizing.replica.profile.name}, only {sizing.reachable_share:.0%} of the "
        f"requests are within {describe_target(target.ttft * 1e3, target.tpot * 1e3)}. For "
        f"{share:.0%}, give more than "
        f"{describe_target(math.ceil(best.ttft * 1e3), math.ceil(best.tpot * 1e3))}, or use a "
        "faster device."
    )


def _launch_flags(line: argparse.Namespace, profile: "Profile", flags: list[str]) -> list[str]:
    """The user's flags, with the target and with the cards that the profile stands for."""
    parallelism = []
    for name in ("tensor_parallel_size", "data_parallel_size"):
        flag, size, given = "--" + name.replace("_", "-"), getattr(profile, name), vars(line)[name]
        if given == _NOT_GIVEN and size > 1:
            parallelism += [flag, str(size)]
        elif given not in (_NOT_GIVEN, size):
            workload.warn(
                f"the launch line keeps {flag} {given}, but the plan is for {profile.name}, whose "
                f"{name} is {size}."
            )
    if profile.enable_expert_parallel and not line.enable_expert_parallel:
        parallelism.append("--enable-expert-parallel")
    kept = _without(flags, "--additional-config", "--max-num-seqs")
    return [*parallelism, *kept, "--additional-config", json.dumps(line.additional_config)]


def _without(flags: list[str], *names: str) -> list[str]:
    kept, dropping = [], False
    for word in flags:
        if word.startswith("-"):
            dropping = word.replace("_", "-").split("=")[0].split(".")[0] in names
        if not dropping:
            kept.append(word)
    return kept


def _show(
    plans: list["Plan"], sizings: list["Sizing"], targets: int, options: argparse.Namespace
) -> None:
    from rich.console import Console

    from ascend_serving.bench.tables import plans_as_text

    # Of a sweep, only each profile's middle target is told in full.
    told = plans[targets // 2 :: targets]
    if options.json:
        result = {"version": 1, "rate": options.rate, "plans": [plan.as_json() for plan in plans]}
        print(json.dumps(result, indent=2))
    else:
        console = Console()
        for part in plans_as_text(plans, told):
            # A wrapped launch line could not be pasted.
            console.print(part, soft_wrap=getattr(part, "no_wrap", None) is True)
    if options.html:
        from ascend_serving.bench.page import render_plans

        reports = sizings[targets // 2].reports(told[0].ours, told[0].vllm)
        options.html.write_text(render_plans(plans, told, reports), encoding="utf-8")

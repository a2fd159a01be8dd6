"""`ascend-serving plan`: whether to switch from vLLM's scheduler, and the replicas needed."""

import argparse
import copy
import json
import math
import sys
from collections.abc import Iterable
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

from ascend_serving.cli import workload
from ascend_serving.cli.flags import (
    command_parser,
    parse_simulated_line,
    prepare_for_reading,
    prepare_for_simulating,
    split_options,
)
from ascend_serving.cli.profile import CARDS
from ascend_serving.cli.quick_check import refuse_flags_quickly
from ascend_serving.cli.simulate import DEFAULT_PROFILE, split_traces
from ascend_serving.config.sources.model import require_folder
from ascend_serving.errors import UserError

if TYPE_CHECKING:
    from ascend_serving.config.schema import SchedulerKeys
    from ascend_serving.planning.arithmetic import Costs
    from ascend_serving.planning.reports.plans import Plan
    from ascend_serving.planning.reports.report import Report
    from ascend_serving.planning.sizing import Sizing
    from ascend_serving.profiles.profile import Profile
    from ascend_serving.traces.trace import Trace

_SYNTHETIC_REQUESTS, _TURNS = 1000, 600
_LEAST_REQUESTS = 20
_MOST_CARDS = 1024
# A sweep's tight, middle and loose targets, as multiples of what an idle device does.
_TTFT_FACTORS, _TPOT_FACTORS = (2, 5, 15), (1.5, 3, 6)
_SWEEP_REQUESTS = 5000


def _parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "plan",
        "[TRACE]... [--profile P]... [--ttft-ms MS] [--tpot-ms MS] [options] [launch flags]\n"
        "       %(prog)s [TRACE]... --model MODEL --card CARD [--cards N] [options] [launch flags]",
        "Find, by simulation, the load that one replica holds within a target, under our\n"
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
    add("--users", type=workload.users, metavar="N", help="or N clients, each in a closed loop")
    add("--attainment", type=workload.positive, default=0.9, metavar="SHARE", help="default: 0.9")
    add(
        "--max-ttft-ms",
        type=workload.positive,
        metavar="MS",
        help="the longest wait, even in the worst burst (default: ten times the TTFT)",
    )
    add("--model", help="the model to name in the launch line, and to estimate with --card")
    add("--card", help=f"estimate the profile: {CARDS}")
    add("--cards", type=workload.count, metavar="N", help="compare the ways to split N cards")
    add("--json", action="store_true", help="print the result as JSON")
    add("--html", type=workload.writable, metavar="FILE", help="write one self-contained page")
    workload.add_trace_options(parser)
    return parser


def run(argv: list[str]) -> int:
    parser = _parser()
    names, argv = split_traces(argv)
    options, flags = split_options(parser, argv)
    refuse_flags_quickly(flags, parser)
    _check_options(options, parser)

    from ascend_serving.profiles.estimate.card import read_card
    from ascend_serving.profiles.profile import read_profile

    if card := options.card and read_card(options.card):
        require_folder(options.model)
    profiles = [read_profile(name) for name in options.profile or [DEFAULT_PROFILE]]
    trace = workload.load_trace(names, options, _SYNTHETIC_REQUESTS)
    _require_enough(trace, options)
    _progress("Loading vLLM")
    prepare_for_reading() if card else prepare_for_simulating()

    from ascend_serving.planning.splits import estimated_profiles
    from ascend_serving.simulation.replica import NOT_GIVEN, with_ranks_of

    line = parse_simulated_line(flags, **NOT_GIVEN)
    _progress(None)
    if card:
        profiles = estimated_profiles(
            options.model, card, options.cards, line, trace, workload.warn
        )
    else:
        profiles = [with_ranks_of(line, profile, workload.warn) for profile in profiles]
    if options.cards:
        _require_cards(profiles, options.cards)
    sizings = _sizings(trace, profiles, line, options)
    plans = _plans(sizings, flags, options)
    if options.cards:
        _show_splits(plans, sizings, options)
        return 0 if any(plan.ours for plan in plans) else 1
    _show(plans, sizings, len(plans) // len(profiles), options)
    served = {plan.profile.name for plan in plans if plan.ours}
    return 0 if served == {profile.name for profile in profiles} else 1


def _check_options(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    if options.attainment > 1:
        parser.error("--attainment is a share: give 0.9 for 90%")
    if options.card and not options.model:
        parser.error("--card estimates a profile for a model. Give --model too")
    if options.card and options.profile:
        parser.error("--card estimates the profile, so it takes no --profile")
    if options.cards and not (options.card or options.profile):
        parser.error("--cards needs --model and --card, or one --profile for each split")
    if (options.cards or 0) > _MOST_CARDS:
        parser.error(f"--cards should be at most {_MOST_CARDS}")
    if math.inf in (options.ttft_ms, options.tpot_ms, options.max_ttft_ms):
        parser.error("a plan needs a finite target. Leave the flag out to try several")


def _require_cards(profiles: list["Profile"], cards: int) -> None:
    from ascend_serving.planning.reports.plans import cards_of

    for profile in profiles:
        if cards_of(profile) > cards:
            raise UserError(
                f"One replica of {profile.name} takes {cards_of(profile)} cards. Raise --cards, "
                "or leave that profile out."
            )


def _require_enough(trace: "Trace", options: argparse.Namespace) -> None:
    if len(trace) < _LEAST_REQUESTS:
        raise UserError(f"A plan needs at least {_LEAST_REQUESTS} requests. Use a longer trace.")
    if (options.users or options.rate or trace.rate) == math.inf:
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
    from ascend_serving.planning import sample
    from ascend_serving.planning.launch_line import with_target
    from ascend_serving.planning.sizing import Sizing, costs_of
    from ascend_serving.planning.trial import Arrivals, Traffic, Users
    from ascend_serving.scheduler.job import Target
    from ascend_serving.simulation.replica import context_of, make_replica

    keys = _scheduler_keys(line)
    costs = [costs_of(line, sample.with_large_blocks(each, trace), trace) for each in profiles]
    if costs[0].remote_answers:  # a prefill node writes one token of each answer
        trace = trace.scaled(1, 0)
    if options.users:
        context = min(context_of(line, profile) for profile in profiles)
        sessions = workload.sessions_of(trace, context, options)
        turns = options.requests or _TURNS
        typical = Users(sessions, costs[0], turns).trace
    else:
        options.rate = options.rate or trace.rate
        trace = _timed(trace, options)
        whole = (
            sample.Part(trace, 0, 1) if options.requests else sample.busiest_hour(trace, costs[0])
        )
        typical = whole.trace

    def traffic(costs: "Costs", target: Target) -> Traffic:
        if options.users:
            return Users(sessions, costs, turns)
        size = options.requests or sample.sample_size(trace, costs.ranks)
        return Arrivals(sample.take_sample(whole, costs, target, options.attainment, size), costs)

    targets = _targets(typical, costs, keys, options)
    longest = options.max_ttft_ms or (keys.slo.max_ttft_ms if keys.slo else None)
    count = len(profiles) * len(targets)
    sizings: list[Sizing] = []
    for each, (ttft, tpot) in product(costs, targets):
        own = copy.copy(line)
        own.additional_config = with_target(line, ttft, tpot, longest)
        place = f"Plan {len(sizings) + 1} of {count}: " if count > 1 else ""
        say = partial(lambda place, text: _progress(place + text), place)
        load, replica = (
            traffic(each, Target(ttft / 1e3, tpot / 1e3)),
            make_replica(own, each.profile),
        )
        sizings.append(Sizing(load, own, replica, options.attainment, options.seed, say))
    workload.show_warnings(*(sizing.replica for sizing in sizings))
    return sizings


def _scheduler_keys(line: argparse.Namespace) -> "SchedulerKeys":
    from ascend_serving.config.launch.scheduler_choice import read_scheduler_keys

    keys = read_scheduler_keys(line.additional_config)
    if keys.enabled is False:
        raise UserError('A plan compares our scheduler with vLLM\'s. Take out "enabled": false.')
    return keys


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
    costs: list["Costs"],
    keys: "SchedulerKeys",
    options: argparse.Namespace,
) -> list[tuple[float, float]]:
    """A TTFT or TPOT that is not given is swept, with the other at its middle value.

    Splits are compared at the middle values alone.
    """
    from ascend_serving.planning.arithmetic import alone, round_up_ms

    first = trace.window(0, _SWEEP_REQUESTS)
    best = [alone(first, each).best_target(options.attainment) for each in costs]

    def values(name: str, factors: tuple[float, ...]) -> list[float]:
        given = getattr(options, f"{name}_ms") or getattr(keys.slo, f"{name}_ms", None)
        least = max(getattr(target, name) for target in best)
        most = options.max_ttft_ms or math.inf
        return [given or min(most, round_up_ms(least * factor)) for factor in factors]

    ttfts, tpots = values("ttft", _TTFT_FACTORS), values("tpot", _TPOT_FACTORS)
    if costs[0].remote_answers and not (options.tpot_ms or keys.slo):
        tpots = [ttfts[1]] * len(tpots)  # an slo needs a TPOT, though a prefill node has none
    if options.cards:
        return [(ttfts[1], tpots[1])]
    return sorted({(ttft, tpots[1]) for ttft in ttfts} | {(ttfts[1], tpot) for tpot in tpots})


def _plans(sizings: list["Sizing"], flags: list[str], options: argparse.Namespace) -> list["Plan"]:
    from ascend_serving.planning.launch_line import launch_line
    from ascend_serving.planning.reports.plans import Plan
    from ascend_serving.planning.trial import Arrivals
    from ascend_serving.planning.workers import run_all

    load = options.users or options.rate

    def ours(sizing: "Sizing") -> dict[str, Any]:
        if not (found := sizing.ours()):
            return {"ours": None}
        traffic, model, profile = sizing.traffic, options.model or "MODEL", found.profile
        details: dict[str, Any] = {"ours": found, "spread": sizing.spread(found)}
        if isinstance(traffic, Arrivals):
            seats = traffic.rule_of_thumb_seats(found.load, sizing.goal.target.tpot)
            details["rule_of_thumb_seats"] = seats
            if load > found.load and not options.cards:
                run = load, sizing.replica, sizing.goal, options.seed
                details["one_replica"] = traffic.overloaded(*run)
        elif not options.cards:
            details["by_host_gib"] = sizing.by_host_gib(found)
        return details | {
            "launch_line": launch_line(model, sizing.line, flags, profile, found.seats)
        }

    reasons = [_out_of_reach(sizing) for sizing in sizings]
    for reason in dict.fromkeys(filter(None, reasons)):
        workload.warn(f"the device cannot meet the target. {reason}")
    in_reach = [sizing for sizing, reason in zip(sizings, reasons, strict=True) if not reason]
    found = iter(run_all([task for each in in_reach for task in (each.vllm, partial(ours, each))]))
    _progress(None)
    return [
        Plan(
            sizing.traffic,
            sizing.goal.target.ttft * 1e3,
            sizing.goal.target.tpot * 1e3,
            options.attainment,
            load,
            vllm=None if reason else next(found),
            out_of_reach=reason,
            **({"ours": None} if reason else next(found)),
        )
        for sizing, reason in zip(sizings, reasons, strict=True)
    ]


def _out_of_reach(sizing: "Sizing") -> str | None:
    from ascend_serving.planning.reports.verdict import describe_target
    from ascend_serving.traces.run import Record

    trace, share, target = sizing.traffic.trace, sizing.share, sizing.goal.target
    longest = sizing.replica.config.model_config.max_model_len
    if (fitting := (trace.prompts + trace.outputs <= longest).mean()) < share:
        return (
            f"{1 - fitting:.0%} of the requests are longer than {longest:,} tokens. Raise "
            "--max-model-len, or use a profile with a larger KV cache."
        )
    targets = [sizing.goal.target_of(Record.of(trace, row)) for row in range(len(trace))]
    if not any(targets):
        return "All of the requests are background work, which has no target."
    if (reachable := sizing.alone.share_within(targets)) >= share:
        return None
    best = sizing.alone.best_target(share)
    return (
        f"Even alone on {sizing.replica.profile.name}, only {reachable:.0%} of the "
        f"requests are within {describe_target(target.ttft * 1e3, target.tpot * 1e3)}. For "
        f"{share:.0%}, give more than "
        f"{describe_target(math.ceil(best.ttft * 1e3), math.ceil(best.tpot * 1e3))}, or use a "
        "faster device."
    )


def _reports(sizing: "Sizing", plan: "Plan") -> list["Report"]:
    """Both schedulers at half, and all, of what each of them holds."""
    from ascend_serving.planning.reports.report import make_report
    from ascend_serving.planning.workers import run_all
    from ascend_serving.simulation.coasting import Coasting

    found = {each.load for each in (plan.ours, plan.vllm) if each}
    loads = sorted({sizing.traffic.settable(min(found) / 2), *found}) if found else []
    replicas = {"ascend-serving": sizing.replica}
    if plan.vllm:
        replicas["vLLM at its best"] = sizing.tuner.replica(plan.vllm.tuning)

    def report(label: str, load: float) -> "Report":
        run = Coasting(
            sizing.traffic.clients(load, sizing.seed), replicas[label], sizing.seed
        ).run()
        run.label, run.rate = label, run.rate if run.users else load
        return make_report(run, sizing.goal)

    return run_all([partial(report, *each) for each in product(replicas, loads)])


def _show(
    plans: list["Plan"], sizings: list["Sizing"], targets: int, options: argparse.Namespace
) -> None:
    from ascend_serving.planning.reports.tables import plans_as_text

    # Of a sweep, only each profile's middle target is told in full.
    told = plans[targets // 2 :: targets]
    if options.json:
        _print_json(plans, options)
    else:
        _print(plans_as_text(plans, told))
    if options.html:
        from ascend_serving.planning.reports.page import render_plans

        reports = _reports(sizings[targets // 2], told[0])
        options.html.write_text(render_plans(plans, told, reports), encoding="utf-8")


def _show_splits(plans: list["Plan"], sizings: list["Sizing"], options: argparse.Namespace) -> None:
    from ascend_serving.planning.reports.plans import Splits
    from ascend_serving.planning.reports.tables import splits_as_text

    splits = Splits(options.cards, plans)
    if options.json:
        _print_json(plans, options, splits=splits.as_json())
    else:
        _print(splits_as_text(splits))
    if options.html:
        from ascend_serving.planning.reports.page import render_splits

        index = [plan.profile for plan in plans].index(splits.best.profile)
        reports = _reports(sizings[index], plans[index])
        options.html.write_text(render_splits(splits, reports), encoding="utf-8")


def _print_json(plans: list["Plan"], options: argparse.Namespace, **more: object) -> None:
    result = {
        "version": 1,
        "rate": options.rate,
        "users": options.users,
        "plans": [plan.as_json() for plan in plans],
    }
    print(json.dumps(result | more, indent=2))


def _print(parts: Iterable[object]) -> None:
    from rich.console import Console

    console = Console()
    for part in parts:
        # A wrapped launch line could not be pasted.
        console.print(part, soft_wrap=getattr(part, "no_wrap", None) is True)

"""`ascend-serving simulate`: the real schedulers on a virtual clock."""

import argparse
import sys
from collections.abc import Callable
from itertools import takewhile
from typing import TypeVar

from ascend_serving.cli import workload
from ascend_serving.cli.flags import (
    command_parser,
    parse_simulated_line,
    prepare_for_simulating,
    refuse_keys_quickly,
    split_options,
)

T = TypeVar("T")
DEFAULT_PROFILE = "8b-910b"


def _list_of(read: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: [read(part.strip()) for part in text.split(",")]


def _baseline(text: str) -> tuple[str, int | None]:
    name, _, budget = text.partition(":")
    if name not in ("vllm", "static"):
        raise argparse.ArgumentTypeError(f"{text!r} should be vllm, vllm:BUDGET or static")
    return name, workload.count(budget) if budget else None


def split_traces(argv: list[str]) -> tuple[list[str], list[str]]:
    """A trace's files come first: among a line's unknown flags, argparse could not find them."""
    names = list(takewhile(lambda word: not word.startswith("-"), argv))
    return names or ["synthetic"], argv[len(names) :]


def run(argv: list[str]) -> int:
    parser = command_parser(
        "simulate",
        "[TRACE]... [--profile P] [options] [launch flags]",
        "Run a trace through the real scheduler that the launch flags select, on a virtual clock.\n"
        f"TRACE is {workload.TRACES}.\n"
        "Without one, the traffic is synthetic chat.",
    )
    add = parser.add_argument
    add(
        "--profile",
        default=DEFAULT_PROFILE,
        metavar="P",
        help="a file, or a shipped profile's name",
    )
    add(
        "--rate",
        type=_list_of(workload.positive),
        metavar="R,...",
        help="mean requests a second; inf queues all at once",
    )
    add(
        "--users",
        type=_list_of(workload.users),
        metavar="N,...",
        help="N clients go through the trace's sessions, turn by turn",
    )
    add(
        "--against",
        type=_list_of(_baseline),
        default=[],
        metavar="B,...",
        help="also run vllm, vllm:BUDGET or static batching",
    )
    add(
        "--batch-limits",
        type=_list_of(workload.count),
        default=[None],
        metavar="N,...",
        help="run at each --max-num-seqs",
    )
    workload.add_trace_options(parser)
    workload.add_report_options(parser)
    names, argv = split_traces(argv)
    options, flags = split_options(parser, argv)
    refuse_keys_quickly(flags)

    from rich.console import Console
    from rich.progress import track

    from ascend_serving.planning.reports.report import make_report
    from ascend_serving.profiles.profile import read_profile

    saved = workload.saved_reports(options)
    profile = read_profile(options.profile)
    trace = workload.load_trace(names, options)
    prepare_for_simulating()

    from ascend_serving.config.launch.scheduler_choice import read_scheduler_keys
    from ascend_serving.simulation.coasting import Coasting
    from ascend_serving.simulation.replica import NOT_GIVEN, with_ranks_of
    from ascend_serving.simulation.variants import variants_of

    line = parse_simulated_line(flags, parser, **NOT_GIVEN)
    profile = with_ranks_of(line, profile, workload.warn)
    variants = [
        each
        for seats in options.batch_limits
        for each in variants_of(line, profile, trace, seats, options.against, options.label)
    ]
    for warning in (own := variants[0][1]).warnings:
        workload.warn(warning)
    goal = workload.goal_of(read_scheduler_keys(line.additional_config), options)
    sessions = None
    if options.users:
        sessions = workload.sessions_of(trace, own.config.model_config.max_model_len, options)
        print(f"{sessions.describe()}.", file=sys.stderr)
    cases = [(*each, load) for each in variants for load in options.users or options.rate or [None]]
    reports = []
    console = Console(stderr=True)
    for label, replica, static, load in track(
        cases, "Simulating", console=console, transient=True, auto_refresh=False
    ):
        clients = workload.clients_of(sessions or trace, load, options)
        result = Coasting(clients, replica, options.seed, static).run()
        result.label = label
        reports.append(make_report(result, goal))
    workload.show_reports(reports, saved, options)
    return 0

"""`ascend-serving replay`: send a trace to a server and report."""

import argparse
import asyncio
import os
import sys

from ascend_serving.cli import workload


def add_server_options(parser: argparse.ArgumentParser, default_url: str | None = None) -> None:
    parser.add_argument(
        "--url",
        required=not default_url,
        default=default_url,
        help="the server, such as http://127.0.0.1:8000",
    )
    parser.add_argument(
        "--api-key", default=os.environ.get("OPENAI_API_KEY"), help="default: $OPENAI_API_KEY"
    )


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ascend-serving replay",
        description="Send a trace to any OpenAI-compatible server, and report. "
        "Exits 1 if no request completed.",
    )
    add = parser.add_argument
    add("trace", nargs="+", metavar="TRACE", help=workload.TRACES)
    add_server_options(parser)
    add("--model", help="default: the first that the server lists")
    add("--rate", type=workload.positive, help="mean requests a second; inf sends all at once")
    add("--users", type=workload.users, metavar="N", help="N clients go through its sessions")
    add(
        "--timeout", type=workload.positive, default=600, metavar="S", help="cancel after S seconds"
    )
    add("--additional-config", metavar="@FILE", help="the targets (default: the server's own)")
    workload.add_trace_options(parser)
    workload.add_report_options(parser)
    options = parser.parse_args(argv)

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from ascend_serving.config.launch.scheduler_choice import read_scheduler_keys
    from ascend_serving.config.sources.files import read_additional_config
    from ascend_serving.planning.reports.report import make_report
    from ascend_serving.traces.replay import Server, replay

    saved = workload.saved_reports(options)
    trace = workload.load_trace(options.trace, options)
    server = Server(options.url, options.model, options.api_key)
    config = options.additional_config and read_additional_config(options.additional_config)
    goal = workload.goal_of(read_scheduler_keys(config or asyncio.run(server.targets())), options)
    if "tenant" in trace.labels and (cause := asyncio.run(server.why_tenants_are_unseen())):
        workload.warn(
            f"the split by tenant exists only in this report: {cause}. To test tenants, use our "
            "scheduler and the operator's key."
        )
    sessions = None
    if options.users:
        sessions = workload.sessions_of(trace, asyncio.run(server.context()), options)
        print(f"{sessions.describe()}.", file=sys.stderr)
    clients = workload.clients_of(sessions or trace, options.users or options.rate, options)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=2
    ) as bar:
        task = bar.add_task("Replaying", total=None if sessions else len(trace))
        result = asyncio.run(
            replay(clients, server, options.seed, options.timeout, lambda: bar.advance(task))
        )
    result.label = options.label or result.label
    report = make_report(result, goal)
    workload.show_reports([report], saved, options)
    return 0 if report.completed else 1

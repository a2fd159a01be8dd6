"""The options that replay, simulate and plan share: the trace, the target and the report."""

import argparse
import math
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ascend_serving.errors import UserError

if TYPE_CHECKING:
    from ascend_serving.config.schema import SchedulerKeys
    from ascend_serving.planning.reports.report import Report
    from ascend_serving.planning.score import Goal
    from ascend_serving.traces.clients import Clients
    from ascend_serving.traces.sessions import Sessions
    from ascend_serving.traces.trace import Trace

_SYNTHETIC_REQUESTS, _SYNTHETIC_SESSIONS = 500, 200
TURNS, MOST_USERS = 300, 10_000
TRACES = (
    "a request log, a CSV or JSON file, a folder of sessions, `synthetic` or `synthetic-agents`"
)
_MAX_COUNT = 10_000_000
_MAX_SCALE = 100


def positive(text: str) -> float:
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} should be a number above 0")


def seconds(text: str) -> float:
    return 0 if text.strip("0.") == "" else positive(text)


def _scale(text: str) -> float:
    if positive(text) > _MAX_SCALE:
        raise argparse.ArgumentTypeError(f"{text!r} should be at most {_MAX_SCALE}")
    return float(text)


def whole(text: str, least: int = 0) -> int:
    if not (text.isdecimal() and least <= int(text) <= _MAX_COUNT):
        raise argparse.ArgumentTypeError(
            f"{text!r} should be a whole number, {least} to {_MAX_COUNT}"
        )
    return int(text)


def count(text: str) -> int:
    return whole(text, least=1)


def users(text: str) -> int:
    if count(text) > MOST_USERS:
        raise argparse.ArgumentTypeError(f"{text!r} should be at most {MOST_USERS}")
    return int(text)


def _tenant_mix(text: str) -> dict[str, float]:
    pairs = [part.strip().rpartition(":") for part in text.split(",")]
    mix = {name.strip(): positive(weight) for name, _, weight in pairs if name.strip()}
    if len(mix) < len(pairs) or sum(mix.values()) == math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} should give each value once, as VALUE:WEIGHT")
    return mix


def _priority_mix(text: str) -> dict[int, float]:
    mix = _tenant_mix(text)
    if not all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in mix):
        raise argparse.ArgumentTypeError(f"{text!r} should hold whole priorities, as in 0:4,9:1")
    return {int(name): weight for name, weight in mix.items()}


def add_trace_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("trace and target").add_argument
    add(
        "--requests",
        type=count,
        metavar="N",
        help="use only N requests; with --users, score N turns",
    )
    add("--skip", type=whole, default=0, metavar="N", help="leave out the first N requests")
    add("--prompt-scale", type=_scale, default=1, metavar="X", help="multiply prompt lengths")
    add("--output-scale", type=_scale, default=1, metavar="X", help="multiply output lengths")
    add(
        "--time-unit",
        choices=("s", "ms", "us", "ns"),
        help="of numeric timestamps (default: that of Unix times, else s in CSV and ms in JSONL)",
    )
    add(
        "--max-pause",
        type=seconds,
        metavar="S",
        help="with --users, the longest pause (default: 300)",
    )
    add("--spread", action="store_true", help="space out requests that share a timestamp")
    add("--tenant-mix", type=_tenant_mix, metavar="a:3,b:1", help="draw tenants by these weights")
    add("--priority-mix", type=_priority_mix, metavar="0:4,9:1", help="draw priorities likewise")
    add("--seed", type=whole, default=0, help="seeds prompts, mixes, noise and the synthetic trace")
    add("--ttft-ms", type=positive, metavar="MS", help="the target (default: the launch's slo)")
    add("--tpot-ms", type=positive, metavar="MS", help="the target (default: the launch's slo)")


def add_report_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("report").add_argument
    add("--label", help="the run's name in reports")
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--output", type=writable, metavar="FILE", help="save the report as JSON")
    add("--html", type=writable, metavar="FILE", help="write one self-contained page")
    add(
        "--compare",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="add a saved report",
    )


def writable(text: str) -> Path:
    """Checked before the run, so that its result is not lost."""
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(
            f"cannot write {text}. Name a file in a folder that exists"
        )
    return path


def load_trace(
    names: list[str], options: argparse.Namespace, synthetic_requests: int = _SYNTHETIC_REQUESTS
) -> "Trace":
    from ascend_serving.traces.formats.files import read_trace
    from ascend_serving.traces.sessions import has_clock
    from ascend_serving.traces.synthetic import synthetic, synthetic_agents

    paths = [Path(name) for name in names]
    if options.users and options.rate:
        raise UserError("With --users, each turn waits for the last, so it takes no --rate.")
    if names == ["synthetic"] and not paths[0].exists():
        trace = synthetic(options.skip + (options.requests or synthetic_requests), options.seed)
    elif names == ["synthetic-agents"] and not paths[0].exists():
        trace = synthetic_agents(_SYNTHETIC_SESSIONS, options.seed)
    else:
        for written in (getattr(options, "output", None), getattr(options, "html", None)):
            if written and written.resolve() in map(Path.resolve, paths):
                raise UserError(
                    f"The report would overwrite the trace {written}. Name another file."
                )
        trace = read_trace(paths, options.time_unit, lambda doubt: warn(f"{names[0]}: {doubt}"))
    if not (options.users or has_clock(trace)):
        raise UserError(
            f"{names[0]} has agents, who send a turn only when the last has ended. Say how many "
            "there are at once, as with --users 16."
        )
    trace = trace.window(options.skip, None if options.users else options.requests)
    trace = trace.spread() if options.spread else trace
    for label in ("tenant", "priority"):
        if weights := getattr(options, f"{label}_mix"):
            trace = trace.mixed(label, weights, options.seed)
    return trace.scaled(options.prompt_scale, options.output_scale)


def sessions_of(trace: "Trace", context: float, options: argparse.Namespace) -> "Sessions":
    from ascend_serving.traces.sessions import MAX_PAUSE, Sessions

    return Sessions.of(
        trace, context, MAX_PAUSE if options.max_pause is None else options.max_pause
    )


def clients_of(
    traffic: "Trace | Sessions", load: float | None, options: argparse.Namespace
) -> "Clients":
    """`load` is a number of users for sessions, and otherwise a rate."""
    from ascend_serving.traces.clients import ClosedLoop, OpenLoop
    from ascend_serving.traces.sessions import Sessions

    if not isinstance(traffic, Sessions):
        return OpenLoop(traffic.at_rate(load) if load else traffic)
    assert load
    return ClosedLoop(
        traffic, int(load), options.requests or max(TURNS, 4 * int(load)), options.seed
    )


def goal_of(keys: "SchedulerKeys", options: argparse.Namespace) -> "Goal":
    """The options stand for the server's `slo`. A tenant's own stays."""
    from ascend_serving.planning.score import Goal

    goal, flags = Goal.of(keys), {"ttft": options.ttft_ms, "tpot": options.tpot_ms}
    given = {name: ms / 1000 for name, ms in flags.items() if ms}
    return replace(goal, target=replace(goal.target, **given))


def saved_reports(options: argparse.Namespace) -> list["Report"]:
    from ascend_serving.planning.reports.report import read_reports

    return [report for path in options.compare for report in read_reports(path)]


def show_reports(
    reports: Sequence["Report"], saved: Sequence["Report"], options: argparse.Namespace
) -> None:
    from rich.console import Console
    from rich.text import Text

    from ascend_serving.planning.reports.report import to_json
    from ascend_serving.planning.reports.tables import as_tables
    from ascend_serving.planning.reports.verdict import by_label, verdict

    if options.output:
        options.output.write_text(to_json(reports))
    if options.html:
        from ascend_serving.planning.reports.page import render_page

        options.html.write_text(render_page([*reports, *saved]), encoding="utf-8")
    if options.json:
        print(to_json(reports))
    else:
        for report in (*saved, *reports):
            Console().print(*as_tables(report))
        Console().print(Text("\n".join(verdict(by_label([*reports, *saved])))))


def warn(warning: str) -> None:
    print("Warning:", warning, file=sys.stderr)

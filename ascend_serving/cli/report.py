"""`ascend-serving report`: score request logs."""

import argparse
from pathlib import Path

from rich.console import Console

from ascend_serving.cli.workload import positive, warn, writable
from ascend_serving.config.sources.request_log import MAX_MS, LoggedTarget
from ascend_serving.errors import UserError
from ascend_serving.planning.logs import text
from ascend_serving.planning.logs.columns import Log, read_columns
from ascend_serving.planning.logs.summary import PERIODS, summarise, write_csv
from ascend_serving.planning.reports.tables import table


def _milliseconds(text: str) -> float:
    return min(positive(text), MAX_MS - 1)


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ascend-serving report",
        usage="%(prog)s LOG... [--before LOG...] [options]",
        description="Score request logs for each tenant and period, in the time zone of $TZ. "
        "Exits 1 if a tenant misses its attainment over the whole log, and 2 on bad input.",
    )
    add = parser.add_argument
    add("logs", nargs="+", type=Path, metavar="LOG", help="files, plain or gzipped, or a folder")
    add("--before", nargs="+", action="extend", type=Path, metavar="LOG", help="compare with these")
    add("--period", choices=PERIODS, help="default: by the log's span")
    for flag in ("--ttft-ms", "--tpot-ms"):
        add(flag, type=_milliseconds, metavar="MS", help="the target of lines that carry none")
    add("--json", action="store_true", help="print JSON in place of the tables")
    add("--output", type=writable, metavar="FILE", help="save the report as JSON")
    add("--csv", type=writable, metavar="FILE", help="write a row for each tenant and period")
    add("--html", type=writable, metavar="FILE", help="write one self-contained page")
    options = parser.parse_args(argv)

    from ascend_serving.traces.formats.files import holds_log, log_lines

    def read(paths: list[Path]) -> Log:
        def doubt(message: str) -> None:
            warn(f"{paths[0]}{f' and {len(paths) - 1} more' * (len(paths) > 1)}: {message}")

        target = LoggedTarget(options.ttft_ms, options.tpot_ms)
        return read_columns(log_lines(paths, doubt), target, doubt)

    for path in filter(None, (options.output, options.csv, options.html)):
        if holds_log(path):
            raise UserError(f"The report would overwrite the log {path}. Name another file.")
    summary = summarise(read(options.logs), options.before and read(options.before), options.period)
    try:
        if options.output:
            options.output.write_text(summary.model_dump_json(), encoding="utf-8")
        if options.csv:
            write_csv(summary, options.csv)
        if options.html:
            from ascend_serving.planning.logs.page import render

            options.html.write_text(render(summary), encoding="utf-8")
    except OSError as error:  # its traceback would exit 1, which means a miss
        raise UserError(
            f"Cannot write {error.filename or 'the report'}: {error.strerror}."
        ) from None
    if options.json:
        print(summary.model_dump_json(ensure_ascii=True))
    else:
        console = Console(markup=False, emoji=False, highlight=False)  # names stay text
        console.print(*text.findings(summary), sep="\n", style="bold")
        console.print("", *text.notes(summary), sep="\n")
        for title, corner, rows in text.tables(summary):
            console.print(f"\n{title}", table(corner, rows))
    return 1 if summary.missed else 0

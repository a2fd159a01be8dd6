"""The charts of a report. A label has the same colour and marker in all of them."""

import io
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from ascend_serving.planning.reports.report import Report
from ascend_serving.planning.reports.tables import load_name
from ascend_serving.planning.reports.verdict import Series
from ascend_serving.planning.score import SHARE

# Okabe and Ito's colours, which stay apart for the colour-blind.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
# Each marker with the character that stands for it in text. Five, so that 35 labels differ.
_MARKERS = (("o", "●"), ("s", "■"), ("^", "▲"), ("D", "◆"), ("v", "▼"))
PHASES = {"waiting": "#c9c9c9", "prefill (simulation only)": "#000000", "decoding": "#b39ddb"}
_SIZE = (4.6, 3.1)
_STYLE = {
    "text.parse_math": False,  # a label may hold dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 10,
    "svg.fonttype": "none",
}
_LATENCIES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "itl_ms": "Token gap"}


def symbol(index: int) -> tuple[str, str]:
    """The colour and the character of the label in this place."""
    return _COLOURS[index % len(_COLOURS)], _MARKERS[index % len(_MARKERS)][1]


def _line(index: int) -> dict[str, Any]:
    marker = _MARKERS[index % len(_MARKERS)][0]
    return {"color": symbol(index)[0], "marker": marker, "markersize": 5, "linewidth": 1.4}


def style() -> AbstractContextManager[None]:
    return mpl.rc_context(_STYLE)  # type: ignore[arg-type]


def _axes() -> Axes:
    return Figure(figsize=_SIZE, layout="constrained").subplots()


def _svg(ax: Axes) -> str:
    buffer, figure = io.StringIO(), ax.get_figure()
    assert isinstance(figure, Figure)
    figure.savefig(
        buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return "<svg" + buffer.getvalue().partition("<svg")[2]


def _attainment(ax: Axes, series: Series) -> None:
    for index, (label, runs) in enumerate(series.items()):
        points = [(r.load, r.attainment * 100) for r in runs if r.load and r.attainment is not None]
        ax.plot([x for x, _ in points], [y for _, y in points], label=label, **_line(index))
    ax.axhline(SHARE * 100, color="grey", linestyle=":")
    ax.set(xlabel=load_name(runs[0]), ylabel="% within target", ylim=(-3, 103))


def load_charts(series: Series) -> Iterator[tuple[str, str]]:
    """Each chart with its caption."""
    if any(run.rate and run.attainment is not None for runs in series.values() for run in runs):
        _attainment(ax := _axes(), series)
        yield f"Requests within target. The dotted line is {SHARE:.0%}.", _svg(ax)
    if not any(run.tpot_ms for runs in series.values() for run in runs):
        return  # a prefill node
    ax = _axes()
    for index, runs in enumerate(series.values()):
        points = [(run.tpot_ms.p95, run.output_tokens_per_s) for run in runs if run.tpot_ms]
        ax.plot([x for x, _ in points], [y for _, y in points], **_line(index))
    ax.set(xlabel="TPOT p95 ms", ylabel="output tokens/s")
    yield "Throughput against TPOT, with a point for each load.", _svg(ax)


def latency_charts(reports: Sequence[Report]) -> Iterator[tuple[str, str]]:
    for field, name in _LATENCIES.items():
        latencies = [getattr(report, field) for report in reports]
        if not any(latency and latency.max > 0 for latency in latencies):
            continue
        ax = _axes()
        for index, latency in enumerate(latencies):
            values = latency.percentiles if latency else []
            ax.plot(values, range(len(values)), markevery=(index * 4 % 20, 20), **_line(index))
        with_one = [report for report in reports if not report.tenants_differ]
        targets = {ms for report in with_one if (ms := getattr(report, f"target_{field}", None))}
        for target in targets:
            ax.axvline(target, color="grey", linestyle=":")
        ax.set(xlabel=f"{name} ms", ylabel="% of requests" if field != "itl_ms" else "% of gaps")
        _log_axis_if_wide(ax)
        yield f"{name}." + " The dotted line is the target." * bool(targets), _svg(ax)


def _log_axis_if_wide(ax: Axes) -> None:
    low, high = ax.dataLim.minposx, ax.dataLim.xmax
    if high > 10 * low:
        ax.set_xscale("log")
        ax.xaxis.set(
            major_locator=LogLocator(subs=(1,) if high > 300 * low else (1, 3)),
            major_formatter=lambda value, _: f"{value:,g}",  # the default is mathtext, which is off
            minor_formatter=NullFormatter(),
        )


def kv_charts(reports: Sequence[Report]) -> Iterator[tuple[str, str]]:
    if any(report.kv_usage for report in reports):
        ax = _axes()
        for index, report in enumerate(reports):
            times, shares = [t for t, _ in report.kv_usage], [100 * s for _, s in report.kv_usage]
            ax.plot(times, shares, markevery=1 + len(times) // 6, **_line(index))
        ax.set(xlabel="seconds", ylabel="% of the KV cache in use", ylim=(0, 103))
        yield "KV use over the run.", _svg(ax)


def time_chart(
    times: Sequence[datetime],
    lines: Sequence[Sequence[float | None]],
    unit: str,
    goals: Sequence[float | None],
) -> str:
    """A line breaks where it has no value. Its goal is dotted, in its colour."""
    ax: Any = _axes()
    for index, (values, goal) in enumerate(zip(lines, goals, strict=True)):
        ax.plot(times, values, **_line(index) | {"markersize": 4 if len(times) < 50 else 2})
        if goal:
            ax.axhline(goal, color=symbol(index)[0], linestyle=":")
    if len(times) == 1:  # matplotlib would show four years
        ax.set_xticks(times, [f"{times[0]:%F %R}"])
    else:
        ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=7))
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator, show_offset=False))
    ax.yaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
    top = max(ax.dataLim.ymax, 1)
    ax.set(ylabel=unit, ylim=(-0.03 * top, 1.04 * top))
    return _svg(ax)


def timeline_chart(report: Report) -> str:
    ax = _axes()
    waiting, prefill, decoding = PHASES.values()
    for row, span in enumerate(report.timeline):
        parts = {
            waiting: [(span.arrival, span.first_token)],
            decoding: [(span.first_token, span.last_token)],
            prefill: span.chunks,
        }
        for colour, spans in parts.items():
            bars = [(start, end - start) for start, end in spans]
            ax.broken_barh(bars, (row, 0.8), facecolor=colour)
    ax.set(xlabel="seconds", ylabel="request")
    ax.invert_yaxis()
    return _svg(ax)

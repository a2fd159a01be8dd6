"""One self-contained HTML page that compares runs."""

import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from html import escape

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from ascend_serving.bench.report import Report
from ascend_serving.bench.tables import class_figures, figures

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; max-width: 1150px; margin: 2em auto;
  padding: 0 1em }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .3em .6em; border-bottom: 1px solid #ddd; text-align: right }
td { white-space: nowrap } th:first-child { text-align: left }
svg { max-width: 100%; height: auto } .wide { overflow-x: auto; margin: 1em 0 }
 p, li { color: #555 }
"""
_PLOT_STYLE = {
    "text.parse_math": False,  # a label may hold dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9,
}
_WAITING, _PREFILL, _DECODING = "#cccccc", "#d95f02", "#1b9e77"

Series = Mapping[str, Sequence[Report]]


def render_page(reports: Sequence[Report]) -> str:
    series = _by_label(reports)
    # The distributions are drawn for each label's heaviest run.
    heaviest = {label: runs[-1] for label, runs in series.items()}
    with mpl.rc_context(_PLOT_STYLE):  # type: ignore[arg-type]
        sections = {
            "Load": _load_figure(series),
            "Latency, at each scheduler's highest rate": _latency_figure(heaviest),
            "KV pressure": _kv_figure(heaviest),
            "Requests from the middle of the run": _timeline_figure(heaviest),
        }
        charts = "".join(f"<h2>{title}</h2>{_svg(figure)}" for title, figure in sections.items())
    runs = _table([(report.label, figures(report)) for report in reports])
    classes = _table(
        [
            (f"{label}: {part.name}", class_figures(part))
            for label, report in heaviest.items()
            for part in report.classes
        ]
    )
    sources = "; ".join(dict.fromkeys(report.source for report in reports))
    switches = "".join(
        f"<li><b>{escape(label)}</b>: "
        + escape(", ".join(f"{name}={value}" for name, value in report.switches.items()))
        for label, report in heaviest.items()
    )
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width"><title>ascend-serving report</title>'
        f"<style>{_STYLE}</style><h1>ascend-serving report</h1><p>{escape(sources)}</p>"
        f"{runs}{classes}{charts}<h2>Switches</h2><ul>{switches}</ul></html>"
    )


def capacity_figure(panels: Mapping[str, Sequence[Report]]) -> Figure:
    with mpl.rc_context(_PLOT_STYLE):  # type: ignore[arg-type]
        figure, axes = _row(len(panels))
        for ax, (title, reports) in zip(axes, panels.items(), strict=True):
            _attainment(ax, _by_label(reports))
            ax.set_title(title)
    return figure


def _by_label(reports: Sequence[Report]) -> Series:
    series = defaultdict(list)
    for report in reports:
        series[report.label].append(report)
    return {
        label: sorted(runs, key=lambda run: run.rate or float("inf"))
        for label, runs in series.items()
    }


def _table(rows: Sequence[tuple[str, Mapping[str, str]]]) -> str:
    if not rows:
        return ""
    head = "".join(f"<th>{escape(name)}" for name in rows[0][1])
    body = "".join(
        f"<tr><th>{escape(label)}" + "".join(f"<td>{escape(cell)}" for cell in cells.values())
        for label, cells in rows
    )
    return f'<div class="wide"><table><tr><th>{head}{body}</table></div>'


def _row(count: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(11.5, 3.4), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def _legend(ax: Axes) -> None:
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False)


def _attainment(ax: Axes, series: Series) -> None:
    for label, runs in series.items():
        points = [(r.rate, r.attainment * 100) for r in runs if r.rate and r.attainment is not None]
        ax.plot([x for x, _ in points], [y for _, y in points], "o-", label=label, markersize=4)
    ax.axhline(90, color="grey", linestyle=":")
    ax.set(xlabel="arrivals a second", ylabel="% of requests within target", ylim=(0, 102))
    _legend(ax)


def _load_figure(series: Series) -> Figure:
    figure, (left, right) = _row(2)
    _attainment(left, series)
    for label, runs in series.items():
        points = [(run.tpot_ms.p95, run.output_tokens_per_s) for run in runs if run.tpot_ms]
        right.plot([x for x, _ in points], [y for _, y in points], "o-", label=label, markersize=4)
    right.set(xlabel="P95 TPOT, ms", ylabel="output tokens a second")
    return figure


def _latency_figure(reports: Mapping[str, Report]) -> Figure:
    figure, axes = _row(3)
    names = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "itl_ms": "gap between tokens"}
    for ax, (field, name) in zip(axes, names.items(), strict=True):
        for label, report in reports.items():
            latency = getattr(report, field)
            values = latency.percentiles if latency else []
            ax.plot(values, range(len(values)), label=label)
            if target := getattr(report, f"target_{field}", None):
                ax.axvline(target, color="grey", linestyle=":")
        ax.set(xlabel=f"{name}, ms", ylabel="percentile")
        if any(len(line.get_xydata()) > 2 for line in ax.lines):  # type: ignore[arg-type]
            ax.set_xscale("log")
            # The default labels are mathtext, which is off.
            ax.xaxis.set(major_formatter="{x:g}", minor_formatter=LogFormatter())
    _legend(axes[0])
    return figure


def _kv_figure(reports: Mapping[str, Report]) -> Figure:
    figure, (ax,) = _row(1)
    for label, report in reports.items():
        usage = report.kv_usage
        ax.plot(
            [t for t, _ in usage], [100 * share for _, share in usage], label=label, linewidth=1
        )
    ax.set(xlabel="seconds", ylabel="% of the KV cache in use", ylim=(0, 102))
    _legend(ax)
    return figure


def _timeline_figure(reports: Mapping[str, Report]) -> Figure:
    figure = Figure(figsize=(11.5, 2.8 * len(reports)), layout="constrained")
    axes = figure.subplots(len(reports), squeeze=False)[:, 0]
    for ax, (label, report) in zip(axes, reports.items(), strict=True):
        for row, span in enumerate(report.timeline):
            parts = {
                ("waiting", _WAITING): [(span.arrival, span.first_token)],
                ("decoding", _DECODING): [(span.first_token, span.last_token)],
                ("prefill chunk (simulation only)", _PREFILL): span.chunks,
            }
            for (name, colour), spans in parts.items():
                bars = [(start, end - start) for start, end in spans]
                ax.broken_barh(bars, (row, 0.8), facecolor=colour, label=None if row else name)
        ax.set(title=label, xlabel="seconds", ylabel="request")
        ax.invert_yaxis()
    _legend(axes[0])
    return figure


def _svg(figure: Figure) -> str:
    buffer = io.StringIO()
    figure.savefig(
        buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return "<svg" + buffer.getvalue().partition("<svg")[2]

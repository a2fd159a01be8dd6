"""One self-contained HTML page that compares runs, and opens with what they show."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING

from ascend_serving.planning.reports import charts, tables
from ascend_serving.planning.reports.report import Report
from ascend_serving.planning.reports.verdict import Series, by_label, compared_runs, verdict

if TYPE_CHECKING:  # plans import vLLM, which `replay` does without
    from ascend_serving.planning.reports.plans import Plan, Splits

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 1200px;
  margin: 1.5em auto; padding: 0 12px; overflow-wrap: break-word }
h1 { font-size: 1em; color: #666; margin: 0 } h2 { margin: 1.8em 0 .3em; font-size: 1.25em }
h3 { margin: .6em 0 .2em; font-size: 1em } p, li { color: #444; max-width: 60em }
.verdict { border-left: 4px solid #0072b2; background: #f2f7fb; padding: .2em 1em; margin: .6em 0 }
.verdict p:first-child { font-size: 1.2em; font-weight: 600; color: #111 }
.grid { display: grid; gap: .8em 2.5em; align-items: start;
  grid-template-columns: repeat(auto-fill, minmax(min(var(--least, 340px), 100%), 1fr)) }
.tables { --least: 500px }
table { border-collapse: collapse; width: 100%; font-size: 14px;
  font-variant-numeric: tabular-nums }
th, td { padding: .25em .4em; border-bottom: 1px solid #e4e4e4; text-align: right }
thead th { vertical-align: bottom; font-weight: 400; color: #555 }
tr > :first-child { text-align: left } td { white-space: nowrap }
tbody th { font-weight: 400; overflow-wrap: anywhere; min-width: 4.6em }
tbody th[colspan] { font-weight: 600; background: #f6f6f6 }
figure { margin: 0 } figcaption { font-size: 14px; color: #444 } svg { width: 100%; height: auto }
code { display: inline-block; font-size: .9em }
.key { margin-right: 1.2em; display: inline-block; overflow-wrap: anywhere }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #f6f6f6; padding: .8em }
@media (max-width: 560px) { table { font-size: 11px } th, td { padding: .3em .25em }
  .verdict p:first-child { font-size: 1.05em } }
"""
# A group's heading, which is HTML, and its rows: a name, and figures by column.
Rows = Sequence[tuple[str, Mapping[str, str]]]


def render_page(reports: Sequence[Report]) -> str:
    series = by_label(reports)
    return _page("report", _verdict(verdict(series)) + _runs(series))


def render_plans(plans: Sequence[Plan], told: Sequence[Plan], reports: Sequence[Report]) -> str:
    """`reports` are runs for the first plan that is `told` in full."""
    body = "".join(_verdict([plan.verdict, f"For {plan.heading}."]) for plan in told)
    if len(plans) > 1:
        groups = {
            escape(first.profile.name): [
                (f"{plan.ttft_ms:g}", dict(list(plan.row().items())[1:]))
                for plan in plans
                if plan.profile is first.profile
            ]
            for first in told
        }
        body += "<h2>What each target costs</h2>" + _table("TTFT ms", groups)
    return _page("plan", body + _details(told, reports))


def render_splits(splits: Splits, reports: Sequence[Report]) -> str:
    """`reports` are runs on the best split."""
    best = splits.best
    body = _verdict([best.verdict, splits.verdict, f"For {best.heading}."])
    body += "<h2>What the cards hold in all, with each split</h2>"
    return _page("plan", body + _table("split", {"": splits.rows()}) + _details([best], reports))


def _details(told: Sequence[Plan], reports: Sequence[Report]) -> str:
    body = ""
    for plan in (plan for plan in told if plan.ours or plan.vllm):
        notes = "".join(f"<li>{_prose(note)}" for note in plan.notes())
        body += f"<h2>{escape(plan.heading)}</h2>"
        body += _grid([_table("", {"": tables.side_by_side(plan)}), f"<ul>{notes}</ul>"], "tables")
        body += f"<pre>{escape(plan.launch_line)}</pre>" if plan.launch_line else ""
    if reports:
        note = (
            f"For {told[0].heading}. Each of these is one short run, so it can do better than "
            "a load that is held for ever."
        )
        body += _runs(by_label(reports), note)
    return body


def _page(kind: str, body: str) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>ascend-serving {kind}</title><style>{_STYLE}</style>"
        f"<h1>ascend-serving {kind}</h1>{body}</html>"
    )


def _verdict(sentences: Iterable[str]) -> str:
    paragraphs = "".join(f"<p>{_prose(sentence)}</p>" for sentence in sentences)
    return f'<div class="verdict">{paragraphs}</div>'


def _prose(text: str) -> str:
    """A browser would break a flag at any of its hyphens."""
    return re.sub(r"(?<!\S)--[a-z][\w-]*(?: \d+)?", r"<code>\g<0></code>", escape(text))


def _runs(series: Series, note: str = "") -> str:
    keys = {label: _key(*charts.symbol(index), label) for index, label in enumerate(series)}
    legend = f"<p>{''.join(keys.values())}</p>"
    chosen = compared_runs(series)
    rates = {tables.load(report) for report in chosen.values()}
    corner = tables.load_name(next(iter(chosen.values())))
    where = f"({corner}: {' and '.join(sorted(rates))})"
    sources = "; ".join(dict.fromkeys(run.source for runs in series.values() for run in runs))
    with charts.style():
        load = [_figure(*chart) for chart in charts.load_charts(series)]
        runs = list(chosen.values())
        latency = [_figure(*c) for c in (*charts.latency_charts(runs), *charts.kv_charts(runs))]
        timelines = [
            f"<figure><figcaption>{keys[label]}</figcaption>{charts.timeline_chart(run)}</figure>"
            for label, run in chosen.items()
            if run.timeline
        ]
    phases = "".join(_key(colour, "■", name) for name, colour in charts.PHASES.items())
    sections = {
        "Load": f"<p>{escape(note)} Source: {escape(sources)}.</p>{legend}{_grid(load)}",
        "Figures": _figure_tables(corner, series, keys),
        f"Tenants and priorities {where}": _class_tables(chosen, keys),
        f"Latency and memory {where}": latency and legend + _grid(latency),
        f"Requests from mid-run {where}": timelines and f"<p>{phases}</p>{_grid(timelines)}",
        "Settings": "".join(_settings(keys[label], run) for label, run in chosen.items()),
    }
    return "".join(f"<h2>{title}</h2>{body}" for title, body in sections.items() if body)


def _key(colour: str, character: str, label: str) -> str:
    mark = f'<span style="color:{colour}">{character}</span>'
    return f'<span class="key">{mark} {escape(label)}</span>'


def _figure(caption: str, svg: str) -> str:
    return f"<figure><figcaption>{caption}</figcaption>{svg}</figure>"


def _grid(parts: Iterable[str], kind: str = "") -> str:
    return f'<div class="grid {kind}">{"".join(f"<div>{part}</div>" for part in parts)}</div>'


def _figure_tables(corner: str, series: Series, keys: Mapping[str, str]) -> str:
    rows = {
        keys[label]: [(tables.load(run), tables.figures(run)) for run in runs]
        for label, runs in series.items()
    }
    return _tables(corner, rows)


def _class_tables(runs: Mapping[str, Report], keys: Mapping[str, str]) -> str:
    rows = {
        keys[label]: [(part.name, tables.class_figures(part)) for part in run.classes]
        for label, run in runs.items()
        if run.classes
    }
    return _tables("class", rows) if rows else ""


def _tables(corner: str, rows: Mapping[str, list[tuple[str, dict[str, tables.Figures]]]]) -> str:
    """One table for each group of figures."""
    (_, titles), *_ = next(iter(rows.values()))

    def table(title: str) -> str:
        groups = {key: [(name, all_[title]) for name, all_ in part] for key, part in rows.items()}
        return f"<h3>{title}</h3>{_table(corner, groups)}"

    return _grid(map(table, titles), "tables")


def _table(corner: str, groups: Mapping[str, Rows]) -> str:
    """A column with no figure in it is left out."""
    every = [cells for rows in groups.values() for _, cells in rows]
    columns = [name for name in every[0] if any(cells[name] != "-" for cells in every)]
    html = "<table><thead><tr>" + "".join(f"<th>{escape(name)}" for name in (corner, *columns))
    for heading, rows in groups.items():
        html += "<tbody>" + (f'<tr><th colspan="{len(columns) + 1}">{heading}' if heading else "")
        for name, cells in rows:
            html += f"<tr><th>{escape(name)}" + "".join(f"<td>{escape(cells[c])}" for c in columns)
    return html + "</table>"


def _settings(key: str, run: Report) -> str:
    failures = "".join(
        f"<br>Failed {count} times: {escape(message)}"
        for message, count in run.error_messages.items()
    )
    text = f"Target: {tables.target(run)}. Switches: {tables.switches(run)}."
    return f"<h3>{key}</h3><p>{escape(text)}{failures}</p>"

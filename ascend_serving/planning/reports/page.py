"""One self-contained HTML page that compares runs, and opens with what they show."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING

from ascend_serving.planning.reports import charts, markup, tables
from ascend_serving.planning.reports.report import Report
from ascend_serving.planning.reports.verdict import Series, by_label, compared_runs, verdict

if TYPE_CHECKING:  # plans import vLLM, which `replay` does without
    from ascend_serving.planning.reports.plans import Plan, Splits


def render_page(reports: Sequence[Report]) -> str:
    series = by_label(reports)
    return markup.page("report", markup.verdict(verdict(series)) + _runs(series))


def render_plans(plans: Sequence[Plan], told: Sequence[Plan], reports: Sequence[Report]) -> str:
    """`reports` are runs for the first plan that is `told` in full."""
    body = "".join(markup.verdict([plan.verdict, f"For {plan.heading}."]) for plan in told)
    if len(plans) > 1:
        groups = {
            escape(first.profile.name): [
                (f"{plan.ttft_ms:g}", dict(list(plan.row().items())[1:]))
                for plan in plans
                if plan.profile is first.profile
            ]
            for first in told
        }
        body += "<h2>What each target costs</h2>" + markup.table("TTFT ms", groups)
    return markup.page("plan", body + _details(told, reports))


def render_splits(splits: Splits, reports: Sequence[Report]) -> str:
    """`reports` are runs on the best split."""
    best = splits.best
    body = markup.verdict([best.verdict, splits.verdict, f"For {best.heading}."])
    body += "<h2>What the cards hold in all, with each split</h2>"
    return markup.page(
        "plan", body + markup.table("split", {"": splits.rows()}) + _details([best], reports)
    )


def _details(told: Sequence[Plan], reports: Sequence[Report]) -> str:
    body = ""
    for plan in (plan for plan in told if plan.ours or plan.vllm):
        notes = "".join(f"<li>{markup.prose(note)}" for note in plan.notes())
        body += f"<h2>{escape(plan.heading)}</h2>"
        body += markup.grid(
            [markup.table("", {"": tables.side_by_side(plan)}), f"<ul>{notes}</ul>"], "tables"
        )
        body += f"<pre>{escape(plan.launch_line)}</pre>" if plan.launch_line else ""
    if reports:
        note = (
            f"For {told[0].heading}. Each of these is one short run, so it can do better than "
            "a load that is held for ever."
        )
        body += _runs(by_label(reports), note)
    return body


def _runs(series: Series, note: str = "") -> str:
    keys = {label: markup.key(*charts.symbol(index), label) for index, label in enumerate(series)}
    legend = f"<p>{''.join(keys.values())}</p>"
    chosen = compared_runs(series)
    rates = {tables.load(report) for report in chosen.values()}
    corner = tables.load_name(next(iter(chosen.values())))
    where = f"({corner}: {' and '.join(sorted(rates))})"
    sources = "; ".join(dict.fromkeys(run.source for runs in series.values() for run in runs))
    with charts.style():
        load = [markup.figure(*chart) for chart in charts.load_charts(series)]
        runs = list(chosen.values())
        latency = [
            markup.figure(*c) for c in (*charts.latency_charts(runs), *charts.kv_charts(runs))
        ]
        timelines = [
            f"<figure><figcaption>{keys[label]}</figcaption>{charts.timeline_chart(run)}</figure>"
            for label, run in chosen.items()
            if run.timeline
        ]
    phases = "".join(markup.key(colour, "■", name) for name, colour in charts.PHASES.items())
    sections = {
        "Load": f"<p>{escape(note)} Source: {escape(sources)}.</p>{legend}{markup.grid(load)}",
        "Figures": _figure_tables(corner, series, keys),
        f"Tenants and priorities {where}": _class_tables(chosen, keys),
        f"Latency and memory {where}": latency and legend + markup.grid(latency),
        f"Requests from mid-run {where}": timelines and f"<p>{phases}</p>{markup.grid(timelines)}",
        "Settings": "".join(_settings(keys[label], run) for label, run in chosen.items()),
    }
    return "".join(f"<h2>{title}</h2>{body}" for title, body in sections.items() if body)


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
        return f"<h3>{title}</h3>{markup.table(corner, groups)}"

    return markup.grid(map(table, titles), "tables")


def _settings(key: str, run: Report) -> str:
    failures = "".join(
        f"<br>Failed {count} times: {escape(message)}"
        for message, count in run.error_messages.items()
    )
    text = f"Target: {tables.target(run)}. Switches: {tables.switches(run)}."
    return f"<h3>{key}</h3><p>{escape(text)}{failures}</p>"

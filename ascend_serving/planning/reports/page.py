"""One self-contained HTML page that compares runs, and opens with what they show."""

from collections.abc import Mapping, Sequence
from html import escape

from ascend_serving.planning.reports import charts, markup, tables
from ascend_serving.planning.reports.report import Report
from ascend_serving.planning.reports.verdict import Series, by_label, compared_runs, verdict


def render_page(reports: Sequence[Report]) -> str:
    series = by_label(reports)
    return markup.page("report", markup.verdict(verdict(series)) + _runs(series))


def _runs(series: Series) -> str:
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
        "Load": f"<p>Source: {escape(sources)}.</p>{legend}{markup.grid(load)}",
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

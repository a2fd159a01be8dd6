"""A summary as one self-contained page, with each tenant's figures over time."""

from collections.abc import Callable
from datetime import datetime, timedelta
from html import escape

from ascend_serving.planning.logs import text
from ascend_serving.planning.logs.figures import Figures
from ascend_serving.planning.logs.summary import PERIODS, Summary
from ascend_serving.planning.reports import charts, markup

_DRAWN = 7
_CHARTS: dict[str, Callable[[Figures], float | None]] = {
    "% within target": lambda f: f.within_target and 100 * f.within_target,
    "requests": lambda f: f.requests,
    "TTFT p90 ms": lambda f: f.ttft_ms.get("p90"),
    "TPOT p90 ms": lambda f: f.tpot_ms.get("p90"),
    "% refused or failed": lambda f: (
        100 * (f.outcomes["refused"] + f.outcomes["failed"]) / f.requests
    ),
    "% cache hits": lambda f: f.hit_rate and 100 * f.hit_rate,
}


def render(summary: Summary) -> str:
    tables = [
        f"<h3>{title}</h3><div style='overflow-x:auto'>{markup.table(corner, {'': rows})}</div>"
        for title, corner, rows in text.tables(summary)
    ]
    return markup.page(
        "report",
        f"{markup.verdict(text.findings(summary))}<p>{escape(' '.join(text.notes(summary)))}</p>"
        f"{_over_time(summary)}<h2>Figures</h2>{markup.grid(tables, 'tables')}",
    )


def _over_time(summary: Summary) -> str:
    names, tenants = zip(*summary.foremost(_DRAWN), strict=True)
    step = timedelta(seconds=PERIODS[summary.period])
    times: list[datetime] = []
    columns: list[list[Figures | None]] = []
    for start in summary.periods:
        time = datetime.fromisoformat(start).replace(tzinfo=None)
        if times and time - times[-1] > 1.5 * step:  # no line is drawn across an outage
            times.append(time - step)
            columns.append([None] * len(tenants))
        times.append(time)
        columns.append([tenant.periods.get(start) for tenant in tenants])
    figures = []
    with charts.style():
        for unit, value in _CHARTS.items():
            lines = [[each and value(each) for each in row] for row in zip(*columns, strict=True)]
            is_share = unit == "% within target"
            goals = [is_share and t.target and 100 * t.target.attainment for t in tenants]
            if any(each is not None for line in lines for each in line):
                figures.append(markup.figure("", charts.time_chart(times, lines, unit, goals)))
    keys = "".join(markup.key(*charts.symbol(i), text.label(name)) for i, name in enumerate(names))
    keys += markup.key("grey", "┈", "attainment") * bool(summary.total.scored)
    return f"<h2>By {summary.period}</h2><p>{keys}</p>{markup.grid(figures)}"

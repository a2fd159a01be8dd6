"""A log's figures for each tenant and period, and their forms as JSON and CSV."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, TypeAdapter

from ascend_serving.config.sources.request_log import LoggedTarget
from ascend_serving.errors import UserError
from ascend_serving.planning.logs.columns import Array, Log
from ascend_serving.planning.logs.comparison import Comparison, compare
from ascend_serving.planning.logs.figures import Figures, figures_of, judge, usual_target

FORMAT_VERSION = 1
PERIODS = {"minute": 60, "hour": 3600, "day": 86_400, "month": 31 * 86_400}  # about, in seconds
_USUAL_PERIODS, _MOST_PERIODS, _MOST_ROWS = 72, 1500, 200_000


@dataclass(frozen=True)
class Tenant:
    target: LoggedTarget | None
    missed_attainment: bool
    total: Figures
    periods: dict[str, Figures]


class Span(BaseModel):
    start: datetime
    end: datetime
    models: dict[str, int]
    schedulers: dict[str, int]
    total: Figures


class Summary(Span):
    version: int = FORMAT_VERSION
    time_zone: str
    period: str
    periods: dict[str, Figures]  # by their start, in ISO 8601. One with no request is left out
    tenants: dict[str, Tenant]  # the busiest first
    before: Span | None
    comparison: Comparison | None

    @property
    def missed(self) -> dict[str, Tenant]:
        return {name: tenant for name, tenant in self.tenants.items() if tenant.missed_attainment}

    def foremost(self, count: int) -> list[tuple[str, Tenant]]:
        """The busiest tenants, with room kept for those that missed."""
        busiest = dict(list(self.tenants.items())[: count // 2])
        return list((busiest | self.missed | self.tenants).items())[:count]


def summarise(log: Log, before: Log | None, period: str | None) -> Summary:
    at = log.rows["at"]
    fitting = (name for name in PERIODS if at[-1] - at[0] <= _USUAL_PERIODS * 1000 * PERIODS[name])
    starts = _starts(at, period := period or next(fitting, "month"))
    if len(starts) > min(_MOST_PERIODS, _MOST_ROWS / len(log.tenants)):
        raise UserError(
            f"The log has {len(starts):,} {period}s, too many to list for each tenant. Give a "
            "longer --period, or fewer files."
        )
    names, firsts = [_local(ms).isoformat() for ms in starts], np.searchsorted(at, starts[1:])

    def by_period(index: Array) -> dict[str, Figures]:
        parts = zip(names, np.split(index, np.searchsorted(index, firsts)), strict=True)
        return {name: figures_of(log, part) for name, part in parts if len(part)}

    def falls_short(index: Array) -> bool:
        target, (met, missed) = usual_target(log, index), judge(log, index)
        return bool(target and met.sum() < (target.attainment - 1e-9) * (met | missed).sum())

    # Any client can name a `user`, so those whom the operator has not listed are judged together.
    is_unlisted = log.where(lambda kind: kind.unlisted, np.arange(len(at)))
    rest_falls_short, tenants = falls_short(np.flatnonzero(is_unlisted)), {}
    for name, index in log.tenants.items():
        missed = falls_short(index) and (rest_falls_short or not is_unlisted[index].all())
        target, total = usual_target(log, index), figures_of(log, index)
        tenants[name] = Tenant(target, missed, total, by_period(index))
    targets = {name: tenant.target for name, tenant in tenants.items()}
    return Summary(
        **dict(_span(log)),
        time_zone=" and ".join(dict.fromkeys(f"{_local(ms):%Z (%z)}" for ms in starts)),
        period=period,
        periods=by_period(np.arange(len(at))),
        tenants=tenants,
        before=_span(before) if before else None,
        comparison=compare(before, log, targets) if before else None,
    )


def _span(log: Log) -> Span:
    every = np.arange(len(log.rows))
    return Span(
        start=_local(log.rows["at"][0]),
        end=_local(log.rows["at"][-1]),
        models=log.count("model", every),
        schedulers=log.count("scheduler", every),
        total=figures_of(log, every),
    )


def _local(ms: float) -> datetime:
    return datetime.fromtimestamp(ms // 1000).astimezone()


def _starts(at: Array, period: str) -> list[float]:
    """By the local calendar, where a day may have 23 or 25 hours."""
    first: dict[str, Any] = {"second": 0, "minute": 0, "hour": 0, "day": 1}
    cleared = dict(list(first.items())[: list(PERIODS).index(period) + 1])
    times = map(datetime.fromtimestamp, np.unique(at // 60_000) * 60)
    return sorted({1000 * time.replace(**cleared).timestamp() for time in times})


def write_csv(summary: Summary, path: Path) -> None:
    """A row for each tenant and period, so that a column of counts adds up to the log's."""
    as_dict = TypeAdapter(Figures).dump_python

    def cells(figures: Figures) -> Iterator[tuple[str, Any]]:
        for name, value in as_dict(figures).items():
            if isinstance(value, dict):
                yield from ((f"{name}.{key}", each) for key, each in value.items())
            else:
                yield name, value

    columns = ["period", "tenant", *dict(cells(summary.total))]
    # Without the mark, Excel takes the file for the local code page.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, columns, quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        for name, tenant in summary.tenants.items():
            # A spreadsheet would run such a name as a formula.
            text = "'" * name.lstrip().startswith(("=", "+", "-", "@")) + name
            for start, figures in tenant.periods.items():
                writer.writerow({"period": start, "tenant": text, **dict(cells(figures))})

"""Compare two logs at like load.

A request's load is the rate of all arrivals in the minutes around it. Each request of now is set
against those of its tenant that came at that load before, so a quiet week gets no credit.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ascend_serving.config.sources.request_log import LoggedTarget
from ascend_serving.errors import counted
from ascend_serving.planning.logs.columns import Array, Log
from ascend_serving.planning.logs.figures import is_completed, is_request, judge

_WINDOW_MS = 300_000
_LIKE_LOAD, _LIKE_LENGTH = 1.1, 1.25  # the largest ratios
_LEAST_MATCHED, _LEAST_REQUESTS = 0.5, 20


@dataclass(frozen=True)
class Side:
    within_target: float | None
    ttft_p90_ms: float | None
    tpot_p90_ms: float | None


@dataclass(frozen=True)
class Change:
    matched: float  # the share of its requests of now whose load was seen before
    before: Side
    now: Side


@dataclass(frozen=True)
class Comparison:
    too_different: list[str]  # why. Then no tenant is compared
    tenants: dict[str, Change]  # those with enough requests at like load


@dataclass(frozen=True)
class _Sample:
    """Requests of a log, each with the weight that gives both samples the same mix of loads."""

    log: Log
    index: Array
    weights: Array

    def mean(self, values: Array, among: Array) -> float | None:
        total = self.weights[among].sum()
        return float(self.weights[among] @ values[among] / total) if total else None

    def length(self, column: str) -> float | None:
        """Of whole answers only, since a scheduler decides which are cut short."""
        values = self.log.rows[column][self.index]
        whole = self.log.where(is_completed, self.index)
        return self.mean(values, whole if column == "output" else values > 0)

    def p90(self, column: str, among: Array) -> float | None:
        values = self.log.rows[column][self.index]
        (known,) = np.nonzero(among & np.isfinite(values))
        if not len(known):
            return None
        order = known[np.argsort(values[known])]
        below = self.weights[order].cumsum()
        return round(float(values[order[np.searchsorted(below, 0.9 * below[-1])]]), 2)

    def side(self, target: LoggedTarget | None) -> Side:
        met, missed = judge(self.log, self.index, target or LoggedTarget())
        return Side(
            self.mean(met, met | missed),
            self.p90("wait", self.log.where(lambda kind: kind.has_token, self.index)),
            self.p90("tpot", self.log.where(is_completed, self.index)),
        )


def compare(before: Log, now: Log, targets: Mapping[str, LoggedTarget | None]) -> Comparison:
    """Both are judged by each tenant's target of now: vLLM's scheduler logs none."""
    loads = _loads(before), _loads(now)

    def match(old: Array, new: Array) -> tuple[_Sample, _Sample, float]:
        old, new = old[before.where(is_request, old)], new[now.where(is_request, new)]
        old = old[np.argsort(loads[0][old])]
        first, last = (
            np.searchsorted(loads[0][old], loads[1][new] * ratio)
            for ratio in (1 / _LIKE_LOAD, _LIKE_LOAD)
        )
        found = last > first
        first, last = first[found], last[found]
        # Each request of now shares a weight of 1 among its run of matches.
        starts, ends = (np.bincount(at, 1 / (last - first), len(old) + 1) for at in (first, last))
        weights = (starts - ends).cumsum()[:-1]
        used = weights > 1e-9
        return (
            _Sample(before, old[used], weights[used]),
            _Sample(now, new[found], np.ones(len(first))),
            len(first) / max(1, len(new)),
        )

    every = np.arange(len(before.rows)), np.arange(len(now.rows))
    if reasons := list(_differences(*match(*every), loads)):
        return Comparison(reasons, {})
    changes = {}
    for name in (name for name in now.tenants if name in before.tenants):
        old, new, matched = match(before.tenants[name], now.tenants[name])
        if matched >= _LEAST_MATCHED and min(len(old.index), len(new.index)) >= _LEAST_REQUESTS:
            changes[name] = Change(matched, old.side(targets[name]), new.side(targets[name]))
    few = f"no tenant has {_LEAST_REQUESTS} requests at like load in both"
    return Comparison([] if changes else [few], changes)


def _loads(log: Log) -> Array:
    """In requests a second. A window is cut short at the ends of the log."""
    at = log.rows["at"]
    arrivals = at[log.where(is_request, np.arange(len(at)))]
    start, end = (at - _WINDOW_MS / 2).clip(min=at[0]), (at + _WINDOW_MS / 2).clip(max=at[-1])
    count = np.searchsorted(arrivals, end, "right") - np.searchsorted(arrivals, start)
    return (1000 * count / (end - start).clip(min=1000)).astype(np.float32)


def _differences(
    old: _Sample, new: _Sample, matched: float, loads: tuple[Array, Array]
) -> Iterator[str]:
    if shared := np.isin(old.log.rows["key"], new.log.rows["key"], assume_unique=True).sum():
        yield f"both have the same {counted(shared, 'line')}, so give each file only once"
    models = [sorted(each.log.count("model", each.index)) for each in (old, new)]
    if all(models) and models[0] != models[1]:
        yield "the model was {} and is now {}".format(*map(" and ".join, models))
    if matched < _LEAST_MATCHED:
        was, is_now = (np.median(load) for load in loads)
        yield (
            f"only {matched:.0%} of the requests came at a load that was seen before (the usual "
            f"one was {was:.3g} requests a second and is now {is_now:.3g})"
        )
    for column, name in (("input", "prompt"), ("output", "answer")):
        a, b = old.length(column), new.length(column)
        if a and b and max(a / b, b / a) > _LIKE_LENGTH:
            yield f"the mean {name} was {a:,.0f} tokens and is now {b:,.0f}"

"""A request log as columns, in which a line takes 68 bytes however long it was."""

import struct
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import inf, nan
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ascend_serving.config.sources.request_log import LoggedTarget, LogLine, Outcome, printable
from ascend_serving.errors import counted
from ascend_serving.scheduler.job import EVERYONE_ELSE

Array = NDArray[Any]
# Without keys, each `user` that a client sends is a tenant. Among so many, the small are pooled.
_MOST_TENANTS, _LEAST_REQUESTS, _NAMES_KEPT = 1000, 100, 50_000
# Times are in milliseconds, and NaN where there is none. `wait` is for the first token.
_COLUMNS = {
    "at": "d", "key": "q", "tenant": "q", "kind": "i", "input": "i", "output": "i",
    "prompt_tokens": "i", "cached_tokens": "i", "output_tokens": "i",
    "wait": "f", "tpot": "f", "ttft_ms": "f", "tpot_ms": "f", "attainment": "f",
}  # fmt: skip


class Kind(NamedTuple):
    """The fields of a line that take few values. A row stores only its combination's number."""

    outcome: Outcome
    has_token: bool
    background: bool
    unlisted: bool
    refusal: str | None
    waited_for: str | None
    model: str | None
    scheduler: str | None


@dataclass(frozen=True)
class Log:
    rows: Array  # by arrival
    kinds: list[Kind]
    tenants: dict[str, Array]  # the numbers of each one's rows, the busiest first

    def where(self, test: Callable[[Kind], object], index: Array) -> Array:
        return np.array([bool(test(kind)) for kind in self.kinds])[self.rows["kind"][index]]

    def count(self, field: str, index: Array) -> dict[str, int]:
        """The rows that have each value of a kind's field, the commonest first."""
        counts = Counter[str]()
        for kind, count in zip(self.kinds, np.bincount(self.rows["kind"][index]), strict=False):
            if count and (value := getattr(kind, field)):
                counts[printable(value)] += int(count)
        return dict(counts.most_common())


def read_columns(
    lines: Iterable[LogLine], fallback: LoggedTarget, warn: Callable[[str], None]
) -> Log:
    """`fallback` serves lines with no target."""
    data, pack = bytearray(), struct.Struct("=" + "".join(_COLUMNS.values())).pack
    kinds: dict[tuple[Any, ...], int] = {}
    names = Counter[str]()
    for line in lines:
        names[name := line.tenant or EVERYONE_ELSE] += 1
        if len(names) > _NAMES_KEPT:  # only names are forgotten: each row keeps its hash
            names = Counter(dict(names.most_common(_NAMES_KEPT // 10)))
        kind = (
            line.outcome, line.ttft_ms is not None, line.background, line.unlisted,
            line.refusal, line.waited_for, line.model, line.scheduler,
        )  # fmt: skip
        usage, target = line.billed(), line.target or fallback
        data += pack(
            line.timestamp, hash((line.timestamp, line.id, line.choice, name)), hash(name),
            kinds.setdefault(kind, len(kinds)), line.input_length or 0, line.output_length,
            usage.prompt_tokens, usage.cached_tokens, usage.output_tokens,
            *_times(line), target.ttft_ms or nan, target.tpot_ms or nan, target.attainment,
        )  # fmt: skip
    rows = _in_order(np.frombuffer(data, list(_COLUMNS.items())), warn)
    tenants = list(names)
    if len(names) > _MOST_TENANTS:
        tenants = [name for name, n in names.most_common(_MOST_TENANTS) if n >= _LEAST_REQUESTS]
        warn(f"it has over {_MOST_TENANTS:,} tenants, so all but the busiest count as *.")
    return Log(rows, [Kind(*kind) for kind in kinds], _by_tenant(rows["tenant"], tenants))


def _times(line: LogLine) -> tuple[float, float]:
    """For a client that left, the wait that it gave up on counts as if a token had ended it."""
    ttft, left = line.ttft_ms, line.cancelled_after_ms
    tpot = nan if line.tpot_ms is None else line.tpot_ms
    if ttft is None:
        return inf if left is None else left, nan
    if left is not None:
        tpot = max(line.tpot_ms or 0, (left - ttft) / max(1, line.output_length))
    return ttft, tpot


def _in_order(rows: Array, warn: Callable[[str], None]) -> Array:
    """While it is rotated, a log may hold a line twice, in two files."""
    order = np.unique(rows["key"], return_index=True)[1]
    if repeated := len(rows) - len(order):
        warn(f"left out {counted(repeated, 'line')} that it has twice.")
    order = order[np.argsort(rows["at"][order])]
    for name in _COLUMNS:  # in place, to need no second copy
        rows[name][: len(order)] = rows[name][order]
    return rows[: len(order)]


def _by_tenant(hashes: Array, names: list[str]) -> dict[str, Array]:
    codes, labels = {}, dict[str, int]()
    for name in (EVERYONE_ELSE, *names):
        codes[hash(name)] = labels.setdefault(printable(name), len(labels))
    column = np.fromiter((codes.get(each, 0) for each in hashes), np.int16, len(hashes))
    parts = np.split(np.argsort(column, kind="stable"), np.bincount(column).cumsum()[:-1])
    found = [(label, part) for label, part in zip(labels, parts, strict=False) if len(part)]
    return dict(sorted(found, key=lambda pair: (-len(pair[1]), pair[0])))

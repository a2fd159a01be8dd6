"""The figures of some of a log's requests. A request is a line: one choice of one prompt."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ascend_serving.config.sources.request_log import LoggedTarget, Outcome
from ascend_serving.planning.logs.columns import Array, Kind, Log

# No server would have answered these, and anyone can send them.
_NO_REQUESTS = ("invalid", "unauthorized")
_PERCENTILES = (50, 90, 99)


@dataclass(frozen=True, slots=True)
class Figures:
    requests: int
    scored: int
    met: int
    within_target: float | None
    outcomes: dict[str, int]
    ttft_ms: dict[str, float]
    tpot_ms: dict[str, float]
    worst_wait_ms: float | None
    refusals: dict[str, int]
    waited_for: dict[str, int]
    misses_waited_for: dict[str, int]
    hit_rate: float | None
    usage: dict[str, int]


def is_completed(kind: Kind) -> bool:
    return kind.outcome is Outcome.COMPLETED


def is_request(kind: Kind) -> bool:
    return kind.refusal not in _NO_REQUESTS


def is_foreground(kind: Kind) -> bool:
    return is_request(kind) and not kind.background


def judge(log: Log, index: Array, target: LoggedTarget | None = None) -> tuple[Array, Array]:
    """Which of these rows met their own target, or `target`, and which missed it.

    A request that was refused or failed is a miss. One whose client left is judged by what it had
    got by then, so it is neither if its first token was not yet due.
    """
    ttft, tpot = (
        np.float32(getattr(target, name) or np.nan) if target else log.rows[name][index]
        for name in ("ttft_ms", "tpot_ms")
    )
    has_target = ~(np.isnan(ttft) & np.isnan(tpot)) & log.where(is_foreground, index)
    is_late = (log.rows["wait"][index] > ttft) | (log.rows["tpot"][index] > tpot)
    is_lost = log.where(lambda kind: kind.outcome in (Outcome.REFUSED, Outcome.FAILED), index)
    missed = has_target & (is_late | is_lost)
    return has_target & ~missed & log.where(lambda kind: kind.has_token, index), missed


def usual_target(log: Log, index: Array) -> LoggedTarget | None:
    """A request may bring its own target, and a reload may change a tenant's."""
    index = index[np.logical_or(*judge(log, index))]
    if not len(index):
        return None
    middles: list[Any] = [
        np.partition(log.rows[name][index], len(index) // 2)[len(index) // 2]
        for name in ("ttft_ms", "tpot_ms", "attainment")
    ]
    ttft, tpot = (float(str(ms)) if np.isfinite(ms) else None for ms in middles[:2])
    return LoggedTarget(ttft, tpot, float(str(middles[2])))  # a float32's shortest spelling


def figures_of(log: Log, index: Array) -> Figures:
    rows, (met, missed) = log.rows, judge(log, index)
    hits, scored = int(met.sum()), int((met | missed).sum())
    waits = rows["wait"][index]
    worst = waits[np.isfinite(waits)].max(initial=-1)
    usage = {
        name: int(rows[name][index].sum())
        for name in ("prompt_tokens", "cached_tokens", "output_tokens")
    }
    prompts = usage["prompt_tokens"]
    return Figures(
        requests=len(index),
        scored=scored,
        met=hits,
        within_target=hits / scored if scored else None,
        outcomes={outcome.value: 0 for outcome in Outcome} | log.count("outcome", index),
        ttft_ms=_percentiles(waits[log.where(lambda kind: kind.has_token, index)]),
        tpot_ms=_percentiles(rows["tpot"][index[log.where(is_completed, index)]]),
        worst_wait_ms=round(float(worst), 2) if worst >= 0 else None,
        refusals=log.count("refusal", index),
        waited_for=log.count("waited_for", index),
        misses_waited_for=log.count("waited_for", index[missed]),
        hit_rate=usage["cached_tokens"] / prompts if prompts else None,
        usage=usage,
    )


def _percentiles(values: Array) -> dict[str, float]:
    values = values[~np.isnan(values)]
    found = np.percentile(values, _PERCENTILES) if len(values) else ()
    return {f"p{p}": round(float(ms), 2) for p, ms in zip(_PERCENTILES, found, strict=False)}

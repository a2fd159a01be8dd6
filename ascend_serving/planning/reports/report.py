"""A run's figures: the stored report."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, TypeAdapter, ValidationError

from ascend_serving.errors import UserError
from ascend_serving.planning.score import SHARE, Goal
from ascend_serving.traces.run import Outcome, Record, Run, hit_rate

FORMAT_VERSION = 1
_TIMELINE_REQUESTS = 40
_KV_POINTS = 400
_COMMONEST_ERRORS = 5
_LARGEST_CLASSES = 32


class Latency(BaseModel):
    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float
    percentiles: list[float]  # 0 to 100


class Span(BaseModel):
    arrival: float
    chunks: list[tuple[float, float]]
    first_token: float
    last_token: float


class ClassReport(BaseModel):
    """The requests of one tenant, or of one priority."""

    name: str
    requests: int
    completed: int
    rejected: int
    attainment: float | None
    output_tokens_per_s: float
    ttft_ms: Latency | None
    tpot_ms: Latency | None
    hit_rate: float | None
    target: str | None = None  # its TTFT and TPOT in ms, as "2000/50"


class Report(BaseModel):
    version: int = FORMAT_VERSION
    label: str
    source: str
    switches: dict[str, Any]
    rate: float | None  # None where everything was queued at once
    users: int | None = None  # of a closed loop, whose `rate` is the one that came about
    turns_per_min: float | None = None
    duration_s: float
    requests: int
    completed: int
    rejected: int
    cancelled: int
    errors: int
    error_messages: dict[str, int]
    requests_per_s: float
    output_tokens_per_s: float
    total_tokens_per_s: float
    ttft_ms: Latency | None
    tpot_ms: Latency | None
    itl_ms: Latency | None
    target_ttft_ms: float | None
    target_tpot_ms: float | None
    attainment: float | None
    tenants_differ: bool = False  # some are judged by a target of their own
    # The share within target of each tenant who gets less than its `slo.attainment`.
    short: dict[str, float] | None = None
    goodput_per_s: float | None
    kv_usage_mean: float | None
    kv_usage_peak: float | None
    kv_usage: list[tuple[float, float]]
    preemptions: int | None
    timeline: list[Span]
    cache: dict[str, float]
    classes: list[ClassReport]

    @property
    def is_met(self) -> bool:
        return (self.attainment or 0) >= SHARE if self.short is None else not self.short

    @property
    def load(self) -> float | None:
        return self.users or self.rate

    @property
    def unit(self) -> str:
        return "users" if self.users else "requests/s"


def make_report(run: Run, goal: Goal) -> Report:
    target = goal.target
    done = [record for record in run.records if record.outcome is Outcome.COMPLETED]
    # Background work waits by design, so its times stand only in its own class.
    timed = [record for record in done if not goal.is_background(record)] or done
    outcomes = Counter(record.outcome for record in run.records)
    errors = Counter(record.error for record in run.records if record.error)
    output = sum(record.output_tokens for record in done)
    usage = [share for _, share in run.kv_usage]
    attainment = _attainment(run.records, goal)
    judged = sum(goal.target_of(record) is not None for record in run.records)
    return Report(
        label=run.label,
        source=run.source,
        switches=run.switches,
        rate=_finite(run.rate),
        users=run.users,
        turns_per_min=run.users and 60 * len(done) / run.duration,
        duration_s=run.duration,
        requests=len(run.records),
        completed=len(done),
        rejected=outcomes[Outcome.REJECTED],
        cancelled=outcomes[Outcome.CANCELLED],
        errors=outcomes[Outcome.ERROR],
        error_messages=dict(errors.most_common(_COMMONEST_ERRORS)),
        requests_per_s=len(done) / run.duration,
        output_tokens_per_s=output / run.duration,
        total_tokens_per_s=(output + sum(record.prompt_tokens for record in done)) / run.duration,
        ttft_ms=_latency([record.ttft for record in timed]),
        tpot_ms=_latency([record.tpot for record in timed if record.output_tokens > 1]),
        itl_ms=_latency(np.concatenate([[], *(np.diff(record.token_times) for record in timed)])),
        target_ttft_ms=_finite(target.ttft * 1000),
        target_tpot_ms=_finite(target.tpot * 1000),
        attainment=attainment,
        tenants_differ=bool(goal.targets_of(run.records) - {target}),
        short=None if attainment is None else goal.score(run.records).short,
        goodput_per_s=None if attainment is None else attainment * judged / run.duration,
        kv_usage_mean=float(np.mean(usage)) if usage else None,
        kv_usage_peak=max(usage, default=None),
        kv_usage=run.kv_usage[:: 1 + len(usage) // _KV_POINTS],
        preemptions=run.preemptions,
        timeline=[_span(record) for record in done[len(done) // 2 :][:_TIMELINE_REQUESTS]],
        cache=run.cache,
        classes=_classes(run, goal),
    )


def _attainment(records: Sequence[Record], goal: Goal) -> float | None:
    return goal.score(records).attainment if goal.targets_of(records) else None


def _classes(run: Run, goal: Goal) -> list[ClassReport]:
    groups: dict[str, list[Record]] = {}
    for label in ("tenant", "priority"):
        by_value = defaultdict(list)
        for record in run.records:
            by_value[getattr(record, label)].append(record)
        rest = by_value.pop(None, [])
        largest = sorted(by_value, key=lambda value: -len(by_value[value]))[:_LARGEST_CLASSES]
        groups |= {f"{label} {value}": by_value[value] for value in sorted(largest)}
        if largest and rest:
            groups[f"no {label}"] = rest
    background = [record for record in run.records if goal.is_background(record)]
    if background and background not in groups.values():
        groups["background"] = background
    knows_hits = any(record.cached_tokens for record in run.records)

    def report(name: str, records: list[Record]) -> ClassReport:
        done = [record for record in records if record.outcome is Outcome.COMPLETED]
        targets = {f"{t.ttft * 1e3:g}/{t.tpot * 1e3:g}" for t in goal.targets_of(records)}
        return ClassReport(
            name=name,
            requests=len(records),
            completed=len(done),
            rejected=sum(record.outcome is Outcome.REJECTED for record in records),
            attainment=_attainment(records, goal),
            output_tokens_per_s=sum(record.output_tokens for record in done) / run.duration,
            ttft_ms=_latency([record.ttft for record in done]),
            tpot_ms=_latency([record.tpot for record in done if record.output_tokens > 1]),
            hit_rate=hit_rate(records) if knows_hits else None,
            target="several" if len(targets) > 1 else min(targets, default=None),
        )

    return [report(*group) for group in groups.items()]


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _latency(seconds: Any) -> Latency | None:
    if not len(seconds):
        return None
    p = np.percentile(np.asarray(seconds) * 1000, range(101)).round(3).tolist()
    mean = float(np.mean(seconds) * 1000)
    return Latency(mean=mean, p50=p[50], p90=p[90], p95=p[95], p99=p[99], max=p[100], percentiles=p)


def _span(record: Record) -> Span:
    first, last = record.token_times[0], record.token_times[-1]
    return Span(arrival=record.arrival, chunks=record.chunks, first_token=first, last_token=last)


def to_json(reports: Sequence[Report]) -> str:
    """One report is an object; several are a list."""
    dumped = [report.model_dump() for report in reports]
    return json.dumps(dumped[0] if len(dumped) == 1 else dumped)


def read_reports(path: Path) -> list[Report]:
    try:
        data = json.loads(path.read_bytes())
        reports = TypeAdapter(list[Report]).validate_python(
            data if isinstance(data, list) else [data]
        )
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, ValidationError, RecursionError):
        raise UserError(f"{path} is not a report. Write one with --output.") from None
    if any(report.version > FORMAT_VERSION for report in reports):
        raise UserError(f"{path} comes from a later release. Upgrade ascend-serving.")
    return reports

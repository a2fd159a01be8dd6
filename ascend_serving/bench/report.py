"""A run's figures: the stored report, and its table."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, TypeAdapter, ValidationError
from rich.table import Table
from rich.text import Text

from ascend_serving.bench.run import Outcome, Record, Run
from ascend_serving.errors import UserError
from ascend_serving.scheduler.job import Target

FORMAT_VERSION = 1
_TIMELINE_REQUESTS = 40
_KV_POINTS = 400
_COMMONEST_ERRORS = 5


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


class Report(BaseModel):
    version: int = FORMAT_VERSION
    label: str
    source: str
    switches: dict[str, Any]
    rate: float | None  # None where everything was queued at once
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
    goodput_per_s: float | None
    kv_usage_mean: float | None
    kv_usage_peak: float | None
    kv_usage: list[tuple[float, float]]
    preemptions: int | None
    timeline: list[Span]


def make_report(run: Run, target: Target) -> Report:
    done = [record for record in run.records if record.outcome is Outcome.COMPLETED]
    outcomes = Counter(record.outcome for record in run.records)
    errors = Counter(record.error for record in run.records if record.error)
    output = sum(record.output_tokens for record in done)
    usage = [share for _, share in run.kv_usage]
    attainment = run.attainment(target) if target != Target() else None
    return Report(
        label=run.label,
        source=run.source,
        switches=run.switches,
        rate=_finite(run.rate),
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
        ttft_ms=_latency([record.ttft for record in done]),
        tpot_ms=_latency([record.tpot for record in done if record.output_tokens > 1]),
        itl_ms=_latency(np.concatenate([[], *(np.diff(record.token_times) for record in done)])),
        target_ttft_ms=_finite(target.ttft * 1000),
        target_tpot_ms=_finite(target.tpot * 1000),
        attainment=attainment,
        goodput_per_s=None if attainment is None else attainment * len(run.records) / run.duration,
        kv_usage_mean=float(np.mean(usage)) if usage else None,
        kv_usage_peak=max(usage, default=None),
        kv_usage=run.kv_usage[:: 1 + len(usage) // _KV_POINTS],
        preemptions=run.preemptions,
        timeline=[_span(record) for record in done[len(done) // 2 :][:_TIMELINE_REQUESTS]],
    )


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


def figures(report: Report) -> dict[str, str]:
    def shown(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    def spread(latency: Latency | None) -> str:
        return f"{latency.p50:.0f} / {latency.p90:.0f} / {latency.p99:.0f}" if latency else "-"

    failed = (report.rejected, report.cancelled, report.errors)
    target = f"{shown(report.target_ttft_ms, 'g')} / {shown(report.target_tpot_ms, 'g')}"
    return {
        "arrivals/s": "at once" if report.rate is None else f"{report.rate:.2f}",
        "completed": f"{report.completed} of {report.requests}",
        "rejected / cancelled / errors": " / ".join(map(str, failed)),
        "requests/s": f"{report.requests_per_s:.2f}",
        "output tokens/s": f"{report.output_tokens_per_s:.1f}",
        "TTFT ms p50 / p90 / p99": spread(report.ttft_ms),
        "TPOT ms p50 / p90 / p99": spread(report.tpot_ms),
        "token gap ms p50 / p90 / p99": spread(report.itl_ms),
        "target ms TTFT / TPOT": target,
        "within target": shown(report.attainment, ".1%"),
        "worst wait s": shown(report.ttft_ms.max / 1000 if report.ttft_ms else None, ".1f"),
        "goodput requests/s": shown(report.goodput_per_s, ".2f"),
        "KV use mean / peak": (
            f"{shown(report.kv_usage_mean, '.0%')} / {shown(report.kv_usage_peak, '.0%')}"
        ),
        "preemptions": shown(report.preemptions, "d"),
    }


def as_table(report: Report) -> Table:
    # Text() keeps a server's or a user's words from being read as markup.
    table = Table(title=Text(report.label), caption=Text(report.source), show_header=False)
    switches = ", ".join(f"{name}={value}" for name, value in report.switches.items())
    rows = figures(report) | {"switches": switches or "not reported by this server"}
    for name, value in rows.items():
        table.add_row(name, Text(value))
    for message, count in report.error_messages.items():
        table.add_row(f"failed x{count}", Text(message))
    return table

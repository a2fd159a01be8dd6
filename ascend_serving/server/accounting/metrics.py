"""Our series on vLLM's /metrics."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, make_asgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp
from vllm.v1.metrics.prometheus import get_prometheus_registry

from ascend_serving.config.sources.request_log import Outcome, Usage
from ascend_serving.engine.compat.recording import COLLECT_FROM_PROCESSES
from ascend_serving.engine.launch.resolved import launch_of, summary_of
from ascend_serving.scheduler.admission.overload import Refusal
from ascend_serving.scheduler.admission.reason import Reason

PREFIX = "ascend_serving:"
# Each series, with its key in an engine's status and its help text.
_GAUGES = {
    "queued_tokens": ("queued_tokens", "Prompt tokens of the requests that have not started."),
    "overloaded": ("overloaded", "1 while the backlog is too long for max_ttft_ms to be kept."),
    "chunk_tokens": ("chunk_tokens", "Mean prefill tokens in the latest steps that had any."),
    "step_predicted_seconds": ("step_predicted_s", "Mean predicted time of the latest steps."),
    "step_actual_seconds": ("step_actual_s", "Mean actual time of the latest steps."),
    "new_token_ratio": ("new_token_ratio", "The part of possible output that is expected."),
    "pinned_tokens": ("pinned_tokens", "Cached tokens held by pins."),
    "retained_tokens": ("retained_tokens", "Cached tokens of sessions within their TTL."),
    "sessions_fit": ("sessions_fit", "Sessions like the recent ones that the KV cache holds."),
    "sessions_short_tokens": ("sessions_short_tokens", "More cache would let all sessions in."),
}
_TENANT_COUNTERS = {
    "requests_met": ("met", "Requests that ended within their target."),
    "requests_missed": ("missed", "Requests that ended outside their target, or were shed."),
    "requests_deferred": ("deferred", "Requests served late, behind those that could be on time."),
    "preemptions": ("preempted", "Requests preempted for memory, or displaced by urgent ones."),
    "device_seconds": ("device_seconds", "Predicted device time, without the steps' fixed cost."),
    "prompt_tokens": ("prompt_tokens", "Prompt tokens admitted."),
    "cached_tokens": ("cached_tokens", "Prompt tokens found in the prefix cache."),
    "evicted_tokens": ("evicted_tokens", "Cached tokens evicted."),
}

# The API processes count these themselves.
REQUESTS = Counter(PREFIX + "usage_requests", "Calls that have ended.", ["tenant", "outcome"])
REFUSALS = Counter(PREFIX + "usage_refusals", "Calls that were refused.", ["tenant", "reason"])
TOKENS = {
    kind: Counter(f"{PREFIX}usage_{kind}", "As in the calls' usage.", ["tenant", "outcome"])
    for kind in asdict(Usage())
}
LOG_LINES_DROPPED = Counter(PREFIX + "request_log_dropped", "Lines that the disk did not take.")
_RELOADS = Counter(PREFIX + "reloads", "Reloads of the keys and the launch file.", ["result"])
_RELOAD_FAILED = Gauge(
    PREFIX + "reload_failed", "1 if the last reload was refused.", multiprocess_mode="livemax"
)


def start_usage_of(tenants: Iterable[str]) -> None:
    """Prometheus sees no increase in a series' first sample, so these start at 0."""
    for tenant in tenants:
        for counter in (REQUESTS, *TOKENS.values()):
            for outcome in (Outcome.COMPLETED, Outcome.CANCELLED, Outcome.FAILED):
                counter.labels(tenant, outcome.value)
        REFUSALS.labels(tenant, "rate_limited")


def reloaded(ok: bool) -> None:
    _RELOADS.labels("ok" if ok else "failed").inc()
    _RELOAD_FAILED.set(not ok)


class EngineMetrics(Collector):
    """Reports the launch, and the engines' statuses as last read."""

    def __init__(self, vllm_config: Any) -> None:
        self.statuses: list[dict[str, Any]] = []
        self._config = vllm_config

    def register(self) -> None:
        REGISTRY.register(self)
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:  # several API processes: a registry apart
            COLLECT_FROM_PROCESSES.wrap(lambda original, it: [*original(it), *self.collect()])

    def collect(self) -> Iterator[Metric]:
        summary = summary_of(self._config) if launch_of(self._config) else {}
        labels = {name: str(value) for name, value in summary.items() if value is not None}
        info = GaugeMetricFamily(PREFIX + "launch_info", "The launch in force.", labels=[*labels])
        info.add_metric(list(labels.values()), 1)
        yield info

        engines = [(str(index), status) for index, status in enumerate(self.statuses)]
        for name, (key, text) in _GAUGES.items():
            gauge = GaugeMetricFamily(PREFIX + name, text, labels=["engine"])
            for engine, status in engines:
                gauge.add_metric([engine], status[key])
            yield gauge
        text = "Predicted device time spent on histories that had been evicted."
        recomputed = CounterMetricFamily(PREFIX + "recomputed_seconds", text, labels=["engine"])
        for engine, status in engines:
            recomputed.add_metric([engine], status["recomputed_s"])
        yield recomputed
        for name, (key, text) in _TENANT_COUNTERS.items():
            counter = CounterMetricFamily(PREFIX + name, text, labels=["engine", "tenant"])
            for engine, status in engines:
                for tenant, account in status["tenants"].items():
                    counter.add_metric([engine, tenant], account[key])
            yield counter

        by_reason = ["engine", "reason"]
        waiting = GaugeMetricFamily(PREFIX + "requests_waiting", "By reason.", labels=by_reason)
        rejected = CounterMetricFamily(PREFIX + "requests_rejected", "By reason.", labels=by_reason)
        for engine, status in engines:
            for reason in (reason.value for reason in Reason):
                waiting.add_metric([engine, reason], status["waiting"].get(reason, 0))
            for reason in (refusal.value for refusal in Refusal):
                rejected.add_metric([engine, reason], status["rejected"].get(reason, 0))
        yield from (waiting, rejected)


class _Totals(Collector):
    """All of the server's series, each summed over the tenants."""

    def __init__(self) -> None:
        self._whole = get_prometheus_registry()

    def collect(self) -> Iterator[Metric]:
        for metric in self._whole.collect():
            samples, metric.samples = metric.samples, []
            sums: defaultdict[tuple[str, frozenset[tuple[str, str]]], float] = defaultdict(float)
            for sample in samples:
                if "tenant" not in sample.labels:
                    metric.samples.append(sample)
                elif not sample.name.endswith("_created"):
                    others = frozenset(
                        pair for pair in sample.labels.items() if pair[0] != "tenant"
                    )
                    sums[sample.name, others] += sample.value
            for (name, labels), value in sums.items():
                metric.add_sample(name, dict(labels), value)
            yield metric


def app_of_totals() -> ASGIApp:
    registry = CollectorRegistry(auto_describe=True)
    registry.register(_Totals())
    return make_asgi_app(registry)

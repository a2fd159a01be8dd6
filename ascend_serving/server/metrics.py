"""Our series on vLLM's /metrics."""

import os
from collections.abc import Iterator
from typing import Any

from prometheus_client import REGISTRY, Counter, Gauge
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ascend_serving.engine.compat.recording import COLLECT_FROM_PROCESSES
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
    kind: Counter(
        f"{PREFIX}usage_{kind}_tokens",
        f"The {kind} tokens in the usage that clients got.",
        ["tenant", "outcome"],
    )
    for kind in ("prompt", "cached", "output")
}
LOG_LINES_DROPPED = Counter(PREFIX + "request_log_dropped", "Lines that the disk did not take.")
_RELOADS = Counter(PREFIX + "reloads", "Reloads of the keys and the launch file.", ["result"])
_RELOAD_FAILED = Gauge(
    PREFIX + "reload_failed", "1 if the last reload was refused.", multiprocess_mode="livemax"
)


def reloaded(ok: bool) -> None:
    _RELOADS.labels("ok" if ok else "failed").inc()
    _RELOAD_FAILED.set(not ok)


class EngineMetrics(Collector):
    """Reports the launch, and the engines' statuses as last read."""

    def __init__(self, summary: dict[str, Any]) -> None:
        self.statuses: list[dict[str, Any]] = []
        self.summary = summary

    def register(self) -> None:
        REGISTRY.register(self)
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:  # several API processes: a registry apart
            COLLECT_FROM_PROCESSES.wrap(lambda original, it: [*original(it), *self.collect()])

    def collect(self) -> Iterator[Metric]:
        labels = {name: str(value) for name, value in self.summary.items() if value is not None}
        info = GaugeMetricFamily(PREFIX + "launch_info", "The launch in force.", labels=[*labels])
        info.add_metric(list(labels.values()), 1)
        yield info

        engines = [(str(index), status) for index, status in enumerate(self.statuses)]
        for name, (key, text) in _GAUGES.items():
            gauge = GaugeMetricFamily(PREFIX + name, text, labels=["engine"])
            for engine, status in engines:
                gauge.add_metric([engine], status[key])
            yield gauge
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

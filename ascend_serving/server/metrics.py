"""Our series on vLLM's /metrics."""

from collections.abc import Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ascend_serving.scheduler.admission import Reason
from ascend_serving.scheduler.overload import Refusal


class EngineMetrics(Collector):
    """Reports the launch, and the engine's status as last read."""

    def __init__(self) -> None:
        self.summary: dict[str, Any] = {}
        self.status: dict[str, Any] | None = None

    def collect(self) -> Iterator[Metric]:
        labels = {name: str(value) for name, value in self.summary.items() if value is not None}
        info = GaugeMetricFamily(
            "ascend_serving:launch_info", "The launch in force.", labels=list(labels)
        )
        info.add_metric(list(labels.values()), 1)
        yield info
        if self.status is None:
            return

        waiting = GaugeMetricFamily(
            "ascend_serving:requests_waiting", "Waiting requests, by reason.", labels=["reason"]
        )
        for reason in [*(reason.value for reason in Reason), "input"]:
            waiting.add_metric([reason], self.status["waiting"].get(reason, 0))
        yield waiting
        yield GaugeMetricFamily(
            "ascend_serving:queued_tokens",
            "Prompt tokens of the requests that have not started.",
            self.status["queued_tokens"],
        )
        rejected = CounterMetricFamily(
            "ascend_serving:requests_rejected", "Requests turned away.", labels=["reason"]
        )
        for refusal in Refusal:
            rejected.add_metric([refusal.value], self.status["rejected"].get(refusal.value, 0))
        yield rejected

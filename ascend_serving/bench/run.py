"""What happened in one run, real or simulated. Times are seconds from its start."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from ascend_serving.bench.trace import Trace
from ascend_serving.scheduler.job import Target


class Outcome(str, Enum):
    COMPLETED = "completed"
    REJECTED = "rejected"
    CANCELLED = "cancelled"
    ERROR = "error"


@dataclass(slots=True)
class Record:
    arrival: float
    prompt_tokens: int
    tenant: str | None = None
    priority: int | None = None
    cached_tokens: int = 0
    outcome: Outcome = Outcome.CANCELLED
    output_tokens: int = 0
    token_times: list[float] = field(default_factory=list)
    # The start and end of each prefill chunk, which only a simulation sees.
    chunks: list[tuple[float, float]] = field(default_factory=list)
    error: str | None = None

    @classmethod
    def of(cls, trace: Trace, index: int) -> "Record":
        arrival, prompt = float(trace.arrivals[index]), int(trace.prompts[index])
        return cls(arrival, prompt, trace.label("tenant", index), trace.label("priority", index))

    @property
    def ttft(self) -> float:
        return self.token_times[0] - self.arrival

    @property
    def tpot(self) -> float:
        return (self.token_times[-1] - self.token_times[0]) / max(1, self.output_tokens - 1)

    def meets(self, target: Target) -> bool:
        """A request that failed, for any reason, is a miss."""
        done = self.outcome is Outcome.COMPLETED
        return done and self.ttft <= target.ttft and self.tpot <= target.tpot


@dataclass
class Run:
    label: str
    source: str  # how the figures were got
    rate: float
    records: list[Record]
    duration: float
    switches: dict[str, Any] = field(default_factory=dict)
    kv_usage: list[tuple[float, float]] = field(default_factory=list)
    preemptions: int | None = None
    # Any of hit_rate, pinned_tokens, retained_tokens and evicted_tokens.
    cache: dict[str, float] = field(default_factory=dict)

    def attainment(self, target: Target) -> float:
        return sum(record.meets(target) for record in self.records) / len(self.records)


def hit_rate(records: Sequence[Record]) -> float:
    """The part of the served prompt tokens that came from the prefix cache."""
    served = [record for record in records if record.token_times]
    return sum(r.cached_tokens for r in served) / max(1, sum(r.prompt_tokens for r in served))

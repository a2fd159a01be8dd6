"""What happened in one run, real or simulated. Times are seconds from its start."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from ascend_serving.scheduler.job import Target
from ascend_serving.traces.trace import Trace


class Outcome(str, Enum):
    COMPLETED = "completed"
    REJECTED = "rejected"
    CANCELLED = "cancelled"
    ERROR = "error"


@dataclass(slots=True)
class Record:
    arrival: float
    prompt_tokens: int
    answer_tokens: int  # of the whole answer; `output_tokens` is what came
    tenant: str | None = None
    priority: int | None = None
    background: bool = False
    row: int = 0  # in the trace
    lap: int = 0  # the times that a closed loop has sent this row before
    cached_tokens: int = 0
    outcome: Outcome = Outcome.CANCELLED
    output_tokens: int = 0
    token_times: list[float] = field(default_factory=list)
    # The start and end of each prefill chunk, which only a simulation sees.
    chunks: list[tuple[float, float]] = field(default_factory=list)
    error: str | None = None

    @classmethod
    def of(cls, trace: Trace, row: int) -> "Record":
        tenant, priority = trace.label("tenant", row), trace.label("priority", row)
        lengths = int(trace.prompts[row]), int(trace.outputs[row])
        background = bool(trace.label("background", row))
        return cls(float(trace.arrivals[row]), *lengths, tenant, priority, background, row)

    def prompt(self, trace: Trace, seed: int) -> list[int]:
        """No lap shares a prefix with another."""
        return trace.prompt_tokens(self.row, seed + (self.lap << 32))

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

    @property
    def has_failed(self) -> bool:
        return self.outcome in (Outcome.ERROR, Outcome.REJECTED)

    def wait(self, now: float) -> float:
        """For its first token, so far."""
        if self.token_times:
            return self.ttft
        return 0 if self.has_failed or now == math.inf else now - self.arrival

    def has_missed(self, target: Target, now: float) -> bool:
        if self.outcome is not Outcome.CANCELLED or now == math.inf:  # as it is until it ends
            return not self.meets(target)
        decoding = now - self.token_times[0] if self.token_times else 0
        return self.wait(now) > target.ttft or decoding > target.tpot * max(
            1, self.answer_tokens - 1
        )


@dataclass
class Run:
    label: str
    source: str  # how the figures were got
    rate: float
    records: list[Record]
    duration: float
    users: int | None = None  # of a closed loop, whose `rate` is the one that came about
    switches: dict[str, Any] = field(default_factory=dict)
    kv_usage: list[tuple[float, float]] = field(default_factory=list)
    preemptions: int | None = None
    # Any of hit_rate, pinned_tokens, retained_tokens and evicted_tokens.
    cache: dict[str, float] = field(default_factory=dict)


def hit_rate(records: Sequence[Record]) -> float:
    """The part of the served prompt tokens that came from the prefix cache."""
    served = [record for record in records if record.token_times]
    return sum(r.cached_tokens for r in served) / max(1, sum(r.prompt_tokens for r in served))

"""What the policy knows of a request."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Target:
    """Latency targets in seconds. Infinity means that there is none."""

    ttft: float = math.inf
    tpot: float = math.inf  # the mean gap between a request's tokens
    max_ttft: float = math.inf  # the longest wait for a request that has missed `ttft`


NO_TARGET = Target()
EVERYONE_ELSE = "*"


@dataclass(slots=True, eq=False)
class Job:
    """A request has tokens, and some are computed. Counts include the steps in flight."""

    id: str
    arrival: float
    # What must be computed before the next output: the prompt, and after a preemption the output.
    prefill: int
    # None where the client set no limit.
    max_tokens: int | None
    target: Target = NO_TARGET
    lora: int | None = None
    tenant: str = EVERYONE_ELSE
    urgency: float = 0  # higher goes first
    # The jobs of one API call, one for each prompt and sample, queue or are refused together.
    call: str | None = None
    call_size: int = 1

    admitted: bool = False  # it holds a seat and memory
    computed: int = 0  # before admission, the tokens last seen in the prefix cache
    generated: int = 0
    first_token_at: float | None = None
    late: bool = False  # it can no longer meet its first-token deadline
    promoted: bool = False  # it waited too long at its own urgency, and is never displaced

    @property
    def remaining(self) -> int:
        return self.prefill - self.computed

    @property
    def deadline(self) -> float:
        return self.arrival + self.target.ttft

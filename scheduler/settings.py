"""What the user asked of the policy, and what the engine allows."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum

from .job import EVERYONE_ELSE, NO_TARGET, Target


class PolicyName(str, Enum):
    FCFS = "fcfs"
    PRIORITY = "priority"
    WFQ = "wfq"


class OrderName(str, Enum):
    ARRIVAL = "arrival"
    DEADLINE = "deadline"
    SHORTEST = "shortest"
    PREFIX = "prefix"


@dataclass(frozen=True)
class QueueLimits:
    requests: float = math.inf
    tokens: float = math.inf
    wait: float = math.inf


@dataclass(frozen=True)
class Tenant:
    weight: float = 1
    max_running: float = math.inf
    max_queued: float = math.inf
    target: Target | None = None
    max_gap: float = math.inf
    urgency: float = 0  # of a request that names no priority
    max_urgency: float = 0  # where an API key names the tenant
    background: bool = False
    max_wait: float | None = None  # in place of the queue's
    tokens_per_minute: float = math.inf  # the server keeps this limit


_UNLISTED = Tenant()


@dataclass(frozen=True)
class Settings:
    step_tokens: int
    chunking: bool = True
    target: Target = NO_TARGET
    max_gap: float = math.inf
    order: OrderName = OrderName.ARRIVAL
    late_share: float = 0.1
    new_token_ratio: float | None = None  # None learns output lengths instead
    max_running: float = math.inf
    max_prefills: float = math.inf
    queue: QueueLimits = QueueLimits()
    policy: PolicyName = PolicyName.FCFS
    higher_first: bool = False
    preemption_threshold: float = 1
    tenants: Mapping[str, Tenant] = field(default_factory=dict)

    def label(self, name: str) -> str:
        """Unlisted names share one label, so that clients cannot grow what is kept by label."""
        return name if name in self.tenants else EVERYONE_ELSE

    def tenant(self, name: str) -> Tenant:
        return self.tenants.get(self.label(name), _UNLISTED)

    def target_of(self, name: str) -> Target:
        return self.tenant(name).target or self.target

    def urgency_of(self, name: str, priority: int) -> float:
        """vLLM cannot tell a priority of 0 from none, so both get the tenant's."""
        return (priority if self.higher_first else -priority) or self.tenant(name).urgency


NEED_RESTART = ("step_tokens", "chunking", "higher_first")


@dataclass(frozen=True)
class Engine:
    seats: int
    step_tokens: int
    max_length: int
    total_blocks: int
    # The most blocks that a sequence of this many tokens holds, over all kinds of layer.
    blocks_for: Callable[[int], int]
    # The fewest. One that was loaded has no room for drafts or a copy of its state yet.
    least_blocks_for: Callable[[int], int]
    # With speculation: each length of draft that it can run, and the most requests at that length.
    draft_lengths: Mapping[int, int] = field(default_factory=dict)
    graph_sizes: tuple[int, ...] = ()
    max_loras: float = math.inf
    min_chunk: int = 1  # a hybrid model that caches prefixes takes prompts in whole blocks
    preempts: bool = True  # a prefill node must not: its KV is promised to a decode node
    decode_node: bool = False
    has_connector: bool = False
    host_tier: bool = False  # that connector keeps blocks in host memory
    fetch_within: float = math.inf  # the seconds for which a remote prompt's KV is safe to fetch

    @property
    def decode_tokens(self) -> int:
        """The most that one decode takes of a step."""
        return 1 + max(self.draft_lengths, default=0)

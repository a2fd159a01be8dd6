"""What the user asked of the policy, and what the engine allows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from .job import NO_TARGET, Target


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


@dataclass(frozen=True)
class Engine:
    seats: int
    step_tokens: int
    max_length: int
    total_blocks: int
    # The blocks that a sequence of this many tokens holds, over all kinds of layer.
    blocks_for: Callable[[int], int]
    decode_tokens: int = 1  # more with speculative decoding
    graph_sizes: tuple[int, ...] = ()
    max_loras: float = math.inf

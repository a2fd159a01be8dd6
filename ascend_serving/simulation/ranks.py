"""A simulated server's data-parallel ranks, and how a request's rank is chosen."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ascend_serving.simulation.runner import Step

_STATS_EVERY = 0.1  # seconds between the loads that vLLM's coordinator publishes


@dataclass(eq=False)
class Rank:
    scheduler: Any
    inbox: deque[int] = field(default_factory=deque)  # which an engine reads between steps
    # As the API server last heard.
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0

    @property
    def load(self) -> float:
        unfinished = len(self.scheduler.requests) + len(self.inbox)
        requests = max(unfinished, self.waiting + self.running)
        return requests + 6 * self.waiting * max(0.0, self.kv_usage - 0.5)


@dataclass(eq=False)
class Group:
    """One rank, or all that share experts: each of their steps then waits for the slowest."""

    ranks: list[Rank]
    in_flight: deque[tuple[float, dict[Rank, Step]]] = field(default_factory=deque)  # by their ends
    free_at: float = 0
    is_waiting: bool = False  # for the oldest step in flight
    steps: int = 0  # as vLLM counts them towards its prefill interval
    idle_steps: int = 0  # in a row

    @property
    def has_work(self) -> bool:
        """Ranks in lock-step run dummy batches until they find that all are idle."""
        in_wave = self.steps > 0 and len(self.ranks) > 1
        return in_wave or any(rank.inbox or rank.scheduler.has_requests() for rank in self.ranks)


class Balancer:
    """Chooses as vLLM's API server does, by the loads alone."""

    def __init__(self, ranks: list[Rank]) -> None:
        self._ranks = deque(ranks)
        self._published = 0.0

    def choose(self, now: float) -> Rank:
        if now - self._published >= _STATS_EVERY and len(self._ranks) > 1:
            self._published = now
            for rank in self._ranks:
                rank.running, rank.waiting = rank.scheduler.get_request_counts()
                rank.kv_usage = rank.scheduler.kv_cache_manager.usage
        chosen = min(self._ranks, key=lambda rank: rank.load)
        chosen.waiting += 1
        self._ranks.rotate(-1)  # ties go to each rank in turn
        return chosen

"""A simulated server's data-parallel ranks, and how a request's rank is chosen."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ascend_serving.scheduler.ranks.affinity import Affinity
from ascend_serving.simulation.runner import Step
from ascend_serving.traces.run import Record
from ascend_serving.traces.trace import Trace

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
    """Chooses as the API server does: by history under our scheduler, and else by the loads."""

    def __init__(self, ranks: list[Rank], affinity: Affinity | None) -> None:
        self._ranks, self._in_turn, self._affinity = ranks, deque(ranks), affinity
        self._published = 0.0

    def choose(self, now: float, record: Record, trace: Trace) -> Rank:
        if now - self._published >= _STATS_EVERY and len(self._ranks) > 1:
            self._published = now
            for rank in self._ranks:
                rank.running, rank.waiting = rank.scheduler.get_request_counts()
                rank.kv_usage = rank.scheduler.kv_cache_manager.usage
        chosen = min(self._in_turn, key=lambda rank: rank.load)
        if self._affinity and trace.prefixes:
            ids = trace.prefixes[record.row][: record.prompt_tokens // trace.prefix_block]
            marks = [hash((id_, record.lap)) for id_ in ids]
            loads = [rank.waiting + rank.running for rank in self._ranks]
            if (place := self._affinity.choose(marks, record.prompt_tokens, loads)) is not None:
                chosen = self._ranks[place]
            self._affinity.sent(marks, self._ranks.index(chosen))
        chosen.waiting += 1
        self._in_turn.rotate(-1)  # ties go to each rank in turn
        return chosen

"""When each request is sent. A simulation and a replay drive the same clients."""

import heapq
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from ascend_serving.traces.run import Record, Run
from ascend_serving.traces.sessions import Sessions, Stage
from ascend_serving.traces.trace import Trace

_WAVES = 8  # in which the users join, so that their cold prompts do not all come at once
_MOMENT = 1e-3


class OpenLoop:
    """Each request comes at its own time, whatever has become of the others."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.sent = trace, 0
        self.records = [Record.of(trace, row) for row in range(len(trace))]

    @property
    def due(self) -> float:
        return self.records[self.sent].arrival if self.sent < len(self.records) else math.inf

    def send(self) -> int:
        """Returns the request's place in `records`."""
        self.sent += 1
        return self.sent - 1

    def ended(self, number: int, now: float) -> None:
        pass

    def result(self, now: float, **details: Any) -> Run:
        return Run(rate=self.trace.rate, records=self.records, duration=now, **details)


@dataclass
class _User:
    number: int
    stages: Iterator[tuple[Stage, int]]  # each with the pass over the sessions that it is in
    lap: int = 0
    threads: int = 0  # of its stage, that have not ended
    is_warm: bool = False


@dataclass(order=True)
class _Next:
    due: float
    order: int
    user: _User = field(compare=False)
    rows: deque[int] = field(compare=False)


class ClosedLoop:
    """Each user goes through sessions turn by turn, and starts in the middle of its first.

    `turns` are scored, from when every user has had one. The load goes on until they have ended.
    """

    def __init__(self, sessions: Sessions, users: int, turns: int, seed: int) -> None:
        self.trace, self.users, self.turns = sessions.trace, users, turns
        self.records: list[Record] = []
        self._sessions, self._wave = sessions, math.ceil(users / _WAVES)
        generator, lengths = np.random.default_rng(seed), list(map(len, sessions.scripts))
        # At any moment, a user is the likelier to be in a session the longer that is.
        deck = np.argsort(generator.exponential(size=len(lengths)) / lengths)
        generator.shuffle(deck[users:])
        self._deck, self._starts = deck.tolist(), generator.random(users).tolist()
        self._queue: list[_Next] = []
        self._in_flight: dict[int, _Next] = {}
        self._order = count()
        self._cold, self._unended = users, turns
        self._scored, self._began = range(0), 0.0
        for number in range(self._wave):
            self._join(number, 0.0)

    @property
    def scored(self) -> list[Record]:
        return self.records[self._scored.start : self._scored.stop]

    @property
    def has_ended(self) -> bool:
        return not self._unended

    @property
    def seconds(self) -> float:
        """The time in which the scored turns were sent."""
        return max(self.scored[-1].arrival - self._began, _MOMENT)

    @property
    def due(self) -> float:
        return self._queue[0].due if self._queue and self._unended else math.inf

    def send(self) -> int:
        turn = self._in_flight[len(self.records)] = heapq.heappop(self._queue)
        record = Record.of(self.trace, turn.rows.popleft())
        record.arrival, record.lap = turn.due, turn.user.lap
        self.records.append(record)
        return len(self.records) - 1

    def ended(self, number: int, now: float) -> None:
        turn = self._in_flight.pop(number)
        user = turn.user
        self._unended -= number in self._scored
        if not user.is_warm:
            user.is_warm, self._cold = True, self._cold - 1
            self._join(user.number + self._wave, now)
            if not self._cold:
                first = len(self.records)
                self._scored, self._began = range(first, first + self.turns), now
        if turn.rows:
            self._schedule(user, turn.rows, now)
        else:
            user.threads -= 1
            if not user.threads:
                self._next_stage(user, now)

    def result(self, now: float, **details: Any) -> Run:
        records, seconds = self.scored, self.seconds
        rate = len(records) / seconds
        return Run(rate=rate, records=records, duration=seconds, users=self.users, **details)

    def _join(self, number: int, now: float) -> None:
        if number < self.users:
            self._next_stage(_User(number, self._stages_of(number)), now)

    def _stages_of(self, user: int) -> Iterator[tuple[Stage, int]]:
        """Sessions are assigned in advance, so that every scheduler meets the same ones."""
        for place in count(user, self.users):
            lap, card = divmod(place, len(self._deck))
            script = self._sessions.scripts[self._deck[card]]
            start = int(self._starts[user] * len(script)) if place == user else 0
            yield from ((stage, lap) for stage in script[start:])

    def _next_stage(self, user: _User, now: float) -> None:
        stage, user.lap = next(user.stages)
        user.threads = len(stage)
        for thread in stage:
            self._schedule(user, deque(thread), now)

    def _schedule(self, user: _User, rows: deque[int], now: float) -> None:
        due = now + self._sessions.pauses[rows[0]] * user.is_warm
        heapq.heappush(self._queue, _Next(due, next(self._order), user, rows))


Clients = OpenLoop | ClosedLoop

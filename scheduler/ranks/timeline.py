"""A step takes as long as the slowest rank, so its time is put down to the largest rank's work."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ..cost.model import CostModel, Work, largest
from ..cost.timeline import Sample, Timeline

_TURNS_KEPT = 64  # more than any engine has in flight


class Timing(NamedTuple):
    """A rank's part in the last turn of the engine's loop."""

    launched: Work = Work()
    seconds: float = math.inf  # of the step that ended, if that had any work
    age: int = 0  # the turns since that step was launched


class SharedTimeline(Timeline):
    """While it does not hear from the other ranks, it learns from its own work alone."""

    def __init__(self, cost: CostModel) -> None:
        super().__init__(cost)
        self._steps: deque[Work] = deque(maxlen=_TURNS_KEPT)  # the largest work of each turn
        self._turn = 0
        self._launched_in: deque[int] = deque()  # the turn of each step in flight
        self._timing = Timing()

    @property
    def decodes(self) -> Work:
        """Those of the fullest rank, in the last step."""
        last = self._steps[-1] if self._steps else Work()
        return last._replace(prefill=0, pairs=0) if last.decodes else Work()

    def started(self, work: Work, now: float) -> float:
        self._launched_in.append(self._turn)
        self._timing = self._timing._replace(launched=work)
        predicted = super().started(work, now)
        # Prompts that a rank holds back wait for the others' decodes, even if it has none.
        others = self.decodes
        return max(predicted, self._cost.predict(others)) if others.tokens else predicted

    def finished(self, now: float, more_work: bool) -> None:
        age = self._turn - self._launched_in.popleft()
        if self._steps:
            work, _ = self._in_flight[0]
            if work.tokens and self._busy_since is not None:
                self._timing = self._timing._replace(seconds=now - self._busy_since, age=age)
            self._in_flight[0] = Work(), 0.0  # `hear` learns from it
        super().finished(now, more_work)

    def report(self) -> Timing:
        return self._timing

    def go_alone(self) -> None:
        self._steps.clear()
        self._timing = Timing()

    def hear(self, timings: Sequence[Timing]) -> None:
        self._steps.append(largest([timing.launched for timing in timings]))
        # A rank that ran a dummy batch before a step counts the rest of that batch too.
        ended = min(timings, key=lambda timing: timing.seconds)
        if ended.seconds < math.inf and ended.age < len(self._steps):
            work = self._steps[-1 - ended.age]
            self.samples.append(Sample(work, self._cost.predict(work), ended.seconds))
            self._cost.observe(work, ended.seconds)
        if self._launched_in and self._launched_in[-1] == self._turn:
            own, _ = self._in_flight[-1]
            self._in_flight[-1] = own, self._cost.predict(self._steps[-1])
        self._turn += 1
        self._timing = Timing()

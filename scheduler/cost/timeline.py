"""The steps that the device has been given and has not finished."""

from collections import deque
from dataclasses import dataclass

from .model import CostModel, Work

_SAMPLES_KEPT = 2048


@dataclass(frozen=True, slots=True)
class Sample:
    work: Work
    predicted: float
    seconds: float


class Timeline:
    """Times each step from the end of the one before, which also holds when steps overlap."""

    def __init__(self, cost: CostModel) -> None:
        self.samples: deque[Sample] = deque(maxlen=_SAMPLES_KEPT)
        self._cost = cost
        self._in_flight: deque[tuple[Work, float]] = deque()
        self._busy_since: float | None = None

    @property
    def decodes(self) -> Work:
        """Those of other engines that each step has to wait for."""
        return Work()

    @property
    def in_flight_time(self) -> float:
        return sum(predicted for _, predicted in self._in_flight)

    def next_start(self, now: float) -> float:
        if self._busy_since is None:
            return now
        return max(now, self._busy_since + self.in_flight_time)

    def started(self, work: Work, now: float) -> float:
        """Returns the step's predicted time."""
        predicted = self._cost.predict(work) if work.tokens else 0.0
        self._in_flight.append((work, predicted))
        if self._busy_since is None:
            self._busy_since = now
        return predicted

    def finished(self, now: float, more_work: bool) -> None:
        assert self._busy_since is not None
        work, predicted = self._in_flight.popleft()
        if work.tokens:
            self._cost.observe(work, now - self._busy_since)
            self.samples.append(Sample(work, predicted, now - self._busy_since))
        self._busy_since = now if self._in_flight or more_work else None

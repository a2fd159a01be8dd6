"""Whether a replica holds a rate for ever: repeat a trace until the answer is plain."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ascend_serving.bench.planning.arithmetic import Costs
from ascend_serving.bench.planning.coasting import quick_simulation
from ascend_serving.bench.planning.sample import quietest_point
from ascend_serving.bench.replica import Replica
from ascend_serving.bench.run import Outcome, Record
from ascend_serving.bench.trace import Trace
from ascend_serving.scheduler.job import Target

# The warm-up, and the distance between two looks at the run, as parts of a lap.
_WARM_UP, _LOOK_EVERY = 1 / 8, 1 / 32
_LEAST_WARM_UP, _LEAST_STRIDE = 64, 16
# A run that has not settled after this many laps, and this many requests, has failed.
_LAPS, _REQUESTS = 3, 1500
# A backlog that gains less than this part of a lap's tokens is taken as steady.
_STEADY = 0.005


@dataclass(frozen=True)
class Goal:
    target_of: Callable[[str], Target]  # by tenant
    share: float  # of the requests, which must meet their target
    max_wait: float = math.inf

    def target(self, record: Record) -> Target:
        return self.target_of(record.tenant or "")


@dataclass(frozen=True)
class Laps:
    """A warm-up, then a trace again and again, from the point where its queue is emptiest."""

    trace: Trace
    warm_up: int
    lap: int

    @classmethod
    def of(cls, trace: Trace, costs: Costs) -> "Laps":
        lap = len(trace)
        warm_up = max(_LEAST_WARM_UP * costs.ranks, int(lap * _WARM_UP))
        count = max(_LAPS * lap, _REQUESTS, _LAPS * warm_up)
        first = (quietest_point(trace, costs) - warm_up) % lap
        return cls(trace.repeated(count // lap + 2).window(first, count), warm_up, lap)

    def at_rate(self, rate: float) -> Trace:
        """The rate is a whole lap's, whichever part of one the run ends on."""
        arrivals = self.trace.arrivals
        return self.trace.at_rate(self.trace.rate * rate * float(arrivals[self.lap]) / self.lap)


@dataclass(frozen=True)
class Held:
    attainment: float
    worst_wait: float
    most_running: int  # on one rank


def holds(laps: Laps, rate: float, replica: Replica, goal: Goal, seed: int) -> Held | None:
    """None as soon as one lap has too many misses. Held once a lap has added no backlog."""
    trace = laps.at_rate(rate)
    simulation, schedulers = quick_simulation(trace, replica, seed)
    records, outputs = simulation.records, trace.outputs.tolist()
    stride = max(_LEAST_STRIDE, int(laps.lap * _LOOK_EVERY))
    looks = {*range(laps.warm_up + laps.lap, len(trace), stride)}
    looks.update(range(laps.warm_up, laps.warm_up + laps.lap, stride))
    most_running = 0
    with simulation.clock():
        for end in sorted(looks):
            while simulation.now < records[end].arrival and simulation.advance():
                most_running = max(most_running, *(len(each.running) for each in schedulers))
            start, now = end - laps.lap, simulation.now
            lap = range(max(start, laps.warm_up), end)
            missed = sum(_has_missed(records[i], outputs[i], goal, now) for i in lap)
            worst = max((_wait(record, now) for record in records[laps.warm_up : end]), default=0)
            if worst > goal.max_wait or 1 - missed / laps.lap < goal.share:
                return None
            if start >= laps.warm_up and _growth(records, outputs, goal, start, end) <= _STEADY:
                attainment = _attainment(records, goal, start, end)
                if attainment >= goal.share:
                    return Held(attainment, worst, most_running)
    return None


def survives(trace: Trace, replica: Replica, max_wait: float, seed: int) -> Held | None:
    """One pass over a burst, in which only the waits are judged."""
    simulation, schedulers = quick_simulation(trace, replica, seed)
    records, most_running, worst = simulation.records, 0, 0.0
    with simulation.clock():
        for record in records:
            while _first_token(record) == math.inf and record.outcome is Outcome.CANCELLED:
                if not simulation.advance() or _wait(record, simulation.now) > max_wait:
                    return None
                most_running = max(most_running, *(len(each.running) for each in schedulers))
            worst = max(worst, _wait(record, simulation.now))
    return Held(1, worst, most_running)


def overloaded(
    laps: Laps, rate: float, replica: Replica, goal: Goal, seed: int
) -> tuple[float, float]:
    """Over one lap: the share within target, and that of the prompt tokens left queued or shed."""
    trace = laps.at_rate(rate).window(0, laps.warm_up + laps.lap)
    simulation, _ = quick_simulation(trace, replica, seed)
    records = simulation.run().records
    lap = records[laps.warm_up :]

    def unserved(moment: float) -> int:
        return sum(r.prompt_tokens for r in records if r.arrival <= moment < _first_token(r))

    growth = unserved(lap[-1].arrival) - unserved(records[laps.warm_up - 1].arrival)
    return (
        sum(record.meets(goal.target(record)) for record in lap) / len(lap),
        float(np.clip(growth / sum(record.prompt_tokens for record in lap), 0, 1)),
    )


def _first_token(record: Record) -> float:
    """A request that is too long for the model never queues."""
    if record.token_times:
        return record.token_times[0]
    return record.arrival if record.outcome is Outcome.ERROR else math.inf


def _wait(record: Record, now: float) -> float:
    return (
        0 if record.outcome is Outcome.REJECTED else min(_first_token(record), now) - record.arrival
    )


def _has_missed(record: Record, output: int, goal: Goal, now: float) -> bool:
    target = goal.target(record)
    if record.outcome is not Outcome.CANCELLED:  # which a record is until it ends
        return not record.meets(target)
    decoding = now - _first_token(record)
    return _wait(record, now) > target.ttft or decoding > target.tpot * max(1, output - 1)


def _growth(
    records: Sequence[Record], outputs: Sequence[int], goal: Goal, start: int, end: int
) -> float:
    """Bursts fill and empty the queue within a lap, so compare the same point of two laps."""

    def backlog(count: int) -> tuple[int, int]:
        moment, overdue, unwritten = records[count].arrival, 0, 0
        for record, output in zip(records[:count], outputs, strict=False):
            if record.outcome is not Outcome.ERROR:
                written = bisect_right(record.token_times, moment)
                unwritten += output - written
                if not written and moment - record.arrival > goal.target(record).ttft:
                    overdue += record.prompt_tokens
        return overdue, unwritten

    lap = sum(record.prompt_tokens for record in records[start:end]), sum(outputs[start:end])
    return float(np.max(np.subtract(backlog(end), backlog(start)) / lap))


def _attainment(records: Sequence[Record], goal: Goal, start: int, end: int) -> float:
    """Once the run is steady, the requests that end within a lap are one copy of each."""
    since, until = records[start].arrival, records[end].arrival
    completed = [
        record
        for record in records[:end]
        if record.outcome is Outcome.COMPLETED and since < record.token_times[-1] <= until
    ]
    failed = sum(r.outcome in (Outcome.ERROR, Outcome.REJECTED) for r in records[start:end])
    met = sum(record.meets(goal.target(record)) for record in completed)
    return met / max(1, len(completed) + failed)

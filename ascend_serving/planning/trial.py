"""Whether a replica can hold a load for ever: a rate of requests, or a number of users."""

import functools
import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ascend_serving.planning import arithmetic
from ascend_serving.planning.arithmetic import Costs
from ascend_serving.planning.sample import Part, Sample, quietest_point, worst_burst
from ascend_serving.planning.score import Goal
from ascend_serving.scheduler.job import Target
from ascend_serving.simulation.coasting import Coasting
from ascend_serving.simulation.replica import Replica
from ascend_serving.traces.clients import ClosedLoop
from ascend_serving.traces.run import Outcome, Record
from ascend_serving.traces.sessions import Sessions
from ascend_serving.traces.trace import Trace

# The warm-up, and the distance between two looks at the run, as parts of a lap.
_WARM_UP, _LOOK_EVERY = 1 / 8, 1 / 32
_LEAST_WARM_UP, _LEAST_STRIDE = 64, 16
# A run that has not settled after this many laps, and this many requests, has failed.
_LAPS, _REQUESTS = 3, 1500
_MOST_LAPS = 10  # of a short trace
# A backlog that gains less than this part of a lap's tokens is taken as steady.
_STEADY = 0.005
# Long answers take many laps to settle. They may still gain the first, which is as close as a load
# is found, if that is under the second times what they gained in the lap before.
_SETTLING, _SLOWING = 0.02, 0.75
_PEAK_WINDOW = 10.0
# Closed loops vary much from seed to seed.
_SEEDS, _LEAST_TURNS_A_USER = 3, 4
_TYPICAL_TURNS, _LOOK_SECONDS = 2000, 10.0


class Held(NamedTuple):
    attainment: float
    worst_wait: float
    most_running: int  # on one rank
    rate: float  # requests a second
    records: Sequence[Record] = ()  # those that were scored


@dataclass(frozen=True)
class Arrivals:
    """A trace at its own times. Its load is a replica's mean rate over the whole trace."""

    sample: Sample
    costs: Costs
    unit = "requests/s"

    @property
    def trace(self) -> Trace:
        return self.sample.typical.trace

    def settable(self, load: float) -> float:
        return load

    def above(self, load: float, factor: float) -> float:
        return load * factor

    def guess(self, target: Target) -> float:
        queue = arithmetic.Queue(self.trace, self.costs, target.tpot, reuse=True)
        rate = queue.capacity(target.ttft, target.attainment)
        return rate / self.own_rate(self.sample.typical, 1)

    def holds(self, load: float, replica: Replica, goal: Goal, seed: int) -> Held | None:
        """The typical part must hold, lap after lap, and the worst burst must keep the bound."""
        replica = self._simulated(replica)
        held = self._laps_hold(load, replica, goal, seed)
        if not held or self.sample.is_whole:
            return held
        mean = self.own_rate(self.sample.whole, load) / self.sample.whole.factor
        burst = worst_burst(self.sample, self.costs, goal.target.tpot, mean)
        run = Coasting(burst.trace.at_rate(self.own_rate(burst, load)), replica, seed)
        moments = [record.arrival for record in run.records[::_LEAST_STRIDE]]
        most = held.most_running
        for running in _looks(run, [*moments, math.inf]):
            if (score := goal.score(run.records, run.now)).is_overdue:
                return None
            most = max(most, running)
        return held._replace(worst_wait=max(held.worst_wait, score.worst_wait), most_running=most)

    def overloaded(
        self, load: float, replica: Replica, goal: Goal, seed: int
    ) -> tuple[float, float]:
        """Over one lap: the share within target, and that of the prompt tokens queued or shed."""
        trace = self._laps(load).window(0, self._warm_up + len(self.trace))
        records = Coasting(trace, self._simulated(replica), seed).run().records
        lap = records[self._warm_up :]

        def unserved(moment: float) -> int:
            sent = (r for r in records if r.arrival <= moment and r.outcome is not Outcome.ERROR)
            return sum(r.prompt_tokens for r in sent if not bisect_right(r.token_times, moment))

        growth = unserved(lap[-1].arrival) - unserved(records[self._warm_up - 1].arrival)
        shed = np.clip(growth / sum(record.prompt_tokens for record in lap), 0, 1)
        return goal.score(lap).attainment, float(shed)

    def rule_of_thumb_seats(self, load: float, tpot: float) -> int:
        """Peak QPS times p99 output length, over a request's decode rate."""
        trace = self.trace.at_rate(self.own_rate(self.sample.typical, load))
        window = min(_PEAK_WINDOW, len(trace) / trace.rate)
        within = np.searchsorted(trace.arrivals, trace.arrivals + window) - np.arange(len(trace))
        seconds = np.percentile(trace.outputs, 99) * tpot
        return math.ceil(within.max() / window * seconds / self.costs.ranks)

    def own_rate(self, part: Part, load: float) -> float:
        """That of the simulated ranks, during this part."""
        return load * part.factor * self.costs.ranks / self.costs.profile.data_parallel_size

    def _simulated(self, replica: Replica) -> Replica:
        """One rank of a dense model stands for all."""
        profile = replica.profile.model_copy(update={"data_parallel_size": self.costs.ranks})
        return replace(replica, profile=profile)

    @property
    def _warm_up(self) -> int:
        return max(_LEAST_WARM_UP * self.costs.ranks, int(len(self.trace) * _WARM_UP))

    @functools.cached_property
    def _repeated(self) -> Trace:
        """A warm-up, then the trace again and again, from the point where its queue is emptiest."""
        lap = len(self.trace)
        total = max(_LAPS * lap, min(_REQUESTS, _MOST_LAPS * lap), _LAPS * self._warm_up)
        first = (quietest_point(self.trace, self.costs) - self._warm_up) % lap
        return self.trace.repeated(total // lap + 2).window(first, total)

    def _laps(self, load: float) -> Trace:
        """The rate is a whole lap's, whichever part of one the run ends on."""
        trace, lap = self._repeated, len(self.trace)
        rate = self.own_rate(self.sample.typical, load)
        return trace.at_rate(trace.rate * rate * float(trace.arrivals[lap]) / lap)

    def _laps_hold(self, load: float, replica: Replica, goal: Goal, seed: int) -> Held | None:
        """None as soon as one lap has too many misses. Held once a lap has added no backlog."""
        run = Coasting(self._laps(load), replica, seed)
        records, lap, first = run.records, len(self.trace), self._warm_up
        stride = max(_LEAST_STRIDE, int(lap * _LOOK_EVERY))
        ends = [*range(first, first + lap, stride), *range(first + lap, len(records), stride)]
        looks = _looks(run, [records[end].arrival for end in ends])
        for end, most in zip(ends, looks, strict=True):
            start, so_far = max(first, end - lap), goal.score(records[first:end], run.now)
            if so_far.is_overdue or not goal.score(records[start:][:lap], run.now).is_met:
                return None
            if end - lap >= first and _is_steady(records, goal, start, end):
                # Once the run is steady, the requests that end within a lap are one copy of each.
                since, until = records[start].arrival, records[end].arrival
                done = [r for r in records[:end] if r.outcome is Outcome.COMPLETED]
                ended = [record for record in done if since < record.token_times[-1] <= until]
                ended += [record for record in records[start:end] if record.has_failed]
                if (score := goal.score(ended)).is_met:
                    return Held(score.attainment, so_far.worst_wait, most, load, ended)
        return None


@dataclass(frozen=True)
class Users:
    """Sessions in a closed loop. Its load is the number of users."""

    sessions: Sessions
    costs: Costs
    turns: int  # that are scored, over all seeds
    unit = "users"

    @functools.cached_property
    def trace(self) -> Trace:
        return self.sessions.trace.picked(self.sessions.rows[:_TYPICAL_TURNS])

    def settable(self, load: float) -> float:
        return max(1, int(load))

    def above(self, load: float, factor: float) -> float:
        return math.ceil(load * factor)

    def guess(self, target: Target) -> float:
        """As many as keep the device half busy, and fit in the cache."""
        trace, profile = self.trace, self.costs.profile
        queue = arithmetic.Queue(trace, self.costs, target.tpot, reuse=True)
        pause = np.mean([self.sessions.pauses[row] for row in self.sessions.rows])
        cycle = pause + trace.outputs.mean() * min(1, target.tpot) / 2
        ranks = profile.data_parallel_size
        by_time = queue.saturation * cycle / 2 * ranks / self.costs.ranks
        return float(max(1, min(by_time, profile.kv_tokens * ranks / trace.prompts.mean())))

    def clients(self, load: float, seed: int) -> ClosedLoop:
        turns = max(self.turns // _SEEDS, _LEAST_TURNS_A_USER * int(load))
        return ClosedLoop(self.sessions, int(load), turns, seed)

    def seeded(self, load: float, seed: int) -> list[ClosedLoop]:
        return [self.clients(load, seed * _SEEDS + each) for each in range(_SEEDS)]

    def holds(self, load: float, replica: Replica, goal: Goal, seed: int) -> Held | None:
        """No queue can grow, since each user waits for its answer."""
        loops, most = self.seeded(load, seed), 0
        scored: list[Record] = []
        targets = [goal.target, *(each.target for each in goal.tenants.values())]
        allowed = (1 - min(each.attainment for each in targets if each)) * sum(
            loop.turns for loop in loops
        )
        for loop in loops:
            run = Coasting(loop, replica, seed)
            for running in _looks(run, count(step=_LOOK_SECONDS)):
                score = goal.score(so_far := scored + loop.scored, run.now)
                judged = sum(goal.target_of(record) is not None for record in so_far)
                if score.is_overdue or round((1 - score.attainment) * judged) > allowed + 1e-6:
                    return None
                most = max(most, running)
                if loop.has_ended:
                    break
            scored += loop.scored
        rate = len(scored) / sum(loop.seconds for loop in loops)
        held = Held(score.attainment, score.worst_wait, most, rate, scored)
        return held if score.is_met else None


Traffic = Arrivals | Users


def _looks(run: Coasting, moments: Iterable[float]) -> Iterator[int]:
    """Runs on to each moment, and gives the most requests that have run on one rank so far."""
    most = 0
    for moment in moments:
        with run.clock():
            while run.now < moment and run.advance():
                most = max(most, *(each.get_request_counts()[0] for each in run.schedulers))
        yield most


def _is_steady(records: Sequence[Record], goal: Goal, start: int, end: int) -> bool:
    """Bursts fill and empty the queue within a lap, so compare the same point of two laps."""

    def backlog(sent: int) -> NDArray[np.int64]:
        """Overdue prompts' tokens, and those unwritten of waiting answers and of running ones."""
        moment, overdue, unwritten = records[sent].arrival, 0, [0, 0]
        for record in records[:sent]:
            if record.outcome is not Outcome.ERROR:
                written = bisect_right(record.token_times, moment)
                unwritten[written > 0] += record.answer_tokens - written
                patience = (goal.target_of(record) or goal.target).ttft
                if not written and moment - record.arrival > patience:
                    overdue += record.prompt_tokens
        return np.array([overdue, *unwritten])

    sizes = [(r.prompt_tokens, r.answer_tokens, r.answer_tokens) for r in records[start:end]]
    lap, at_start, earlier = np.sum(sizes, axis=0), backlog(start), 2 * start - end
    overdue, waiting, running = (backlog(end) - at_start) / lap
    if max(overdue, waiting + running) <= _STEADY:
        return True
    if max(overdue, waiting) > _STEADY or running > _SETTLING or earlier < 0:
        return False
    return bool(running < _SLOWING * ((at_start - backlog(earlier)) / lap)[2])

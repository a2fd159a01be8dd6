"""The highest rate that meets a target, and whether it can be held for ever."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ascend_serving.bench.replica import Replica
from ascend_serving.bench.run import Outcome, Record, Run
from ascend_serving.bench.simulate import Simulation
from ascend_serving.bench.trace import Trace
from ascend_serving.scheduler.job import Target

_PRECISION = 1.01
_STRIDE = 1.3
_RANGE = 100
_LAPS = 3
# A queue that gains less than this part of a lap's work is taken as steady.
_STEADY = 0.005


def highest_rate(passes: Callable[[float], bool], guess: float) -> float:
    """Bracket from the guess, then bisect. 0 if nothing passes; at most 100 times the guess."""
    low, high = 0.0, math.inf
    rate, stride = guess, _STRIDE
    while high > low * _PRECISION and guess / _RANGE < rate < guess * _RANGE:
        if passes(rate):
            low = rate
        else:
            high = rate
        rate = low * stride if high == math.inf else math.sqrt(low * high) or high / stride
        stride *= _STRIDE
    return low


@dataclass(frozen=True)
class LongRun:
    """The trace run back to back, judged on its last lap."""

    run: Run
    attainment: float
    worst_wait: float
    # The part of the prompt tokens that the queue gained in the last lap, or that was shed.
    excess: float

    @property
    def holds(self) -> bool:
        return self.excess <= _STEADY


def long_run(trace: Trace, replica: Replica, target: Target, seed: int = 0) -> LongRun:
    run = Simulation(trace.repeated(_LAPS), replica, seed).run()
    lap = run.records[-len(trace) :]
    # Bursts fill and empty the queue within a lap, so compare the same point of two laps.
    before, end = run.records[-len(trace) - 1].arrival, lap[-1].arrival
    growth = _queued_tokens(run.records, end) - _queued_tokens(run.records, before)
    shed = sum(record.prompt_tokens for record in lap if record.outcome is Outcome.REJECTED)
    return LongRun(
        run,
        attainment=sum(record.meets(target) for record in lap) / len(lap),
        worst_wait=worst_wait(run),
        excess=max(0, growth + shed) / int(trace.prompts.sum()),
    )


def worst_wait(run: Run) -> float:
    return max((record.ttft for record in run.records if record.token_times), default=math.nan)


def _queued_tokens(records: list[Record], moment: float) -> int:
    return sum(
        record.prompt_tokens
        for record in records
        if record.token_times and record.arrival <= moment < record.token_times[0]
    )

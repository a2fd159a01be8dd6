"""Size a deployment: the rate that one replica holds for ever, and what follows from it."""

import math
from dataclasses import dataclass

import numpy as np

from ascend_serving.bench.capacity import LongRun, highest_rate, long_run
from ascend_serving.bench.replica import Replica
from ascend_serving.bench.run import Run
from ascend_serving.bench.trace import Trace
from ascend_serving.scheduler.cost.model import Work
from ascend_serving.scheduler.job import Target

_SEAT_STEP = 8
_PEAK_WINDOW = 10.0


@dataclass(frozen=True)
class Sizing:
    rate: float
    attainment: float
    worst_wait: float
    seats: int
    rule_of_thumb_seats: int


def size_replica(
    trace: Trace, replica: Replica, target: Target, share: float, seed: int
) -> Sizing | None:
    """None if no rate meets the target."""
    best: dict[float, LongRun] = {}

    def passes(rate: float) -> bool:
        result = long_run(trace.at_rate(rate), replica, target, seed)
        if met := result.holds and result.attainment >= share:
            best.clear()  # the search only ever passes at a higher rate
            best[rate] = result
        return met

    rate = highest_rate(passes, guess=_raw_rate(trace, replica) / 2)
    if not rate:
        return None
    result = best[rate]
    return Sizing(
        rate=rate,
        attainment=result.attainment,
        worst_wait=result.worst_wait,
        seats=min(
            math.ceil(_most_running(result.run) / _SEAT_STEP) * _SEAT_STEP,
            replica.config.scheduler_config.max_num_seqs,
        ),
        rule_of_thumb_seats=_rule_of_thumb(trace.at_rate(rate), target),
    )


def _raw_rate(trace: Trace, replica: Replica) -> float:
    """Requests a second if the device did nothing but prefill."""
    prompts = trace.prompts.tolist()
    return len(trace) / sum(replica.profile.seconds(Work().with_chunk(0, n)) for n in prompts)


def _most_running(run: Run) -> int:
    served = [record for record in run.records if record.token_times]
    events = [(record.chunks[0][0], 1) for record in served]
    events += [(record.token_times[-1], -1) for record in served]
    return int(np.cumsum([change for _, change in sorted(events)]).max())


def _rule_of_thumb(trace: Trace, target: Target) -> int:
    """Peak QPS times p99 output length, over a request's decode rate."""
    window = min(_PEAK_WINDOW, len(trace) / trace.rate)
    within = np.searchsorted(trace.arrivals, trace.arrivals + window) - np.arange(len(trace))
    return math.ceil(within.max() / window * np.percentile(trace.outputs, 99) * target.tpot)

"""The parts of a long trace that a plan simulates, each a run of requests with its own bursts.

The share within target comes from a typical part, and the worst wait from the worst burst. A rough
queue over the whole trace picks both, and corrects for how much easier or harder they are than it.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from ascend_serving.planning.arithmetic import Costs, Queue, device_seconds
from ascend_serving.profiles.profile import Profile
from ascend_serving.scheduler.job import Target
from ascend_serving.traces.trace import Trace

_LEAST_REQUESTS, _MOST_REQUESTS = 200, 1000
# The host's time to simulate a request and an output token, and that for one lap, in prompt tokens.
_REQUEST_COST, _OUTPUT_COST, _LAP_COST = 1500, 15, 2_800_000
# With this many blocks to a prompt, the half-empty last one wastes under 1% of the KV cache.
_LEAST_BLOCKS = 64
_HOUR = 3600
_CANDIDATES = 96
_MOST_CORRECTION = 2
_RARE = 0.1  # a tenant with much less than this share may be missing from a typical part
# Ours carries about the rate that arrival order would with this many times the TTFT.
LENIENT_TTFT = 3


@dataclass(frozen=True)
class Part:
    trace: Trace
    start: float  # seconds into the whole trace
    factor: float  # the rate at which to run it, over the mean rate of the whole trace


@dataclass(frozen=True)
class Sample:
    whole: Part
    typical: Part

    @property
    def is_whole(self) -> bool:
        return len(self.typical.trace) == len(self.whole.trace)


def sample_size(trace: Trace, ranks: int) -> int:
    """Ranks share the requests, and each needs enough of them to reach its usual batch."""
    cost = _REQUEST_COST + trace.prompts.mean() + _OUTPUT_COST * trace.outputs.mean()
    return int(np.clip(_LAP_COST / cost, _LEAST_REQUESTS, _MOST_REQUESTS) * math.sqrt(ranks))


def busiest_hour(trace: Trace, costs: Costs) -> Part:
    """Quiet nights must not make up for a peak at which every request is late."""
    if trace.arrivals[-1] <= _HOUR or len(trace) <= _MOST_REQUESTS:
        return Part(trace, 0.0, 1.0)
    ends = np.searchsorted(trace.arrivals, trace.arrivals + _HOUR)
    total = np.cumsum(np.append(0, np.add(*device_seconds(trace, costs))))
    first = int(np.argmax(total[ends] - total[:-1]))
    # The next request is taken too, so that an hour with one burst in it still lasts an hour.
    count = max(_MOST_REQUESTS, int(ends[first]) - first + 1)
    return _part_of(Part(trace, 0.0, 1.0), max(0, min(first, len(trace) - count)), count)


def _part_of(whole: Part, first: int, count: int) -> Part:
    trace = whole.trace.window(first, count)
    start = whole.start + float(whole.trace.arrivals[first])
    return Part(trace, start, whole.factor * trace.rate / whole.trace.rate)


def take_sample(whole: Part, costs: Costs, target: Target, size: int) -> Sample:
    if len(whole.trace) <= size:
        return Sample(whole, whole)
    tenants = Counter(whole.trace.labels.get("tenant", ())).most_common(round(1 / _RARE))

    def traits(part: Part) -> list[float]:
        queue = Queue(part.trace, costs, target.tpot)
        ttfts = target.ttft, target.ttft * LENIENT_TTFT
        rates = [queue.capacity(ttft, target.attainment) / part.factor for ttft in ttfts]
        own = Counter(part.trace.labels.get("tenant", ()))
        mix = [_RARE + own[name] / len(part.trace) for name, _ in tenants]
        return [*rates, float(part.trace.prompts.mean()), float(part.trace.outputs.mean()), *mix]

    firsts = np.unique(np.linspace(0, len(whole.trace) - size, _CANDIDATES).astype(int))
    parts = [_part_of(whole, first, size) for first in firsts.tolist()]
    parts = [part for part in parts if part.factor < math.inf] or [whole]
    errors = np.log([traits(part) for part in parts]) - np.log(traits(whole))
    best = int(np.argmin(np.square(errors).sum(axis=1)))
    return Sample(whole, _corrected(parts[best], math.exp(errors[best, :2].mean())))


def worst_burst(sample: Sample, costs: Costs, tpot: float, rate: float) -> Part:
    """The part in which the queue grows most, at this mean rate."""
    whole, size = sample.whole, len(sample.typical.trace)
    waits = Queue(whole.trace, costs, tpot).waits(rate * whole.factor)
    # Of a queue that takes more requests to build up, this is the steepest stretch.
    rises = np.concatenate([waits[:size], waits[size:] - waits[:-size]])
    worst = int(np.argmax(waits))
    if rises[worst] < rises.max() and waits[max(0, worst - size) : worst + 1].all():
        worst = int(np.argmax(rises))
    part = _part_of(whole, int(np.clip(worst - size * 7 // 8, 0, len(waits) - size)), size)
    if part.factor == math.inf:  # they all come at once, whatever the rate
        return part
    equal = Queue(part.trace, costs, tpot).rate_for_wait(float(waits.max()))
    return _corrected(part, max(1, equal / (rate * part.factor)))


def _corrected(part: Part, easier_by: float) -> Part:
    easier_by = min(_MOST_CORRECTION, max(1 / _MOST_CORRECTION, easier_by))
    return replace(part, factor=part.factor * easier_by)


def quietest_point(trace: Trace, costs: Costs) -> int:
    """Where a queue is emptiest if the trace is repeated: the most time has gone unused by then."""
    work = np.add(*device_seconds(trace, costs))
    before = np.cumsum(work) - work
    return int(np.argmin(before - trace.arrivals * trace.rate * work.mean()))


def with_large_blocks(profile: Profile, trace: Trace) -> Profile:
    """Most of the time for long prompts goes to vLLM's account of each small block."""
    size, most = profile.block_size, min(trace.prefix_block, trace.prompts.mean() / _LEAST_BLOCKS)
    while 2 * size <= most:
        size *= 2
    return profile.model_copy(update={"block_size": size})

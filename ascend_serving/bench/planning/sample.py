"""The part of a trace that a plan simulates: its busiest run of requests, with their bursts."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ascend_serving.bench.planning.arithmetic import device_seconds
from ascend_serving.bench.profile import Profile
from ascend_serving.bench.trace import Trace

_LEAST_REQUESTS, _MOST_REQUESTS = 200, 1000
# Simulating costs by the token, and an output token costs about as much as this many of a prompt.
_OUTPUT_WEIGHT = 20
_TOKENS = 3_000_000
# With this many blocks to a prompt, the half-empty last one wastes under 1% of the KV cache.
_LEAST_BLOCKS = 64


@dataclass(frozen=True)
class Sample:
    trace: Trace
    start: float  # seconds into the whole trace
    peak_factor: float  # its rate over that of the whole trace


def sample_size(trace: Trace) -> int:
    tokens = trace.prompts.mean() + _OUTPUT_WEIGHT * trace.outputs.mean()
    return int(np.clip(_TOKENS / tokens, _LEAST_REQUESTS, _MOST_REQUESTS))


def busiest_part(trace: Trace, profile: Profile, size: int) -> Sample:
    """The `size` requests in a row that bring the most work a second."""
    if len(trace) <= size:
        return Sample(trace, 0.0, 1.0)
    spans = trace.arrivals[size - 1 :] - trace.arrivals[: 1 - size]
    if not spans.all():  # the clock is too coarse to give that part a rate
        trace = trace.spread()
        spans = trace.arrivals[size - 1 :] - trace.arrivals[: 1 - size]
    total = np.cumsum(np.append(0, np.add(*device_seconds(trace, profile))))
    first = int(np.argmax((total[size:] - total[:-size]) / spans))
    part = trace.window(first, size)
    return Sample(part, float(trace.arrivals[first]), part.rate / trace.rate)


def quietest_point(trace: Trace, profile: Profile) -> int:
    """Where a queue is emptiest if the trace is repeated: the most time has gone unused by then."""
    work = np.add(*device_seconds(trace, profile))
    before = np.cumsum(work) - work
    return int(np.argmin(before - trace.arrivals * trace.rate * work.mean()))


def without_tenants(trace: Trace, left_out: Callable[[str], bool]) -> Trace:
    names = trace.labels.get("tenant") or [None] * len(trace)
    dropped = {name for name in set(names) if left_out(name or "")}
    kept = [index for index, name in enumerate(names) if name not in dropped]
    return replace(
        trace,
        arrivals=trace.arrivals[kept] - trace.arrivals[kept[:1]],
        prompts=trace.prompts[kept],
        outputs=trace.outputs[kept],
        prefixes=trace.prefixes and [trace.prefixes[index] for index in kept],
        labels={name: [values[index] for index in kept] for name, values in trace.labels.items()},
    )


def with_large_blocks(profile: Profile, trace: Trace) -> Profile:
    """Most of the time for long prompts goes to vLLM's account of each small block."""
    size, most = profile.block_size, min(trace.prefix_block, trace.prompts.mean() / _LEAST_BLOCKS)
    while 2 * size <= most:
        size *= 2
    return profile.model_copy(update={"block_size": size})

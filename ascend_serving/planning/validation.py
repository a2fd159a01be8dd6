"""How far a fitted profile is from the requests that its server has served."""

import argparse
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from ascend_serving.config.sources.request_log import HASH_BLOCK
from ascend_serving.profiles.profile import Profile
from ascend_serving.simulation.coasting import Coasting
from ascend_serving.simulation.replica import make_replica
from ascend_serving.traces.trace import Trace

_LEAST_REQUESTS = 10


def against_served(
    profile: Profile, line: argparse.Namespace, served: Sequence[dict[str, Any]]
) -> tuple[float | None, str]:
    """Simulates the requests again. Returns the larger error of the medians, and both in words."""
    if len(served) < _LEAST_REQUESTS:
        return None, "the server has answered too few requests to check this profile against."
    served = sorted(served, key=lambda request: request["arrival"])
    arrivals, prompts, outputs, cached = (
        np.array([request[key] for request in served])
        for key in ("arrival", "prompt_tokens", "output_tokens", "cached_tokens")
    )
    # One long prefix, which the first request brings, stands for all that was cached.
    prefixes = [list(range(tokens // HASH_BLOCK)) for tokens in cached.tolist()]
    trace = Trace(arrivals - arrivals[0], prompts, outputs, prefixes, HASH_BLOCK)
    line.max_model_len = int((prompts + outputs).max()) + 1
    records = Coasting(trace, make_replica(line, profile)).run().records
    errors, words = [], []
    for name in ("ttft", "tpot"):
        pairs = [
            (request[name], getattr(record, name))
            for request, record in zip(served, records, strict=True)
            if request[name] and record.token_times
        ]
        if pairs:
            real, simulated = map(statistics.median, zip(*pairs, strict=True))
            errors.append(abs(simulated / real - 1))
            words.append(
                f"a median {name.upper()} of {simulated * 1e3:,.0f} ms for {real * 1e3:,.0f}"
            )
    found = f"Simulated again, the server's last {len(served)} requests get {' and '.join(words)}."
    return round(min(1.0, max(errors, default=1.0)), 2), found

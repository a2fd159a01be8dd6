"""A launch line, and the baselines that it is simulated against."""

import argparse
import copy
from collections.abc import Iterable, Iterator

from ascend_serving.profiles.profile import Profile
from ascend_serving.simulation.replica import Replica, make_replica, policy_for, stock_line
from ascend_serving.traces.trace import Trace


def variants_of(
    line: argparse.Namespace,
    profile: Profile,
    trace: Trace,
    seats: int | None,
    baselines: Iterable[tuple[str, int | None]],
    label: str | None,
) -> Iterator[tuple[str, Replica, bool]]:
    """For each, a label, a replica, and whether its batches are static."""
    suffix, own = f", {seats} seats" if seats else "", copy.copy(line)
    own.max_num_seqs = seats or line.max_num_seqs
    replica = make_replica(own, profile)
    yield (label or replica.switches["scheduler"]) + suffix, replica, False
    for name, budget in baselines:
        stock = stock_line(own, budget)
        stock.enable_prefix_caching = replica.switches["prefix_caching"]
        stock.scheduling_policy = policy_for(trace)
        full_name = f"{name}:{budget}" if budget else name
        yield full_name + suffix, make_replica(stock, profile), name == "static"

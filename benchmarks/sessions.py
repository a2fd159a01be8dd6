"""Agents whose sessions outgrow the KV cache, against vLLM with the same memory, in simulation.

    python -m benchmarks.sessions TRACES [--only full,ranks,time] [--first-seed N]

Their capacity with a host tier is among the headline figures, in `benchmarks.capacity`.

This is the `agents` row of `benchmarks.capacity`, for 600 turns on each of three seeds, with the
default `max_wait_ms`. In each measure, vLLM has the better of its tuned line and its cache-aware
one. It takes about 20 minutes.

Our steps start more turns than vLLM's, so vLLM's own code takes longer in them. Where eight of the
200 sessions fit, vLLM has two requests running and looks at one more, while we weigh all that wait.
"""

import argparse
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ascend_serving.planning.tuner import Tuning, flags_of
from ascend_serving.planning.workers import run_all
from ascend_serving.simulation.coasting import Coasting
from ascend_serving.simulation.loop import Simulation
from ascend_serving.simulation.replica import Replica
from ascend_serving.traces.clients import ClosedLoop
from ascend_serving.traces.run import Run
from ascend_serving.traces.sessions import Sessions, Turn, trace_of_turns
from benchmarks.devices import changed
from benchmarks.kept import kept
from benchmarks.overload import timed_steps
from benchmarks.workloads import ROOM, Workload, load_agents

_SEEDS, _TURNS, _STEPS = 3, 600, 1500


class Served(NamedTuple):
    turns: float  # a minute
    on_target: float  # of those
    worst_wait: float
    refused: int


def runs_of(work: Workload, replica: Replica, users: int, seeds: range) -> list[Run]:
    loops = (ClosedLoop(work.sizing.traffic.sessions, users, _TURNS, seed) for seed in seeds)
    return [Coasting(loop, replica).run() for loop in loops]


def served(work: Workload, users: int, seeds: range, vllm: Tuning | None = None) -> Served:
    def measure(replica: Replica) -> Served:
        runs = runs_of(work, replica, users, seeds)
        records = [record for run in runs for record in run.records]
        turns = 60 * len(records) / sum(run.duration for run in runs)
        score, refused = work.sizing.goal.score(records), sum(r.has_failed for r in records)
        return Served(turns, turns * score.attainment, score.worst_wait, refused)

    if vllm:
        found = kept(
            (work.inputs, users, vllm, seeds, _TURNS),
            lambda: tuple(measure(work.sizing.tuner.replica(vllm))),
        )
    else:
        found = measure(work.ours(overload={}))  # with a server's own max_wait_ms
    found = Served(*found)
    print(
        f"{users} users, {f'vLLM with {flags_of(vllm)}' if vllm else 'ours'}: {found.turns:.1f} "
        f"turns a minute, {found.on_target:.1f} on target, worst wait {found.worst_wait:.0f} s, "
        f"{found.refused} refused",
        flush=True,
    )
    return found


def full(work: Workload, seeds: range) -> None:
    """vLLM has the better, in each measure, of its tuned line and its cache-aware one."""
    tuned, target, sizing = work.baseline(), work.target, work.sizing
    lines = [tuned.tuning, sizing.tuner.starts(sizing.traffic.trace, target.tpot, target.ttft)[0]]

    def stock(users: int) -> list[Served]:
        return run_all([partial(served, work, users, seeds, line) for line in lines])

    found = {(users := int(tuned.load)): stock(users)}
    while True:
        most, at = max((each.turns, users) for users in found for each in found[users])
        if max(found) >= at + 2:
            break
        found[users] = stock(users := users + 1)
    best = max(each.on_target for both in found.values() for each in both)
    loads = [2 * at, round(1.5 * at), at]
    all_ours = run_all([partial(served, work, users, seeds) for users in loads])
    for users, ours in zip(loads, all_ours, strict=True):
        wait = min(each.worst_wait for each in stock(users))
        print(
            f"{users} users, where vLLM peaks at {at}: {ours.turns / most:.2f}x its peak, "
            f"{ours.on_target / best:.2f}x its most on target, "
            f"{ours.worst_wait / wait:.2f}x its worst wait"
        )


def ranks(work: Workload, seeds: range) -> None:
    """The sessions fit once, but not on both ranks. One with room hits their whole history."""
    two, users = replace(work, profile=changed(work.profile, data_parallel_size=2)), 12

    def hits(replica: Replica) -> float:
        return runs_of(work, replica, users, seeds[:1])[0].cache["hit_rate"]

    replicas = two.ours(), two.vllm(2048), work.with_cache(ROOM).vllm(2048)
    ours, stock, history = run_all([partial(hits, replica) for replica in replicas])
    print(
        f"two ranks, {users} users: {ours / history:.0%} of the history hits, and under vLLM "
        f"{stock / history:.0%}"
    )


def time(work: Workload, seeds: range) -> None:
    """200 sessions of 100,000 tokens, in a cache that holds all of them and one that holds 8."""
    pauses, block = np.random.default_rng(seeds[0]).lognormal(2, 0.7, (200, 20)), 1024
    turns = (
        Turn(
            name, 0, pause, tokens, 50, True, range(name << 20, (name << 20) + tokens // block + 1)
        )
        for name, own in enumerate(pauses)
        for pause, tokens in zip(own, range(95_000, 105_000, 500), strict=True)
    )
    sessions = Sessions.of(trace_of_turns(turns, block), np.inf)

    def step(replica: Replica) -> float:
        loop = ClosedLoop(sessions, len(pauses), 10**6, seeds[0])
        simulation = Simulation(loop, replica)
        profile = simulation.profile
        with simulation.clock():
            simulation.profile = profile.scaled(0.01)  # to get the cold starts over with
            while not loop.scored and simulation.advance():
                pass
            simulation.profile = profile
            for _ in range(_STEPS):
                simulation.advance()
        return statistics.fmean(timed_steps(simulation, _STEPS))

    for room in (work.with_cache(30), work):
        ours, stock = step(room.ours()), step(room.vllm(2048))
        tokens = room.profile.kv_tokens
        print(
            f"{tokens:,} KV tokens: {ours / stock:.2f}x vLLM's {stock * 1e3:.2f} ms a step",
            flush=True,
        )


def main() -> None:
    sections = {section.__name__: section for section in (full, ranks, time)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default=",".join(sections))
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    work, first = load_agents(options.folder), options.first_seed
    for name in options.only.split(","):
        sections[name](work, range(first, first + _SEEDS))


if __name__ == "__main__":
    main()

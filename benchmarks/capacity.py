"""Every headline figure: the load that ours and vLLM at its best hold for ever, in simulation.

    python -m benchmarks.capacity TRACES [--quick | --only NAME,...] [--skip N]

docs/benchmarks.md says what goes into the folder TRACES.

Ours gets only the target, with the queue limits lifted. Mooncake logs arrivals in clumps about 3 s
apart, which are spread evenly. Agents run with their sub-agents, in a context of 128,000 tokens.
vLLM's results are kept in `results/`. The first run takes about an hour on two cores, mostly for
the agents. --quick runs only conv-32b and code-32b.
"""

import argparse
import statistics
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from ascend_serving.planning.reports.verdict import seconds
from ascend_serving.planning.sizing import Capacity
from ascend_serving.planning.trial import Users
from ascend_serving.planning.tuner import flags_of
from ascend_serving.planning.workers import run_all
from ascend_serving.scheduler.job import Target
from ascend_serving.simulation.coasting import Coasting
from benchmarks import devices
from benchmarks.kept import kept
from benchmarks.workloads import HOST, ROOM, Workload, load, load_agents, say

QUICK = "conv-32b,code-32b"
MEANS = {
    "with a fixed cost for prefill": ("conv-32b", "code-32b", "conv-experts"),
    "agents with room": ("agents-room", "agents-dense"),
    "with none": ("conv", "code", "mooncake"),
}
_MORE_USERS = 1.5


def workloads(folder: Path, skip: int) -> dict[str, Workload]:
    """The slowest first, so that the cores end together."""
    conv, code, mooncake = (load(folder, name, skip) for name in ("conv", "code", "mooncake"))
    agents = load_agents(folder)
    on_ranks = partial(replace, profile=devices.FOUR_RANKS, target=Target(3, 0.07))
    found = {
        "agents-room": agents.with_cache(ROOM),
        "agents-dense": replace(agents, profile=devices.DENSE_32B).with_cache(ROOM),
        "agents-host": agents.with_host(HOST),
        "agents": agents,
        "conv-ranks": on_ranks(conv),
        "code-ranks": on_ranks(code),
        "conv-32b": replace(conv, profile=devices.DENSE_32B),
        "code-32b": replace(code, profile=devices.DENSE_32B),
        "conv-experts": replace(conv, profile=devices.EXPERTS_30B),
        "conv": conv,
        "code": code,
        "mooncake": mooncake,
        "conv-99": replace(conv, share=0.99),
        "code-99": replace(code, share=0.99),
    }
    return {name: replace(work, name=name) for name, work in found.items()}


def compare(work: Workload) -> float | None:
    """Prints both capacities, and returns ours over vLLM's."""
    theirs, traffic = work.baseline(), work.sizing.traffic
    started, ours = time.process_time(), work.sizing.ours(theirs.load if theirs else 0)

    def words(found: Capacity | None) -> str:
        if not found:
            return "no load"
        return f"{found.load:.3g} {traffic.unit} (worst wait {seconds(found.held.worst_wait)})"

    ratio = (ours.load if ours else 0) / theirs.load if theirs else None
    tuned = f" with {flags_of(theirs.tuning)}" if theirs else ""
    say(work, f"vLLM{tuned}: {words(theirs)}")
    say(work, f"ours: {words(ours)}" + (f" = {ratio:.2f}x" if ratio else ""))
    if isinstance(traffic, Users) and theirs:
        for users in (round(theirs.load), round(theirs.load * _MORE_USERS)):
            stock = partial(turns, work, traffic, users, theirs)
            stock_words = kept((work.inputs, users, theirs.tuning), stock)
            say(work, f"{users} users: vLLM {stock_words}; ours {turns(work, traffic, users)}")
    say(work, f"took {time.process_time() - started:.0f} s of one core after vLLM's search")
    return ratio


def turns(work: Workload, traffic: Users, users: int, vllm: Capacity | None = None) -> str:
    replica = work.sizing.tuner.replica(vllm.tuning) if vllm else work.sizing.replica
    runs = [Coasting(loop, replica).run() for loop in traffic.seeded(users, 0)]
    score = work.sizing.goal.score(record for run in runs for record in run.records)
    mean = 60 * sum(len(run.records) for run in runs) / sum(run.duration for run in runs)
    each = ", ".join(f"{60 * run.rate:.1f}" for run in runs)
    return (
        f"{mean:.1f} turns a minute ({each}), {score.attainment:.0%} within target, worst wait "
        f"{seconds(score.worst_wait)}"
    )


def compare_all(works: Iterable[Workload]) -> dict[str, float | None]:
    named = {work.name: partial(compare, work) for work in works}
    return dict(zip(named, run_all(list(named.values())), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", help="names of workloads; by default, all")
    parser.add_argument("--quick", dest="only", action="store_const", const=QUICK)
    parser.add_argument("--skip", type=int, default=0, help="use a later part of each trace")
    options = parser.parse_args()
    works = workloads(options.folder, options.skip)
    names = options.only.split(",") if options.only else list(works)
    if unknown := set(names) - set(works):
        parser.error(f"no workload {', '.join(unknown)}. There are {', '.join(works)}")
    ratios = compare_all(works[name] for name in names)
    for title, members in MEANS.items():
        if all(found := [ratios.get(name) for name in members]):
            print(f"geometric mean, {title}: {statistics.geometric_mean(found):.2f}x")


if __name__ == "__main__":
    main()

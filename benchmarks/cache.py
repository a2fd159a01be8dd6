"""The prefix-cache figures in docs/benchmarks.md: simulated, against vLLM's scheduler and its LRU.

python -m benchmarks.cache TRACES [--only sessions,mooncake,others,partition,once]

The device is the fast 8B, with a budget of 2,048 and equal memory for both. `mooncake` runs the
whole trace. `sessions` has 256 named sessions of 8 turns, with enough one-off traffic to flush an
LRU cache between turns.
"""

import argparse
import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ascend_serving.planning.workers import run_all
from ascend_serving.simulation.loop import Simulation
from ascend_serving.traces.run import Run, hit_rate
from ascend_serving.traces.trace import Trace
from benchmarks.workloads import Workload, load, say

UNIT = 128  # tokens in a block of these workloads, and of the cache
BLOCKS = ("--block-size", str(UNIT))
BUDGET = 2048
_ids = count()


class Row(NamedTuple):
    arrival: float
    blocks: list[int]
    tenant: str
    session: str | None = None


def fresh(blocks: int) -> list[int]:
    return [next(_ids) for _ in range(blocks)]


def as_trace(rows: list[Row], output: int = 16) -> Trace:
    arrivals, blocks, tenants, names = map(list, zip(*sorted(rows), strict=True))
    prompts = np.array([UNIT * len(each) + 20 for each in blocks])
    labels = {"tenant": tenants, "session": names}
    return Trace(np.array(arrivals), prompts, np.full(len(rows), output), blocks, UNIT, labels)


def conversations(many: int, pause: float, named: bool, tenant: str) -> Iterator[Row]:
    """Eight turns on a system prompt of 1,024 tokens. Each adds 128 or 256."""
    generator, system = np.random.default_rng(0), fresh(8)
    for number in range(many):
        now, blocks = generator.uniform(0, pause), system
        for _ in range(8):
            blocks = blocks + fresh(generator.integers(1, 3))
            yield Row(now, blocks, tenant, str(number) if named else None)
            now += pause * generator.uniform(0.7, 1.3)


def one_offs(until: float, tokens_a_second: float) -> list[Row]:
    many = int(until * tokens_a_second / (16 * UNIT))
    return [Row(t, fresh(16), "other") for t in np.random.default_rng(1).uniform(0, until, many)]


def both(work: Workload, trace: Trace, kv_tokens: int) -> tuple[Run, Run]:
    work = work.with_cache(kv_tokens / work.profile.kv_tokens)
    stock, ours = work.vllm(BUDGET, *BLOCKS), work.ours(*BLOCKS, slo=False, chunk_size=BUDGET)
    return Simulation(trace, stock).run(), Simulation(trace, ours).run()


def sessions(work: Workload) -> None:
    rows = [*conversations(256, 60, True, "chat"), *one_offs(540, 467_000 / 40)]
    figures = []
    for run in both(work, as_trace(rows), 467_000):
        turns = [record for record in run.records if record.tenant == "chat"]
        prefill = sum(record.prompt_tokens - record.cached_tokens for record in turns)
        figures.append(np.array([prefill, statistics.median(record.ttft for record in turns)]))
    prefill, ttft = figures[1] / figures[0] - 1
    say(work, f"sessions: prefill tokens {prefill:+.0%}, median TTFT {ttft:+.0%}")


def compare_reuse(work: Workload, name: str, trace: Trace, kv_tokens: int) -> None:
    lru, ours = (hit_rate(run.records) for run in both(work, trace, kv_tokens))
    say(work, f"{name}, {kv_tokens:,} tokens: LRU {lru:.1%}, ours {ours:.1%} = {ours / lru:.2f}x")


def mooncake(work: Workload) -> None:
    # One card holds this rate. Short answers save steps, and change no prompt.
    trace = work.trace.at_rate(1).scaled(1, 0.02)
    for kv_tokens in (470_000, 3_000_000):
        compare_reuse(work, "the whole trace", trace, kv_tokens)


def others(work: Workload) -> None:
    generator = np.random.default_rng(2)
    documents = [fresh(generator.integers(4, 24)) for _ in range(400)]
    popularity = 1 / np.arange(1, 401)
    popular = generator.choice(400, 3000, p=popularity / popularity.sum())
    # Interest moves on through the documents, which suits LRU best.
    drifting = np.clip(np.arange(3000) / 7.5 + generator.normal(0, 15, 3000), 0, 399).astype(int)
    workloads = {
        name: [Row(i / 4, documents[pick] + fresh(1), "a") for i, pick in enumerate(picks)]
        for name, picks in (("popular documents", popular), ("drifting documents", drifting))
    }
    workloads["unnamed sessions"] = [*conversations(200, 30, False, "a"), *one_offs(270, 2000)]
    for name, rows in workloads.items():
        for kv_tokens in (60_000, 250_000):
            compare_reuse(work, name, as_trace(rows, output=2), kv_tokens)


def partition(work: Workload) -> None:
    quiet = list(conversations(64, 40, False, "quiet"))
    # The flood's prompts come twice, so that its blocks look worth keeping.
    loud = one_offs(360, 467_000 / 25)
    loud += [row._replace(arrival=row.arrival + 15) for row in loud]
    tenants = {"quiet": {"kv_share": 0.3}}
    lines = {
        "LRU": work.vllm(BUDGET, *BLOCKS),
        "partition": work.ours(
            *BLOCKS, slo=False, cache={"eviction": "partition"}, tenants=tenants
        ),
    }
    for name, replica in lines.items():
        runs = [Simulation(as_trace(rows, 2), replica).run() for rows in (quiet, quiet + loud)]
        alone, beside = (hit_rate([r for r in run.records if r.tenant == "quiet"]) for run in runs)
        say(work, f"{name}: a quiet tenant hits {alone:.1%} alone, {beside:.1%} beside a flood")


def once(work: Workload) -> None:
    trace = Trace(np.zeros(32), np.full(32, 8050), np.full(32, 8), [[1]] * 32, prefix_block=8000)
    for name, replica in (("vLLM", work.vllm(BUDGET)), ("ours", work.ours())):
        records = Simulation(trace, replica).run().records
        computed = sum(record.prompt_tokens - record.cached_tokens - 50 for record in records)
        say(work, f"32 requests with one prefix, {name}: computed {computed / 8000:.2f} times")


def main() -> None:
    sections = {s.__name__: s for s in (sessions, mooncake, others, partition, once)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default=",".join(sections))
    options = parser.parse_args()
    work = replace(load(options.folder, "mooncake", count=10**9), name="cache")
    run_all([partial(sections[name], work) for name in options.only.split(",")])


if __name__ == "__main__":
    main()

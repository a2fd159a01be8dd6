"""Speculation, and each side of a disaggregated pair, against vLLM's scheduler, in simulation.

python -m benchmarks.deployments TRACE_FOLDER [--only speculation,prefill_node,decode_node]
"""

import argparse
import json
import math
from dataclasses import replace
from itertools import product
from pathlib import Path

from ascend_serving.simulation.replica import Replica
from ascend_serving.scheduler.job import Target
from benchmarks.conditions import Condition, never_worse
from benchmarks.workloads import Workload, load, say

ACCEPTANCES, LONGEST_DRAFT = (0.4, 0.6, 0.85), 3
SHARE = 0.9
# Where the searches start: vLLM's rate, and ours as a multiple. A poor guess costs only time.
LIKELY = {"conv": (6.6, 1.08), "code": (0.52, 1.65)}


def drafting(work: Workload, length: int, acceptance: float) -> Workload:
    """Each draft token is accepted with this chance, if those before it were."""
    config = {
        "method": "mtp",
        "num_speculative_tokens": length,
        "synthetic_acceptance_rates": [acceptance ** (n + 1) for n in range(length)],
    }
    return replace(work, flags=("--speculative-config", json.dumps(config)) if length else ())


def as_node(work: Workload, role: str) -> Workload:
    config = {"kv_connector": "MooncakeConnectorV1", "kv_role": role}
    return replace(work, flags=("--kv-transfer-config", json.dumps(config)))


def compare(work: Workload, title: str, stock: dict[str, Replica], likely: tuple) -> float:
    """Ours against the best of these. Another is searched only if it beats the best so far."""
    name, best = "", 0.0
    for other, replica in stock.items():
        if not best or work.passes(replica, SHARE, best * 1.01):
            name, best = other, work.capacity(replica, SHARE, best * 1.01 or likely[0])
    ours = work.capacity(work.ours(), SHARE, best * likely[1])
    theirs = f"vLLM with {name} {work.describe(stock[name], best)}"
    say(work, f"{title}: {theirs}, ours {work.describe(work.ours(), ours)} = {ours / best:.2f}x")
    return ours / best


def speculation(folder: Path) -> None:
    lengths, budgets = (1, 2, 3, 0), (768, 512, 1024, 384, 1536)
    for acceptance in ACCEPTANCES:
        title, ratios = f"{acceptance:.0%} accepted", []
        for plain in (load(folder, name) for name in LIKELY):
            work = drafting(plain, LONGEST_DRAFT, acceptance)
            stock = {
                f"{length} drafts at {budget}": drafting(plain, length, acceptance).vllm(budget)
                for budget, length in product(budgets, lengths)
            }
            ratios.append(compare(work, title, stock, LIKELY[work.name]))

            light, rate = replace(work, trace=work.trace.window(0, 300)), work.guess / 5
            best = min(light.report(each, rate).tpot_ms.mean for each in [*stock.values()][:8])
            ours = light.report(light.ours(), rate).tpot_ms.mean
            say(work, f"{title}, at a light load: mean TPOT {ours / best:.2f}x vLLM's best")
        print(f"{title}, geometric mean: {math.sqrt(math.prod(ratios)):.2f}x", flush=True)


def node(work: Workload, title: str, budgets: tuple[int, ...], likely: tuple) -> None:
    compare(work, title, {f"a budget of {budget}": work.vllm(budget) for budget in budgets}, likely)
    loads = (0.5, 1, 1.5, 2)
    conditions = (Condition(f"{title} at {n}x", work, n * likely[0]) for n in loads)
    never_worse(f"{title}, {work.name}", conditions, show_all=True)


def prefill_node(folder: Path) -> None:
    for name, likely in {"code": (0.53, 1.75), "conv": (9.3, 1.1)}.items():
        work = as_node(load(folder, name), "kv_producer")
        node(work, "prefill node", (8192, 4096, 2048, 16384, 1024), likely)


def decode_node(folder: Path) -> None:
    work = replace(as_node(load(folder, "conv"), "kv_consumer"), target=Target(2, 0.035))
    node(work, "decode node", (2048,), (13.0, 1.04))


def main() -> None:
    sections = {each.__name__: each for each in (speculation, prefill_node, decode_node)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default=",".join(sections))
    options = parser.parse_args()
    for name in options.only.split(","):
        sections[name](options.folder)


if __name__ == "__main__":
    main()

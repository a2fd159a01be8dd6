"""Speculation, and each side of a disaggregated pair, against vLLM's scheduler, in simulation.

python -m benchmarks.deployments TRACES [--only speculation,nodes] [--accepted 0.6]

Ours may draft up to 3 tokens, and vLLM gets its best fixed length. Each draft token is accepted at
the given rate if those before it were. Each node is simulated alone, and a prefill node is held to
the TTFT only.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from ascend_serving.scheduler.job import Target
from benchmarks.capacity import compare_all
from benchmarks.conditions import Condition, never_worse
from benchmarks.workloads import Workload, load

ACCEPTANCES, LONGEST_DRAFT = (0.4, 0.6, 0.85), 3


def drafting(work: Workload, acceptance: float) -> Workload:
    """Each draft token is accepted with this chance, if those before it were."""
    config = {
        "method": "mtp",
        "num_speculative_tokens": LONGEST_DRAFT,
        "synthetic_acceptance_rates": [acceptance ** (n + 1) for n in range(LONGEST_DRAFT)],
    }
    name = f"{work.name}, {acceptance:.0%} accepted"
    return replace(work, name=name, flags=("--speculative-config", json.dumps(config)))


def as_node(work: Workload, role: str) -> Workload:
    config = {"kv_connector": "MooncakeConnectorV1", "kv_role": role}
    flags = ("--kv-transfer-config", json.dumps(config))
    return replace(work, name=f"{work.name}, {role}", flags=flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="speculation,nodes")
    parser.add_argument("--accepted", type=float, nargs="+", default=ACCEPTANCES)
    options = parser.parse_args()
    conv, code = (load(options.folder, name) for name in ("conv", "code"))
    if "speculation" in options.only:
        compare_all(drafting(work, rate) for rate in options.accepted for work in (conv, code))
    if "nodes" in options.only:
        nodes = [as_node(work, "kv_producer") for work in (conv, code)]
        nodes.append(as_node(replace(conv, target=Target(2, 0.035)), "kv_consumer"))
        compare_all(nodes)
        loads = [(node, n, n * node.baseline().load) for node in nodes for n in (0.5, 1, 1.5, 2)]
        never_worse("nodes", [Condition(f"{w.name} at {n}x", w, rate) for w, n, rate in loads])


if __name__ == "__main__":
    main()

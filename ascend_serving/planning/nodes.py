"""Prefill and decode nodes, planned end to end.

A client's first token comes from the decode node, so the two kinds of node split each TTFT. They
also split the misses that `slo.attainment` allows, and then their misses together stay within it.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from vllm.config import KVTransferConfig

from ascend_serving.errors import UserError
from ascend_serving.planning.answer import plan_of, search_ours
from ascend_serving.planning.launch_line import with_slos, with_transfer
from ascend_serving.planning.question import Question
from ascend_serving.planning.reports.nodes import Nodes
from ascend_serving.planning.reports.plans import Plan
from ascend_serving.planning.score import SHARE
from ascend_serving.planning.workers import run_all
from ascend_serving.profiles.profile import Profile
from ascend_serving.simulation.stand_ins import DECODE_NODE, PREFILL_NODE

_MOONCAKE, _EXTRA = "MooncakeConnectorV1", "kv_connector_extra_config"
_PORTS = {PREFILL_NODE: 30000, DECODE_NODE: 30100}
# A decode node's part of the TTFT is this many times a long prompt's transfer and first step:
# prompts come to it in batches, and it waits for the steps in flight.
_HANDOVERS, _LONG_PROMPT, _MOST_OF_TTFT = 5, 0.99, 0.5


def require_layout(prefill: Profile, decode: Profile, transfer: Any) -> None:
    uses_mooncake = not transfer or str(transfer.kv_connector).startswith("Mooncake")
    if uses_mooncake and prefill.tensor_parallel_size % decode.tensor_parallel_size:
        raise UserError(
            f"Mooncake needs the prefill nodes' -tp {prefill.tensor_parallel_size} to be a "
            f"multiple of the decode nodes' -tp {decode.tensor_parallel_size}. Change a profile, "
            "or name another connector in --kv-transfer-config."
        )


def plan_nodes(
    question: Question,
    together: Plan,
    config: dict[str, Any],
    pair: tuple[Profile, Profile],
    transfer: Any,
) -> Nodes:
    """`config` is what `together` was planned with, and `transfer` the user's connector, if any."""
    profiles = dict(zip((PREFILL_NODE, DECODE_NODE), pair, strict=True))
    prefills, decodes = (_as_node(question, role, profiles, transfer) for role in profiles)
    alone = decodes.sizing(pair[1], config).alone
    handover_ms = math.ceil(_HANDOVERS * np.quantile(alone.ttft, _LONG_PROMPT) * 100) * 10

    def part(role: str, slo: dict[str, Any]) -> dict[str, Any]:
        split = slo | {"attainment": round((1 + slo.get("attainment", SHARE)) / 2, 6)}
        ttft = float(slo["ttft_ms"])
        share = min(handover_ms / ttft, _MOST_OF_TTFT)
        for key in filter(slo.get, ("ttft_ms", "max_ttft_ms")):
            split[key] = round(float(slo[key]) * (share if role == DECODE_NODE else 1 - share), 3)
        return split

    plans, searches = [], list[Callable[[], dict[str, Any]]]()
    for node, role in ((prefills, PREFILL_NODE), (decodes, DECODE_NODE)):
        sizing = node.sizing(profiles[role], with_slos(config, partial(part, role)))
        plans.append(plan := plan_of(node, sizing))
        searches.append(dict if plan.out_of_reach else partial(search_ours, node, sizing, False))
    first, second = (replace(p, **found) for p, found in zip(plans, run_all(searches), strict=True))
    return Nodes(first, second, together)


def _as_node(question: Question, role: str, profiles: dict[str, Profile], given: Any) -> Question:
    usual = vars(KVTransferConfig())
    own = (
        {k: v for k, v in vars(given).items() if v != usual[k] and k != "engine_id"}
        if given
        else {}
    )
    keys: dict[str, Any] = {"kv_connector": _MOONCAKE} | own | {"kv_role": role}
    if keys["kv_connector"].startswith("Mooncake"):  # each node must know the other's layout
        layouts = {
            name: {"dp_size": each.data_parallel_size, "tp_size": each.tensor_parallel_size}
            for name, each in zip(("prefill", "decode"), profiles.values(), strict=True)
        }
        keys |= {"kv_port": _PORTS[role], _EXTRA: own.get(_EXTRA, {}) | layouts}
    line = copy.copy(question.line)
    line.kv_transfer_config, line.tensor_parallel_size = KVTransferConfig(**keys), None
    return replace(question, line=line, flags=with_transfer(question.flags, keys))

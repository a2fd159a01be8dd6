"""Resolve a launch line: refuse it, or derive everything that the engine needs."""

import math
from dataclasses import dataclass

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.graph import Graph, plan_graph
from ascend_serving.config.line import Line
from ascend_serving.config.notices import notices
from ascend_serving.config.rules import broken_rules, round_up
from ascend_serving.config.schema import OverloadKeys, SchedulerKeys, read_our_keys
from ascend_serving.config.toggle import Toggle, read_toggle
from ascend_serving.scheduler.job import Target
from ascend_serving.scheduler.settings import OrderName, QueueLimits, Settings

CHUNK_SIZE = 2048
CHUNK_SIZE_WITH_SLO = 8192
# The wait is the OpenAI client's own time-out. The tokens take about 1.5 GiB of host memory.
SERVER_QUEUE = QueueLimits(requests=16_384, tokens=32_000_000, wait=600.0)


@dataclass(frozen=True)
class Launch:
    policy: Settings | None  # None leaves the scheduler alone
    budget: int  # as documented; `policy.step_tokens` is what a step may hold
    seats: int
    prefix_caching: bool | None  # None leaves it to vLLM
    graph: Graph
    warnings: list[str]


def resolve(line: Line) -> Launch:
    config = read_our_keys(line.additional_config)
    toggle = read_toggle(line, config)
    problems = toggle.problems + (broken_rules(line, toggle) if toggle.ours else [])
    if line.scheduling_policy == "wfq" and not toggle.ours:
        problems.append("--scheduling-policy wfq needs our scheduler. Enable it, or use fcfs.")
    if problems:
        raise LaunchError(*problems)

    warnings = list(notices(line, config, toggle))
    documented = toggle.chunking and toggle.keys.constraints == "modelarts"
    prefix_caching = line.prefix_caching
    if documented and prefix_caching is None:
        prefix_caching = False
        warnings.append(
            "Prefix caching is turned off, since the documented rules exclude it with chunked "
            'prefill. "constraints": "engine" keeps it on.'
        )

    budget = line.budget or _derive_budget(line, toggle, documented)
    policy = _policy(line, toggle, budget) if toggle.ours else None
    step_tokens = policy.step_tokens if policy else budget
    seats = line.seats or min(line.default_seats, step_tokens)
    if policy:
        warnings += _policy_notices(toggle.keys, policy, seats, prefix_caching)
    graph = plan_graph(line, config, seats, step_tokens)
    return Launch(policy, budget, seats, prefix_caching, graph, warnings + graph.warnings)


def _chunk_size(keys: SchedulerKeys) -> int:
    return keys.chunk_size or (CHUNK_SIZE_WITH_SLO if keys.slo else CHUNK_SIZE)


def _derive_budget(line: Line, toggle: Toggle, documented: bool) -> int:
    if not toggle.ours:
        return line.default_budget
    if not toggle.chunking:
        return max(line.model.max_length, line.default_budget, line.seats or 0)
    if documented:
        return round_up(max(line.model.max_length, toggle.keys.chunk_size or 0, line.seats or 0))
    return max(_chunk_size(toggle.keys), line.seats or 0)


def _policy(line: Line, toggle: Toggle, budget: int) -> Settings:
    keys, slo = toggle.keys, toggle.keys.slo
    ratio = keys.admission.new_token_ratio
    return Settings(
        step_tokens=min(_chunk_size(keys), budget) if toggle.chunking else budget,
        chunking=toggle.chunking,
        target=Target(slo.ttft_ms / 1000, slo.tpot_ms / 1000) if slo else Target(),
        max_gap=slo.itl_ms / 1000 if slo and slo.itl_ms else math.inf,
        order=keys.order or (OrderName.DEADLINE if slo else OrderName.ARRIVAL),
        late_share=keys.overload.late_share,
        new_token_ratio=None if ratio == "auto" else ratio,
        max_running=keys.admission.max_running_requests or math.inf,
        max_prefills=keys.admission.prefill_max_requests or math.inf,
        queue=_queue_limits(keys.overload, SERVER_QUEUE if line.serves_http else QueueLimits()),
    )


def _queue_limits(keys: OverloadKeys, default: QueueLimits) -> QueueLimits:
    return QueueLimits(
        requests=keys.max_queued_requests or default.requests,
        tokens=keys.max_queued_tokens or default.tokens,
        wait=keys.max_wait_ms / 1000 if keys.max_wait_ms else default.wait,
    )


def _policy_notices(
    keys: SchedulerKeys, policy: Settings, seats: int, prefix_caching: bool | None
) -> list[str]:
    step = policy.step_tokens
    checks = {
        f"chunk_size {keys.chunk_size} is cut to --max-num-batched-tokens, {step}.": (
            policy.chunking and (keys.chunk_size or 0) > step
        ),
        f"A step has {step} tokens, so at most {step} of --max-num-seqs {seats} run.": seats > step,
        f"max_running_requests has no effect above --max-num-seqs, {seats}.": (
            (keys.admission.max_running_requests or 0) > seats
        ),
        '"order": "prefix" goes by arrival, since prefix caching is off.': (
            policy.order is OrderName.PREFIX and prefix_caching is False
        ),
    }
    return [notice for notice, applies in checks.items() if applies]

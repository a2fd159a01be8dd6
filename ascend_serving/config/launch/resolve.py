"""Resolve a launch line: refuse it, or derive everything that the engine needs."""

import math
from dataclasses import dataclass

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.launch.cache import CachePlan, cache_problems, plan_cache, sharing_of
from ascend_serving.config.launch.classes import (
    class_problems,
    has_slo,
    max_gap_of,
    policy_name,
    read_tenants,
    target_of,
)
from ascend_serving.config.launch.graph import Graph, plan_graph
from ascend_serving.config.launch.line import LaunchLine
from ascend_serving.config.launch.notices import notices
from ascend_serving.config.launch.scheduler_choice import SchedulerChoice, choose_scheduler
from ascend_serving.config.launch.swap import plan_swap
from ascend_serving.config.modelarts.retired import without_retired
from ascend_serving.config.modelarts.rules import broken_rules, round_up
from ascend_serving.config.schema import OverloadKeys, SchedulerKeys, read_our_keys
from ascend_serving.scheduler.settings import OrderName, QueueLimits, Settings

CHUNK_SIZE = 2048
CHUNK_SIZE_WITH_SLO = 8192
# Buffers for a hybrid model's block or a whole image, whose sizes only the workers learn.
INDIVISIBLE_TOKENS, MOST_INDIVISIBLE_TOKENS = 8192, 16_384
LARGE_BUFFER_TOKENS = 32_768
# A budget above this is a whole context, not a step that someone has tuned.
LARGEST_TUNED_STEP = 65_536
# The wait is the OpenAI client's own time-out. The tokens take about 1.5 GiB of host memory.
SERVER_QUEUE = QueueLimits(requests=16_384, tokens=32_000_000, wait=600.0)


@dataclass(frozen=True)
class Launch:
    policy: Settings | None  # None leaves the scheduler alone
    budget: int  # --max-num-batched-tokens as the user sees it; a step holds `policy.step_tokens`
    buffer_tokens: int  # vLLM's own max_num_batched_tokens, which sizes its buffers
    seats: int
    prefix_caching: bool | None  # None leaves it to vLLM
    graph: Graph
    swap_bytes: int
    cache: CachePlan | None  # None without our scheduler, or without prefix caching
    sharing: str  # who may hit a cached prompt, under either scheduler
    warnings: list[str]


def resolve(line: LaunchLine) -> Launch:
    config = read_our_keys(without_retired(line.additional_config))
    choice = choose_scheduler(line, config)
    problems = list(choice.problems)
    if choice.ours:
        problems += broken_rules(line, choice)
        problems += class_problems(line, choice.keys)
        problems += cache_problems(line, choice.keys, choice.documented)
    if line.scheduling_policy == "wfq" and not choice.ours:
        problems.append("--scheduling-policy wfq needs our scheduler. Enable it, or use fcfs.")
    if problems:
        raise LaunchError(*problems)

    warnings = list(notices(line, config, choice))
    prefix_caching = line.prefix_caching
    if choice.documented and prefix_caching is None:
        prefix_caching = False
        warnings.append(
            "Prefix caching is turned off, since the documented rules exclude it with chunked "
            "prefill. Every turn of a chat or an agent then computes its whole history again, "
            "which can take several times the prefill. If your stack supports both, set "
            '"constraints": "engine" in ascend_scheduler_config to keep it on.'
        )

    budget = line.budget or _derive_budget(line, choice)
    policy = _policy(line, choice, budget) if choice.ours else None
    step_tokens = policy.step_tokens if policy else budget
    seats = line.seats or min(line.default_seats, step_tokens)
    caches = line.caches_prefixes(prefix_caching)
    buffer_tokens = _buffer_tokens(line, step_tokens, seats, caches) if policy else budget
    if policy:
        warnings += _policy_notices(choice.keys, policy, budget, seats, prefix_caching)
    graph = plan_graph(line, config, seats, step_tokens)
    swap = plan_swap(line, choice.keys if policy else SchedulerKeys(), caches)
    cache = plan_cache(line, choice.keys, policy.tenants) if policy and caches else None
    warnings += swap.warnings + graph.warnings
    return Launch(
        policy,
        budget,
        buffer_tokens,
        seats,
        prefix_caching,
        graph,
        swap.host_bytes,
        cache,
        sharing_of(line, choice.keys),
        warnings,
    )


def _buffer_tokens(line: LaunchLine, step_tokens: int, seats: int, caches: bool) -> int:
    """Buffers come out of the KV cache's memory, so they hold a step and not the whole budget."""
    decodes = seats * line.decode_tokens
    tokens = max(step_tokens, min(decodes, line.budget or decodes))
    whole_blocks = line.model.hybrid and (caches or line.kv_connector)
    if whole_blocks or line.model.whole_images:
        return max(tokens, min(line.budget or INDIVISIBLE_TOKENS, MOST_INDIVISIBLE_TOKENS))
    return tokens


def _chunk_size(keys: SchedulerKeys, given_budget: int | None = None) -> int:
    if keys.chunk_size or not has_slo(keys):
        return keys.chunk_size or CHUNK_SIZE
    # A line that was tuned for vLLM gives its step as the budget, and the slo sizes steps within
    # that. A ModelArts line gives its whole context, which is too much to keep buffers for.
    if keys.constraints == "engine" and given_budget and given_budget <= LARGEST_TUNED_STEP:
        return given_budget
    return CHUNK_SIZE_WITH_SLO


def _derive_budget(line: LaunchLine, choice: SchedulerChoice) -> int:
    if not choice.ours:
        return line.default_budget
    if not choice.chunking:
        return max(line.model.max_length, line.default_budget, line.seats or 0)
    if choice.documented:
        return round_up(max(line.model.max_length, choice.keys.chunk_size or 0, line.seats or 0))
    return max(_chunk_size(choice.keys), line.seats or 0)


def _policy(line: LaunchLine, choice: SchedulerChoice, budget: int) -> Settings:
    keys, slo = choice.keys, choice.keys.slo
    ratio = keys.admission.new_token_ratio
    return Settings(
        step_tokens=min(_chunk_size(keys, line.budget), budget) if choice.chunking else budget,
        chunking=choice.chunking,
        target=target_of(slo),
        max_gap=max_gap_of(slo),
        order=keys.order or (OrderName.DEADLINE if has_slo(keys) else OrderName.ARRIVAL),
        late_share=keys.overload.late_share,
        new_token_ratio=None if ratio == "auto" else ratio,
        max_running=keys.admission.max_running_requests or math.inf,
        max_prefills=keys.admission.prefill_max_requests or math.inf,
        queue=_queue_limits(keys.overload, SERVER_QUEUE if line.serves_http else QueueLimits()),
        policy=policy_name(line, keys),
        higher_first=keys.priority_order == "higher_first",
        preemption_threshold=keys.preemption_threshold,
        tenants=read_tenants(line, keys),
    )


def _queue_limits(keys: OverloadKeys, default: QueueLimits) -> QueueLimits:
    return QueueLimits(
        requests=keys.max_queued_requests or default.requests,
        tokens=keys.max_queued_tokens or default.tokens,
        wait=keys.max_wait_ms / 1000 if keys.max_wait_ms else default.wait,
    )


def _policy_notices(
    keys: SchedulerKeys, policy: Settings, budget: int, seats: int, prefix_caching: bool | None
) -> list[str]:
    step = policy.step_tokens
    checks = {
        f"chunk_size {keys.chunk_size} is cut to --max-num-batched-tokens, {step}.": (
            policy.chunking and (keys.chunk_size or 0) > step
        ),
        f"A step holds at most {step} tokens, not --max-num-batched-tokens {budget}, since its "
        "buffers take memory from the KV cache. For longer steps, set chunk_size.": (
            keys.constraints == "engine"
            and has_slo(keys)
            and not keys.chunk_size
            and budget > max(step, LARGEST_TUNED_STEP)
        ),
        f"With chunking off, buffers are sized for a whole prompt of {step} tokens, which takes "
        "memory from the KV cache. Lower --max-model-len, or set "
        '"chunked_prefill_enabled": true.': (not policy.chunking and step > LARGE_BUFFER_TOKENS),
        f"A step has {step} tokens, so at most {step} of --max-num-seqs {seats} run.": seats > step,
        f"max_running_requests has no effect above --max-num-seqs, {seats}.": (
            (keys.admission.max_running_requests or 0) > seats
        ),
        '"order": "prefix" goes by arrival, since prefix caching is off.': (
            policy.order is OrderName.PREFIX and prefix_caching is False
        ),
    }
    return [notice for notice, applies in checks.items() if applies]

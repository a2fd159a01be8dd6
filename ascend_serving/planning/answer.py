"""From the searches to a plan for each: what a replica holds, or why it holds nothing."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ascend_serving.errors import counted
from ascend_serving.planning.launch_line import launch_line
from ascend_serving.planning.question import Question
from ascend_serving.planning.reports.plans import Plan, cards_of, parallelism
from ascend_serving.planning.reports.verdict import describe_target
from ascend_serving.planning.sizing import Sizing
from ascend_serving.planning.splits import MORE_CARDS
from ascend_serving.planning.trial import Arrivals
from ascend_serving.planning.workers import run_all
from ascend_serving.profiles.profile import Profile
from ascend_serving.scheduler.job import EVERYONE_ELSE


def plans_for(question: Question, sizings: Sequence[Sizing], in_detail: bool) -> list[Plan]:
    plans = [plan_of(question, sizing) for sizing in sizings]
    in_reach = [each for each, plan in zip(sizings, plans, strict=True) if not plan.out_of_reach]
    tasks = [(each.vllm, partial(search_ours, question, each, in_detail)) for each in in_reach]
    found = iter(run_all([task for both in tasks for task in both]))
    return [p if p.out_of_reach else replace(p, vllm=next(found), **next(found)) for p in plans]


def plan_of(question: Question, sizing: Sizing) -> Plan:
    """Before any search."""
    plan = Plan(sizing.traffic, sizing.goal, question.load, spare=question.spare)
    return replace(plan, out_of_reach=_out_of_reach(sizing))


def search_ours(question: Question, sizing: Sizing, in_detail: bool) -> dict[str, Any]:
    """Our part of a plan's fields."""
    if not (found := sizing.ours()):
        return {}
    line = launch_line(question.model, sizing.line, question.flags, found.profile, found.seats)
    details: dict[str, Any] = {"ours": found, "spread": sizing.spread(found), "launch_line": line}
    if isinstance(traffic := sizing.traffic, Arrivals):
        details["rule_of_thumb_seats"] = traffic.rule_of_thumb_seats(found.load, sizing.target.tpot)
        if question.load > found.load and in_detail:
            run = question.load, sizing.replica, sizing.goal, sizing.seed
            details["one_replica"] = traffic.overloaded(*run)
    elif in_detail:
        details["by_host_gib"] = sizing.by_host_gib(found)
    return details


def _out_of_reach(sizing: Sizing) -> str | None:
    trace, goal = sizing.traffic.trace, sizing.goal
    longest = sizing.replica.config.model_config.max_model_len
    if (fitting := (trace.prompts + trace.outputs <= longest).mean()) < sizing.target.attainment:
        return (
            f"{1 - fitting:.0%} of the requests are longer than {longest:,} tokens. Raise "
            "--max-model-len, or use a profile with a larger KV cache."
        )
    if not goal.targets_of(sizing.records):
        return "All of the requests are background work, which has no target."
    for label in dict.fromkeys(map(goal.label_of, sizing.records)):
        own = [r for r in sizing.records if goal.label_of(r) == label and goal.target_of(r)]
        if not (own and (target := goal.target_of(own[0]))):
            continue
        alone = sizing.alone.picked([record.row for record in own])
        if (reachable := alone.share_within(target)) < target.attainment:
            best = alone.best_target(target.attainment)
            whose = "" if label == EVERYONE_ELSE else f" of {label}"
            return (
                f"Even alone on {sizing.replica.profile.name}, only {reachable:.0%} of the requests"
                f"{whose} are within {describe_target(target.ttft * 1e3, target.tpot * 1e3)}. For "
                f"{target.attainment:.0%}, give more than "
                f"{describe_target(math.ceil(best.ttft * 1e3), math.ceil(best.tpot * 1e3))}."
            )
    return None


def with_more_cards(question: Question, sizing: Sizing, wider: Sequence[Profile] | None) -> str:
    """Whether a larger replica would meet a target that this one does not.

    `wider` are the model's estimates on more cards. With no model, only a bound can be given.
    """
    profile = sizing.replica.profile
    larger = [profile.shared_by(times) for times in MORE_CARDS] if wider is None else wider
    for each in larger:
        other = question.sizing(each, sizing.line.additional_config)
        if _out_of_reach(other) or not (found := other.ours()):
            continue
        cards = f"{counted(cards_of(each), 'card')} for each replica ({parallelism(each)})"
        if wider is None:
            return (
                f"More cards may meet it: {cards} would, if they shared the work perfectly. To "
                "find out, plan with --model and --card."
            )
        holds = plan_of(question, other).amount(found.load)
        return f"More cards would meet it: with {cards}, a replica holds {holds}."
    most = max(map(cards_of, [profile, *larger]))
    fixed = f" Any step with prefill takes {profile.prefill_floor_ms:.0f} ms."
    return f"More cards for each replica, up to {most}, would not meet it." + fixed * (
        profile.prefill_floor_ms > sizing.target.ttft * 1e3 / 2
    )

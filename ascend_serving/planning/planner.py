"""The three kinds of plan: targets on profiles, splits of some cards, and separate nodes."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

from ascend_serving.errors import UserError
from ascend_serving.planning.answer import plans_for, with_more_cards
from ascend_serving.planning.launch_line import with_transfer
from ascend_serving.planning.nodes import plan_nodes, require_layout
from ascend_serving.planning.question import Question
from ascend_serving.planning.reports import outline
from ascend_serving.planning.reports.plans import Plan, Splits, cards_of
from ascend_serving.planning.splits import wider_profiles
from ascend_serving.profiles.estimate.card import Card
from ascend_serving.profiles.profile import Profile


class Answer(NamedTuple):
    plans: list[Plan]
    sections: list[outline.Section]
    is_met: bool
    more: dict[str, Any]  # for the JSON


@dataclass(frozen=True)
class Planner:
    question: Question
    profiles: Sequence[Profile]
    card: Card | None  # that the profiles were estimated for
    warn: Callable[[str], None]

    def targets(self) -> Answer:
        configs = self.question.configs(self.profiles, sweep=True)
        plans, each = self._plans(configs, in_detail=True), len(configs)
        # Of a sweep, only each profile's middle target is told in full.
        for place, profile in zip(range(each // 2, len(plans), each), self.profiles, strict=True):
            plans[place] = self._with_more_cards(plans[place], profile, configs[each // 2])
        is_met = all(any(p.ours for p in plans[i:][:each]) for i in range(0, len(plans), each))
        return Answer(plans, list(outline.of_plans(plans, plans[each // 2 :: each])), is_met, {})

    def splits(self, cards: int) -> Answer:
        if cards_of(largest := max(self.profiles, key=cards_of)) > cards:
            raise UserError(
                f"One replica of {largest.name} takes {cards_of(largest)} cards. Raise --cards, "
                "or leave that profile out."
            )
        configs = self.question.configs(self.profiles, sweep=False)
        plans = self._plans(configs, in_detail=False)
        if not (is_met := any(plan.ours for plan in plans)):
            widest = max(self.profiles, key=lambda profile: profile.tensor_parallel_size)
            place = self.profiles.index(widest)
            plans.insert(0, self._with_more_cards(plans.pop(place), widest, configs[0]))
        splits = Splits(cards, plans)
        return Answer(plans, list(outline.of_splits(splits)), is_met, {"splits": splits.as_json()})

    def nodes(self, decode: Profile | None) -> Answer:
        line = copy.copy(self.question.line)
        transfer, line.kv_transfer_config = line.kv_transfer_config, None
        pair = self.profiles[0], decode or self.profiles[0]
        require_layout(*pair, transfer)
        question = replace(self.question, line=line, flags=with_transfer(self.question.flags, None))
        (config,) = question.configs(self.profiles, sweep=False)
        (together,) = replace(self, question=question)._plans([config], in_detail=False)
        nodes = plan_nodes(question, together, config, pair, transfer)
        is_met, more = bool(nodes.cards or together.ours), {"nodes": nodes.as_json()}
        return Answer([together], list(outline.of_nodes(nodes)), is_met, more)

    def _plans(self, configs: list[dict[str, Any]], in_detail: bool) -> list[Plan]:
        sizings = [self.question.sizing(*each) for each in product(self.profiles, configs)]
        for warning in dict.fromkeys(w for sizing in sizings for w in sizing.replica.warnings):
            self.warn(warning)
        plans = plans_for(self.question, sizings, in_detail)
        for reason in dict.fromkeys(plan.out_of_reach for plan in plans if plan.out_of_reach):
            self.warn(f"the device cannot meet the target. {reason}")
        return plans

    def _with_more_cards(self, plan: Plan, profile: Profile, config: dict[str, Any]) -> Plan:
        if plan.ours or plan.vllm:
            return plan
        question, trace = self.question, plan.traffic.trace
        wider = (
            None
            if not self.card
            else wider_profiles(question.model, self.card, profile, question.line, trace)
        )
        sizing = question.sizing(profile, config)
        return replace(plan, more_cards=with_more_cards(question, sizing, wider))

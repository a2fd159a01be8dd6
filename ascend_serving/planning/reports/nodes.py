"""What `plan` found for prefill and decode nodes, beside replicas that do both."""

from dataclasses import dataclass
from typing import Any

from ascend_serving.errors import counted
from ascend_serving.planning.reports.plans import Plan, cards_of
from ascend_serving.planning.sizing import Capacity


@dataclass(frozen=True)
class Nodes:
    prefill: Plan
    decode: Plan
    together: Plan

    @property
    def sides(self) -> dict[str, Plan]:
        return {"prefill node": self.prefill, "decode node": self.decode}

    @property
    def _found(self) -> list[tuple[Plan, Capacity]]:
        """Empty unless both kinds of node meet their part of the target."""
        found = [(plan, plan.ours) for plan in self.sides.values() if plan.ours]
        return found if len(found) == len(self.sides) else []

    @property
    def cards(self) -> int | None:
        return sum(plan.cards(ours) for plan, ours in self._found) or None

    @property
    def attainment(self) -> float | None:
        """At the least, since one request may miss on both nodes."""
        misses = sum(1 - ours.held.attainment for _, ours in self._found)
        return 1 - misses if self._found else None

    @property
    def verdict(self) -> str:
        if not self.cards:
            name, plan = next(side for side in self.sides.items() if not side[1].ours)
            cause = plan.out_of_reach or "It holds no load within its part."
            return f"Separate nodes do not meet this target, because of the {name}. {cause}"
        counts = (
            counted(plan.replicas(plan.ours), n) for n, plan in self.sides.items() if plan.ours
        )
        apart = (
            f"{self.together.amount(self.together.load)} take {' and '.join(counts)}, with "
            f"{counted(self.cards, 'card')}"
        )
        if not (both := [each for each in (self.together.ours, self.together.vllm) if each]):
            return f"Use separate nodes: {apart}. Replicas that do both do not meet this target."
        cards = min(map(self.together.cards, both))
        a_card = 1 / sum(cards_of(ours.profile) / ours.load for _, ours in self._found)
        gain = a_card / max(each.load / cards_of(each.profile) for each in both) - 1
        advice = "Use separate nodes" if self.cards < cards else "Run prefill and decode together"
        return (
            f"{advice}: {apart}, against {cards} together. In a large fleet, separate nodes hold "
            f"{abs(gain):.0%} {'more' if gain > 0 else 'less'} traffic on the same cards."
        )

    def rows(self) -> list[tuple[str, dict[str, str]]]:
        columns = {
            name: {"its part of TTFT, ms": f"{plan.ttft_ms:,g}"} | plan.figures(plan.ours)
            for name, plan in self.sides.items()
        }
        rows = columns["prefill node"]
        return [(row, {name: cells[row] for name, cells in columns.items()}) for row in rows]

    def notes(self) -> list[str]:
        if not self.cards:
            return []
        return [
            f"End to end, at least {self.attainment:.1%} of the requests are within target. The "
            "decode node's part of the TTFT has the KV transfer, at "
            f"{self.decode.profile.transfer_us:g} us a token. Put a proxy in front of the nodes."
        ]

    def as_json(self) -> dict[str, Any]:
        sides = {"prefill": self.prefill.as_json(), "decode": self.decode.as_json()}
        compared = ("verdict", "gain", "cards_saved", "vllm")
        return {"verdict": self.verdict, "cards": self.cards, "attainment": self.attainment} | {
            name: {key: value for key, value in side.items() if key not in compared}
            for name, side in sides.items()
        }

"""What `plan` found for one profile and one target, as words, as a table's row and as JSON."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ascend_serving.errors import counted
from ascend_serving.planning.reports.report import Report, make_report
from ascend_serving.planning.reports.verdict import describe_target, seconds
from ascend_serving.planning.score import Goal
from ascend_serving.planning.sizing import Capacity
from ascend_serving.planning.trial import Traffic, Users
from ascend_serving.planning.tuner import flags_of
from ascend_serving.profiles.profile import Profile
from ascend_serving.traces.run import Run

# Each of the two rates is found to 2% on a sample, so a smaller difference may be none.
_LEAST_GAIN = 1.06
OURS, VLLM = "ascend-serving", "vLLM at its best"
_PARALLELISM = {"tensor_parallel_size", "data_parallel_size", "enable_expert_parallel"}


def cards_of(profile: Profile) -> int:
    return profile.tensor_parallel_size * profile.data_parallel_size


def parallelism(profile: Profile) -> str:
    """In vLLM's short flags."""
    data = f" -dp {profile.data_parallel_size}" * (profile.data_parallel_size > 1)
    return f"-tp {profile.tensor_parallel_size}{data}" + " -ep" * profile.enable_expert_parallel


def _load_on(cards: int, capacity: Capacity | None) -> float:
    return capacity.load * (cards // cards_of(capacity.profile)) if capacity else 0


@dataclass(frozen=True)
class Plan:
    traffic: Traffic
    goal: Goal
    load: float  # to be carried
    ours: Capacity | None = None
    vllm: Capacity | None = None
    spare: int = 0  # replicas
    out_of_reach: str | None = None  # why the device cannot meet the target
    more_cards: str | None = None  # whether a larger replica would
    one_replica: tuple[float, float] | None = None  # the share within target, and that to shed
    rule_of_thumb_seats: int | None = None
    launch_line: str | None = None
    spread: tuple[float, float] | None = None  # our load with higher costs, and with lower ones
    by_host_gib: Mapping[int, float] = field(default_factory=dict)  # our users, by a card's GiB

    @property
    def profile(self) -> Profile:
        return self.traffic.costs.profile

    @property
    def ttft_ms(self) -> float:
        return round(self.goal.target.ttft * 1e3, 3)

    @property
    def tpot_ms(self) -> float:
        return round(self.goal.target.tpot * 1e3, 3)

    @property
    def gain(self) -> float | None:
        if not (self.ours and self.vllm):
            return None
        ours, vllm = (each.load / cards_of(each.profile) for each in (self.ours, self.vllm))
        return ours / vllm

    def replicas(self, capacity: Capacity) -> int:
        return math.ceil(self.load / capacity.load) + self.spare

    def growth(self, capacity: Capacity) -> float:
        """What the traffic may gain before it needs another replica, with the spares still free."""
        return (self.replicas(capacity) - self.spare) * capacity.load / self.load - 1

    def cards(self, capacity: Capacity) -> int:
        return self.replicas(capacity) * cards_of(capacity.profile)

    def amount(self, load: float) -> str:
        return f"{load:,.0f} users" if isinstance(self.traffic, Users) else f"{load:.3g} requests/s"

    @property
    def cards_saved(self) -> int | None:
        return self.cards(self.vllm) - self.cards(self.ours) if self.ours and self.vllm else None

    @property
    def heading(self) -> str:
        costs, name = self.traffic.costs, self.profile.name
        if self.profile.data_parallel_size > 1:
            name += f" ({parallelism(self.profile)})"
        if costs.remote_answers:
            return f"{name} as a prefill node, {describe_target(self.ttft_ms, None)}"
        node = " as a decode node" * costs.remote_prompts
        own = " where a tenant has no target" * any(t.target for t in self.goal.tenants.values())
        return f"{name}{node}, {describe_target(self.ttft_ms, self.tpot_ms)}{own}"

    @property
    def _vllm_line(self) -> str:
        assert self.vllm
        is_other = self.vllm.profile != self.profile
        return f"{parallelism(self.vllm.profile)} " * is_other + flags_of(self.vllm.tuning)

    @property
    def verdict(self) -> str:
        ours, vllm, gain = self.ours, self.vllm, self.gain
        if not ours and not vllm:
            cause = self.out_of_reach or "No load puts enough of the requests within it."
            return f"Neither scheduler meets this target. {cause} {self.more_cards or ''}".strip()
        if not vllm:
            assert ours
            return (
                "Switch: vLLM meets this target at no load, however it is tuned. With "
                f"ascend-serving, {self.amount(self.load)} take "
                f"{counted(self.cards(ours), 'card')}, and the worst wait is "
                f"{seconds(ours.held.worst_wait)}."
            )
        stay = f"Stay with vLLM, at {self._vllm_line}."
        if not ours or not gain:
            return f"Switching is not worth it: only vLLM meets this target. {stay}"
        if gain < _LEAST_GAIN:
            than = f"only {gain - 1:.0%} more" if gain >= 1 else f"{1 - gain:.0%} less"
            return (
                f"Switching is not worth it: the same cards hold {than} traffic than with vLLM at "
                f"its best. {stay}"
            )
        more = f"the same cards hold {gain - 1:.0%} more traffic than with vLLM at its best"
        waits = (
            f"On a full replica the worst wait is {seconds(ours.held.worst_wait)}, against vLLM's "
            f"{seconds(vllm.held.worst_wait)}."
        )
        needs = f"{self.amount(self.load)} take {counted(self.cards(ours), 'card')}"
        if not self.cards_saved or self.cards_saved < 0:
            theirs = f", and {self.cards(vllm)} with vLLM" if self.cards_saved else " either way"
            return f"Switching saves no card yet: {more}, but {needs}{theirs}. {waits}"
        return (
            f"Switch, and save {counted(self.cards_saved, 'card')}: {more}, so {needs} and not "
            f"{self.cards(vllm)}. {waits}"
        )

    def figures(self, capacity: Capacity | None) -> dict[str, str]:
        """One scheduler's column."""
        cells: dict[str, Callable[[Capacity], str]] = {
            f"{self.traffic.unit} a replica": lambda c: self.amount(c.load).split()[0],
            "turns a minute": lambda c: f"{60 * c.held.rate:,.1f}",
            "within target": lambda c: f"{c.held.attainment:.1%}",
            "worst wait": lambda c: seconds(c.held.worst_wait),
            "replicas" + f", {self.spare} spare" * bool(self.spare): lambda c: str(
                self.replicas(c)
            ),
            "cards": lambda c: str(self.cards(c)),
            "growth before another": lambda c: f"{self.growth(c):.0%}",
        }
        if not isinstance(self.traffic, Users):
            del cells["turns a minute"]
        return {name: cell(capacity) if capacity else "-" for name, cell in cells.items()}

    @functools.cached_property
    def reports(self) -> dict[str, Report]:
        """Of the very requests that the table's figures come from."""
        found = {OURS: self.ours, VLLM: self.vllm}
        return {
            label: make_report(Run(label, "", each.load, list(each.held.records), 1), self.goal)
            for label, each in found.items()
            if each
        }

    def tenant_rows(self) -> list[tuple[str, dict[str, str]]]:
        """Each tenant's share within its own target, on a full replica of each scheduler."""
        rows: dict[str, dict[str, str]] = {}
        for label, report in self.reports.items():
            for part in report.classes:
                if part.name.startswith(("priority ", "no priority")):
                    continue
                blank = {"TTFT/TPOT ms": part.target or "none"} | dict.fromkeys(self.reports, "-")
                share = "keeps up" if part.attainment is None else f"{part.attainment:.1%}"
                rows.setdefault(part.name, blank)[label] = share
        return list(rows.items())

    def row(self) -> dict[str, str]:
        """Its line among several plans."""
        ours, vllm, unit = self.figures(self.ours), self.figures(self.vllm), self.traffic.unit
        return {
            "TTFT ms": f"{self.ttft_ms:g}",
            "TPOT ms": f"{self.tpot_ms:g}",
            f"our {unit}": ours[f"{unit} a replica"],
            f"vLLM's {unit}": vllm[f"{unit} a replica"],
            "gain": f"{self.gain - 1:+.0%}" if self.gain else "-",
            "our worst wait": ours["worst wait"],
            "our cards": ours["cards"],
            "vLLM's cards": vllm["cards"],
        }

    @property
    def doubt(self) -> str | None:
        """What the error of the step costs may do to the answer."""
        profile, words = self.profile, []
        if "estimate" in profile.source:
            words.append("The profile is only estimated, so fit one to a card before you buy.")
        if self.spread and profile.error:
            least, most = self.spread
            cards = [
                (math.ceil(self.load / n) + self.spare) * cards_of(profile) if n else 0
                for n in (most, least)
            ]
            words.append(
                f"Its step costs are typically off by {profile.error:.0%}. With that, a replica "
                f"holds roughly from {self.amount(least).split()[0]} to {self.amount(most)}, and "
                f"you need {' to '.join(map(str, dict.fromkeys(cards)))} cards."
                if least
                else f"Its step costs are typically off by {profile.error:.0%}. If they are that "
                "much higher, no number of such replicas meets the target."
            )
        return " ".join(words) or None

    def notes(self) -> list[str]:
        notes, costs = [self.doubt] if self.doubt else [], self.traffic.costs
        if self.vllm:
            notes.append(f"vLLM is at its best with {self._vllm_line}.")
        if not self.spare:
            notes.append("No replica is spare. To ride out the loss of one, give --spare.")
        if self.by_host_gib:
            loads = (
                f"{self.amount(load)} with {gib} GiB" for gib, load in self.by_host_gib.items()
            )
            notes.append(f"By cache.host_gib, a replica holds {', '.join(loads)}.")
        if rates := ", ".join(f"{rate:.0%}" for rate in costs.acceptance):
            notes.append(
                f"Draft tokens are taken to be accepted at {rates}, by position. Give your own "
                'as "synthetic_acceptance_rates" in --speculative-config.'
            )
            if costs.ranks == 1:
                notes.append(
                    "Ours is taken to choose each step's draft length. With full decode graphs it "
                    'can choose only among those in "num_speculative_tokens_per_batch_size".'
                )
        if self.one_replica:
            notes.append(
                f"One replica alone would put {self.one_replica[0]:.0%} within target, and would "
                f"have to shed {self.one_replica[1]:.0%} of the prompt tokens."
            )
        if self.ours and self.ours.is_out_of_seats:
            notes.append("Every seat was taken at times. A higher --max-num-seqs may hold more.")
        elif self.ours and self.rule_of_thumb_seats and not costs.remote_answers:
            notes.append(
                f"--max-num-seqs {self.ours.seats} covers the most that ran at once. A rule of "
                f"thumb (peak requests/s x p99 output length x TPOT) gives "
                f"{self.rule_of_thumb_seats}."
            )
        return [*notes, f"Simulated on {self._simulated}. Step costs: {self.profile.source}."]

    @property
    def _simulated(self) -> str:
        if isinstance(self.traffic, Users):
            return self.traffic.sessions.describe()
        sample = self.traffic.sample
        parts = f"{len(sample.typical.trace)} requests"
        if not sample.is_whole:
            parts += (
                f" that are typical, from {seconds(sample.typical.start)} into the trace, and on "
                "its worst burst"
            )
        if sample.whole.factor != 1:
            parts += (
                f". Both are from the busiest hour, which has {sample.whole.factor:.1f} times the "
                "mean rate. Rates are means over the whole trace"
            )
        return parts

    def as_json(self) -> dict[str, Any]:
        traffic = self.traffic
        plan = {
            "profile": self.profile.name,
            "source": f"simulated; step costs: {self.profile.source}",
            **self.profile.model_dump(include=_PARALLELISM),
            "ttft_ms": self.ttft_ms,
            "tpot_ms": self.tpot_ms,
            "verdict": self.verdict,
            "spare_replicas": self.spare,
            "gain": self.gain,
            "cards_saved": self.cards_saved,
            "sample": {
                "requests": len(traffic.trace),
                "start_s": None if isinstance(traffic, Users) else traffic.sample.typical.start,
            },
            "vllm": self._json_of(self.vllm),
        } | self._json_of(self.ours)
        if not self.ours:
            return plan
        attainment, shed = self.one_replica or (None, 0.0)
        return plan | {
            "profile_error": self.profile.error,
            "range_per_replica": self.spread,
            "users_by_host_gib": self.by_host_gib,
            "one_replica_attainment": attainment,
            "one_replica_must_shed": shed,
            "max_num_seqs": self.ours.seats,
            "max_num_seqs_rule_of_thumb": self.rule_of_thumb_seats,
            "launch_line": self.launch_line,
        }

    def _json_of(self, capacity: Capacity | None) -> dict[str, Any]:
        load, rate = (capacity.load, capacity.held.rate) if capacity else (0, 0)
        figures: dict[str, Any] = {"rate_per_replica": rate}
        if isinstance(self.traffic, Users):
            figures |= {"users_per_replica": load, "turns_per_min": 60 * rate}
        if capacity is None:
            return figures
        return figures | {
            "attainment": capacity.held.attainment,
            "worst_wait_s": capacity.held.worst_wait,
            "replicas": self.replicas(capacity),
            "cards": self.cards(capacity),
            "growth": self.growth(capacity),
            "tenants": {
                part.name: part.attainment
                for part in self.reports[OURS if capacity is self.ours else VLLM].classes
            },
            **capacity.profile.model_dump(include=_PARALLELISM),
            **capacity.tuning,
        }


@dataclass(frozen=True)
class Splits:
    """One plan for each way to split a number of cards into replicas."""

    cards: int
    plans: Sequence[Plan]

    @property
    def best(self) -> Plan:
        """Ours on its best split, against vLLM on its own best."""
        load = functools.partial(_load_on, self.cards)
        ours = max(self.plans, key=lambda plan: (load(plan.ours), load(plan.vllm)))
        return replace(ours, vllm=max((plan.vllm for plan in (ours, *self.plans)), key=load))

    @property
    def verdict(self) -> str:
        if not (ours := self.best.ours):
            return (
                f"No split of {counted(self.cards, 'card')} meets the target under ascend-serving."
            )
        replicas = counted(self.cards // cards_of(ours.profile), "replica")
        return (
            f"Our best split of {counted(self.cards, 'card')} is {replicas} with "
            f"{parallelism(ours.profile)}. "
            f"It holds {self.best.amount(_load_on(self.cards, ours))} in all."
        )

    def rows(self) -> list[tuple[str, dict[str, str]]]:
        def load(capacity: Capacity | None) -> str:
            return f"{_load_on(self.cards, capacity):.4g}" if capacity else "-"

        return [
            (
                parallelism(plan.profile),
                {
                    "replicas": str(self.cards // cards_of(plan.profile)),
                    f"our {plan.traffic.unit}": load(plan.ours),
                    f"vLLM's {plan.traffic.unit}": load(plan.vllm),
                    **{name: plan.row()[name] for name in ("gain", "our worst wait")},
                },
            )
            for plan in self.plans
        ]

    def as_json(self) -> dict[str, Any]:
        best = self.best
        return {
            "cards": self.cards,
            "verdict": f"{best.verdict} {self.verdict}",
            "best": best.as_json(),
        }

"""What `plan` found for one profile and one target, as words, as a table's row and as JSON."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ascend_serving.bench.planning.arithmetic import Costs
from ascend_serving.bench.planning.sample import Sample
from ascend_serving.bench.profile import Profile
from ascend_serving.bench.verdict import counted, describe_target, seconds

# Each of the two rates is found to 3%, so a smaller difference may be none.
_LEAST_GAIN = 1.06
_PARALLELISM = {"tensor_parallel_size", "data_parallel_size", "enable_expert_parallel"}


def cards_of(profile: Profile) -> int:
    return profile.tensor_parallel_size * profile.data_parallel_size


def parallelism(profile: Profile) -> str:
    """In vLLM's short flags."""
    data = f" -dp {profile.data_parallel_size}" * (profile.data_parallel_size > 1)
    return f"-tp {profile.tensor_parallel_size}{data}" + " -ep" * profile.enable_expert_parallel


@dataclass(frozen=True)
class Capacity:
    rate: float
    attainment: float
    worst_wait: float
    seats: int
    profile: Profile
    options: dict[str, int] = field(default_factory=dict)  # those that were tuned, for vLLM

    def replicas_for(self, rate: float) -> int:
        return math.ceil(rate / self.rate)

    def rate_on(self, cards: int) -> float:
        return self.rate * (cards // cards_of(self.profile))

    @property
    def rate_per_card(self) -> float:
        return self.rate / cards_of(self.profile)

    @property
    def flags(self) -> str:
        words = [
            f"--{name.replace('_', '-')} {value}"
            for name, value in self.options.items()
            if name != "num_speculative_tokens"
        ]
        drafts = self.options.get("num_speculative_tokens")
        if drafts is not None:
            words.append(f"and {counted(drafts, 'draft token') if drafts else 'no speculation'}")
        return " ".join(words)


@dataclass(frozen=True)
class Plan:
    costs: Costs
    sample: Sample
    ttft_ms: float
    tpot_ms: float
    max_ttft_ms: float
    share: float
    rate: float  # to be carried
    ours: Capacity | None
    vllm: Capacity | None
    out_of_reach: str | None = None  # why the device cannot meet the target
    one_replica: tuple[float, float] | None = None  # the share within target, and that to shed
    rule_of_thumb_seats: int | None = None
    launch_line: str | None = None

    @property
    def profile(self) -> Profile:
        return self.costs.profile

    @property
    def gain(self) -> float | None:
        ours, vllm = self.ours, self.vllm
        return ours.rate_per_card / vllm.rate_per_card if ours and vllm else None

    def cards(self, capacity: Capacity) -> int:
        return capacity.replicas_for(self.rate) * cards_of(capacity.profile)

    @property
    def cards_saved(self) -> int | None:
        return self.cards(self.vllm) - self.cards(self.ours) if self.ours and self.vllm else None

    @property
    def heading(self) -> str:
        costs, name = self.costs, self.profile.name
        if self.profile.data_parallel_size > 1:
            name += f" ({parallelism(self.profile)})"
        if costs.remote_answers:
            return f"{name} as a prefill node, {describe_target(self.ttft_ms, None)}"
        node = " as a decode node" * costs.remote_prompts
        return f"{name}{node}, {describe_target(self.ttft_ms, self.tpot_ms)}"

    @property
    def _vllm_line(self) -> str:
        assert self.vllm
        is_other = self.vllm.profile != self.profile
        return f"{parallelism(self.vllm.profile)} " * is_other + self.vllm.flags

    @property
    def verdict(self) -> str:
        ours, vllm, gain = self.ours, self.vllm, self.gain
        if not ours and not vllm:
            return "Neither scheduler meets this target. " + (
                self.out_of_reach
                or f"No rate puts {self.share:.0%} of the requests within it. Loosen the target, "
                "or use a faster device."
            )
        if not vllm:
            assert ours
            return (
                "Switch: vLLM meets this target at no rate, however it is tuned. With "
                f"ascend-serving, {self.rate:.3g} requests/s take "
                f"{counted(self.cards(ours), 'card')}, and the worst wait is "
                f"{seconds(ours.worst_wait)}."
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
            f"On a full replica the worst wait is {seconds(ours.worst_wait)}, against vLLM's "
            f"{seconds(vllm.worst_wait)}."
        )
        needs = f"{self.rate:.3g} requests/s take {counted(self.cards(ours), 'card')}"
        if not self.cards_saved or self.cards_saved < 0:
            theirs = f", and {self.cards(vllm)} with vLLM" if self.cards_saved else " either way"
            return f"Switching saves no card yet: {more}, but {needs}{theirs}. {waits}"
        return (
            f"Switch, and save {counted(self.cards_saved, 'card')}: {more}, so {needs} and not "
            f"{self.cards(vllm)}. {waits}"
        )

    def figures(self, capacity: Capacity | None) -> dict[str, str]:
        """One scheduler's column."""
        names = ("requests/s a replica", "within target", "worst wait", "replicas", "cards")
        if capacity is None:
            return dict.fromkeys(names, "-")
        cells = (
            f"{capacity.rate:.3g}",
            f"{capacity.attainment:.1%}",
            seconds(capacity.worst_wait),
            str(capacity.replicas_for(self.rate)),
            str(self.cards(capacity)),
        )
        return dict(zip(names, cells, strict=True))

    def row(self) -> dict[str, str]:
        """Its line among several plans."""
        ours, vllm = self.figures(self.ours), self.figures(self.vllm)
        return {
            "TTFT ms": f"{self.ttft_ms:g}",
            "TPOT ms": f"{self.tpot_ms:g}",
            "our requests/s": ours["requests/s a replica"],
            "vLLM's requests/s": vllm["requests/s a replica"],
            "gain": f"{self.gain - 1:+.0%}" if self.gain else "-",
            "our worst wait": ours["worst wait"],
            "our cards": ours["cards"],
            "vLLM's cards": vllm["cards"],
        }

    def notes(self) -> list[str]:
        notes, sample = [], self.sample
        if self.vllm:
            notes.append(f"vLLM is at its best with {self._vllm_line}.")
        if rates := ", ".join(f"{rate:.0%}" for rate in self.costs.acceptance):
            notes.append(
                f"Draft tokens are taken to be accepted at {rates}, by position. Give your own "
                'as "synthetic_acceptance_rates" in --speculative-config.'
            )
            if self.costs.ranks == 1:
                notes.append(
                    "Ours is taken to choose each step's draft length. With full decode graphs it "
                    'can choose only among those in "num_speculative_tokens_per_batch_size".'
                )
        if self.ours and self.ours.worst_wait > self.max_ttft_ms / 1e3 and not sample.is_whole:
            notes.append(
                f"The worst burst overloads a full replica, so the wait passes max_ttft_ms "
                f"({seconds(self.max_ttft_ms / 1e3)}). To plan for a wait that holds even there, "
                "give --max-ttft-ms."
            )
        if self.one_replica:
            notes.append(
                f"One replica alone would put {self.one_replica[0]:.0%} within target, and would "
                f"have to shed {self.one_replica[1]:.0%} of the prompt tokens."
            )
        if self.ours and not self.costs.remote_answers:
            notes.append(
                f"--max-num-seqs {self.ours.seats} covers the most that ran at once. A rule of "
                f"thumb (peak requests/s x p99 output length x TPOT) gives "
                f"{self.rule_of_thumb_seats}."
            )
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
        return [*notes, f"Simulated on {parts}. Step costs: {self.profile.source}."]

    def as_json(self) -> dict[str, Any]:
        plan = {
            "profile": self.profile.name,
            "source": f"simulated; step costs: {self.profile.source}",
            **self.profile.model_dump(include=_PARALLELISM),
            "ttft_ms": self.ttft_ms,
            "tpot_ms": self.tpot_ms,
            "verdict": self.verdict,
            "gain": self.gain,
            "cards_saved": self.cards_saved,
            "sample": {
                "requests": len(self.sample.typical.trace),
                "start_s": self.sample.typical.start,
            },
            "vllm": self._json_of(self.vllm),
        } | self._json_of(self.ours)
        if not self.ours:
            return plan
        attainment, shed = self.one_replica or (None, 0.0)
        return plan | {
            "one_replica_attainment": attainment,
            "one_replica_must_shed": shed,
            "max_num_seqs": self.ours.seats,
            "max_num_seqs_rule_of_thumb": self.rule_of_thumb_seats,
            "launch_line": self.launch_line,
        }

    def _json_of(self, capacity: Capacity | None) -> dict[str, Any]:
        if capacity is None:
            return {"rate_per_replica": 0}
        return {
            "rate_per_replica": capacity.rate,
            "attainment": capacity.attainment,
            "worst_wait_s": capacity.worst_wait,
            "replicas": capacity.replicas_for(self.rate),
            "cards": self.cards(capacity),
            **capacity.profile.model_dump(include=_PARALLELISM),
            **capacity.options,
        }


@dataclass(frozen=True)
class Splits:
    """One plan for each way to split a number of cards into replicas."""

    cards: int
    plans: Sequence[Plan]

    @property
    def best(self) -> Plan:
        """Ours on its best split, against vLLM on its own best."""

        def rate(capacity: Capacity | None) -> float:
            return capacity.rate_on(self.cards) if capacity else 0

        ours = max(self.plans, key=lambda plan: (rate(plan.ours), rate(plan.vllm)))
        return replace(ours, vllm=max((plan.vllm for plan in (ours, *self.plans)), key=rate))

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
            f"It holds {ours.rate_on(self.cards):.3g} requests/s in all."
        )

    def rows(self) -> list[tuple[str, dict[str, str]]]:
        def rate(capacity: Capacity | None) -> str:
            return f"{capacity.rate_on(self.cards):.3g}" if capacity else "-"

        return [
            (
                parallelism(plan.profile),
                {
                    "replicas": str(self.cards // cards_of(plan.profile)),
                    "our requests/s": rate(plan.ours),
                    "vLLM's requests/s": rate(plan.vllm),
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

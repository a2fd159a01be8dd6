"""What `plan` found for one profile and one target, as words, as a table's row and as JSON."""

import math
from dataclasses import dataclass
from typing import Any

from ascend_serving.bench.planning.sample import Sample
from ascend_serving.bench.profile import Profile
from ascend_serving.bench.verdict import counted, describe_target, seconds

# Each of the two rates is found to 3%, so a smaller difference may be none.
_LEAST_GAIN = 1.06


@dataclass(frozen=True)
class Capacity:
    rate: float
    attainment: float
    worst_wait: float
    seats: int
    budget: int

    def replicas_for(self, rate: float) -> int:
        return math.ceil(rate / self.rate)


@dataclass(frozen=True)
class Plan:
    profile: Profile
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
    def gain(self) -> float | None:
        return self.ours.rate / self.vllm.rate if self.ours and self.vllm else None

    def cards(self, capacity: Capacity) -> int:
        each = self.profile.tensor_parallel_size * self.profile.data_parallel_size
        return capacity.replicas_for(self.rate) * each

    @property
    def cards_saved(self) -> int | None:
        return self.cards(self.vllm) - self.cards(self.ours) if self.ours and self.vllm else None

    @property
    def heading(self) -> str:
        return f"{self.profile.name}, {describe_target(self.ttft_ms, self.tpot_ms)}"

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
                "Switch: vLLM meets this target at no rate, with any budget. With ascend-serving, "
                f"{self.rate:.3g} requests/s take {counted(self.cards(ours), 'card')}, and the "
                f"worst wait is {seconds(ours.worst_wait)}."
            )
        stay = f"Stay with vLLM, at --max-num-batched-tokens {vllm.budget}."
        if not ours or not gain:
            return f"Switching is not worth it: only vLLM meets this target. {stay}"
        if gain < _LEAST_GAIN:
            return (
                f"Switching is not worth it: a replica holds {ours.rate:.3g} requests/s with "
                f"ascend-serving, and {vllm.rate:.3g} with vLLM at its best. {stay}"
            )
        more = f"a replica holds {gain - 1:.0%} more traffic than with vLLM at its best"
        waits = (
            f"On a full replica the worst wait is {seconds(ours.worst_wait)}, against vLLM's "
            f"{seconds(vllm.worst_wait)}."
        )
        needs = f"{self.rate:.3g} requests/s take {counted(self.cards(ours), 'card')}"
        if not self.cards_saved:
            return f"Switching saves no card yet: {more}, but {needs} either way. {waits}"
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
            notes.append(f"vLLM's best --max-num-batched-tokens is {self.vllm.budget}.")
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
        if self.ours:
            notes.append(
                f"--max-num-seqs {self.ours.seats} covers the most that ran at once. A rule of "
                f"thumb (peak QPS x p99 output length / decode rate) gives "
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
            "ttft_ms": self.ttft_ms,
            "tpot_ms": self.tpot_ms,
            "verdict": self.verdict,
            "gain": self.gain,
            "cards_saved": self.cards_saved,
            "sample": {
                "requests": len(self.sample.typical.trace),
                "start_s": self.sample.typical.start,
            },
            "vllm": self._json_of(self.vllm)
            | ({"max_num_batched_tokens": self.vllm.budget} if self.vllm else {}),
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
        }

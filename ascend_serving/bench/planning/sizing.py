"""The rate that one replica holds for ever: under our scheduler, and under vLLM's at its best."""

import argparse
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from ascend_serving.bench.capacity import RANGE, highest_rate
from ascend_serving.bench.emulation.speculation import Speculation
from ascend_serving.bench.parallelism import one_rank, ranks_in_lockstep, run_replica
from ascend_serving.bench.planning import arithmetic, baseline
from ascend_serving.bench.planning.baseline import Tuning
from ascend_serving.bench.planning.result import Capacity
from ascend_serving.bench.planning.sample import LENIENT_TTFT, Part, Sample, worst_burst
from ascend_serving.bench.planning.trial import Goal, Held, Laps, holds, overloaded, survives
from ascend_serving.bench.planning.workers import run_all
from ascend_serving.bench.profile import Profile
from ascend_serving.bench.replica import Replica
from ascend_serving.bench.report import Report, make_report
from ascend_serving.bench.stand_ins import DECODE_NODE, PREFILL_NODE, speculation_of
from ascend_serving.bench.trace import Trace
from ascend_serving.engine.launch.resolved import launch_of
from ascend_serving.scheduler.job import Target
from ascend_serving.scheduler.settings import Settings

PRECISION = 1.03
_STRIDE = 1.125  # two halvings bring it within the precision
_SEAT_STEP = 8
_PEAK_WINDOW = 10.0


def settings_of(ours: Replica) -> Settings:
    launch = launch_of(ours.config)
    assert launch and launch.policy
    return launch.policy


def costs_of(line: argparse.Namespace, profile: Profile) -> arithmetic.Costs:
    role = line.kv_transfer_config and line.kv_transfer_config.kv_role
    speculation = Speculation(None if role == PREFILL_NODE else speculation_of(line))
    return arithmetic.Costs(
        profile,
        ranks_in_lockstep(profile),
        remote_prompts=role == DECODE_NODE,
        remote_answers=role == PREFILL_NODE,
        acceptance=tuple(speculation.rates[: speculation.length]),
        draft_model=speculation.runs_a_model,
    )


@dataclass(frozen=True)
class Sizing:
    """Rates go in and come out as a replica's, and as the mean over the whole trace."""

    sample: Sample
    line: argparse.Namespace
    replica: Replica  # ours, from the line
    share: float
    strict: bool  # the user gave `max_ttft_ms`, so both must keep it, even in the worst burst
    seed: int
    progress: Callable[[str], None]

    def ours(self) -> Capacity | None:
        search = _Search(self, "ascend-serving", self.replica, self._max_wait)
        rate = search.highest(self._estimate(self.target.ttft * LENIENT_TTFT), _STRIDE)
        return search.capacity(rate) if rate else None

    def vllm(self) -> Capacity | None:
        """The likeliest tuning is searched. Each other one is too, if it beats the best so far."""
        guess, likely = self._estimate(self.target.ttft), self._likely_tunings
        max_wait = self._max_wait if self.strict else math.inf
        winners: list[tuple[float, _Search]] = []

        def wins(tuning: Tuning) -> bool | None:
            options = tuning.options(self.replica.speculation is not None)
            name = "vLLM with " + ", ".join(f"{name} {value}" for name, value in options.items())
            search = _Search(self, name, self.stock(tuning), max_wait, options)
            if winners:
                above = winners[-1][0] * PRECISION
                # A winner is seldom far ahead, so its search starts with a short stride.
                rate = search.passes(above) and search.highest(above, PRECISION)
            else:
                can_hold = tuning == likely[0] or search.passes(guess / RANGE)
                rate = can_hold and search.highest(guess, _STRIDE)
            if rate:
                winners.append((rate, search))
            return bool(rate) if winners else None

        baseline.climb(self._choices, likely, wins)
        return winners[-1][1].capacity(winners[-1][0]) if winners else None

    def one_replica(self, rate: float) -> tuple[float, float]:
        """The share within target and the share to shed, if one replica got this rate."""
        own = self.own_rate(self.sample.typical, rate)
        return overloaded(self.laps, own, self.replica, self.goal, self.seed)

    def rule_of_thumb_seats(self, rate: float) -> int:
        """Peak QPS times p99 output length, over a request's decode rate."""
        trace = self.trace.at_rate(self.own_rate(self.sample.typical, rate))
        window = min(_PEAK_WINDOW, len(trace) / trace.rate)
        within = np.searchsorted(trace.arrivals, trace.arrivals + window) - np.arange(len(trace))
        seconds = np.percentile(trace.outputs, 99) * self.target.tpot
        return math.ceil(within.max() / window * seconds / self.costs.ranks)

    def reports(self, ours: Capacity | None, vllm: Capacity | None) -> list[Report]:
        """Both schedulers on the typical part: at half, and all, of what each of them holds."""
        found = {each.rate for each in (ours, vllm) if each}
        rates = sorted({min(found) / 2, *found}) if found else []
        tuning = Tuning.of(vllm.options) if vllm else self._likely_tunings[0]
        replicas = {"ascend-serving": self.replica, "vLLM at its best": self.stock(tuning)}

        def report(label: str, rate: float) -> Report:
            trace = self.trace.at_rate(rate * self.sample.typical.factor)
            run = run_replica(trace, replicas[label], self.seed)
            run.label, run.rate = label, rate
            return make_report(run, self.target)

        return run_all([functools.partial(report, *each) for each in product(replicas, rates)])

    def stock(self, tuning: Tuning) -> Replica:
        return one_rank(tuning.line(self.line, self.replica), self.replica.profile)

    def own_rate(self, part: Part, rate: float) -> float:
        """From a replica's mean rate to that of the simulated ranks, during this part."""
        return rate * part.factor * self.costs.ranks / self.replica.profile.data_parallel_size

    @functools.cached_property
    def costs(self) -> arithmetic.Costs:
        return costs_of(self.line, self.replica.profile)

    @property
    def trace(self) -> Trace:
        return self.sample.typical.trace

    @property
    def _max_wait(self) -> float:
        targets = [self.target, *(t.target for t in self._settings.tenants.values() if t.target)]
        # No scheduler can keep a bound that one prompt fills by itself.
        return max(2 * float(self.alone.ttft.max()), *(target.max_ttft for target in targets))

    @property
    def target(self) -> Target:
        return self._settings.target

    @functools.cached_property
    def laps(self) -> Laps:
        return Laps.of(self.trace, self.costs)

    @functools.cached_property
    def alone(self) -> arithmetic.Alone:
        return arithmetic.alone(self.trace, self.costs)

    @property
    def reachable_share(self) -> float:
        """Of the requests, those that meet their target with the device to themselves."""
        trace = self.trace
        names = (trace.label("tenant", index) or "" for index in range(len(trace)))
        return self.alone.share_within([self._settings.target_of(name) for name in names])

    @property
    def _settings(self) -> Settings:
        return settings_of(self.replica)

    @property
    def _choices(self) -> baseline.Choices:
        return baseline.choices_for(self.line, self.replica, self.costs)

    @property
    def _likely_tunings(self) -> list[Tuning]:
        return baseline.likely_tunings(self._choices, self.trace, self.costs, self.target.tpot)

    @property
    def goal(self) -> Goal:
        return Goal(self._settings.target_of, self.share)

    def _estimate(self, ttft: float) -> float:
        queue = arithmetic.Queue(self.trace, self.costs, self.target.tpot, reuse=True)
        return queue.capacity(ttft, self.share) / self.own_rate(self.sample.typical, 1)


class _Search:
    """The runs of one scheduler. Each is made once."""

    def __init__(
        self,
        sizing: Sizing,
        name: str,
        replica: Replica,
        max_wait: float,
        options: dict[str, int] | None = None,
    ) -> None:
        self._sizing, self._name, self._replica, self._options = sizing, name, replica, options
        self._goal = replace(sizing.goal, max_wait=max_wait)
        self._laps, self._burst = functools.cache(self._run_laps), functools.cache(self._run_burst)

    def passes(self, rate: float) -> bool:
        return bool(self._laps(rate) and (not self._sizing.strict or self._burst(rate)))

    def highest(self, guess: float, stride: float) -> float:
        return highest_rate(self.passes, guess, PRECISION, stride)

    def capacity(self, rate: float) -> Capacity:
        typical, burst = self._laps(rate), self._burst(rate)
        assert typical and burst
        limits = self._replica.config.scheduler_config
        seats = math.ceil(max(typical.most_running, burst.most_running) / _SEAT_STEP) * _SEAT_STEP
        return Capacity(
            rate=rate,
            attainment=typical.attainment,
            worst_wait=max(typical.worst_wait, burst.worst_wait),
            seats=min(seats, limits.max_num_seqs),
            profile=self._replica.profile,
            options=self._options or {},
        )

    def _run_laps(self, rate: float) -> Held | None:
        sizing = self._sizing
        own = sizing.own_rate(sizing.sample.typical, rate)
        held = holds(sizing.laps, own, self._replica, self._goal, sizing.seed)
        sizing.progress(f"{self._name} {'holds' if held else 'misses'} {rate:.3g} requests/s")
        return held

    def _run_burst(self, rate: float) -> Held | None:
        sizing = self._sizing
        if sizing.sample.is_whole:
            return self._laps(rate)
        sizing.progress(f"{self._name} takes the worst burst at {rate:.3g} requests/s")
        mean = sizing.own_rate(sizing.sample.whole, rate) / sizing.sample.whole.factor
        burst = worst_burst(sizing.sample, sizing.costs, sizing.target.tpot, mean)
        trace = burst.trace.at_rate(sizing.own_rate(burst, rate))
        max_wait = self._goal.max_wait if sizing.strict else math.inf
        return survives(trace, self._replica, max_wait, sizing.seed)

"""The rate that one replica holds for ever: under our scheduler, and under vLLM's at its best."""

import argparse
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from ascend_serving.bench.capacity import RANGE, highest_rate
from ascend_serving.bench.planning import arithmetic
from ascend_serving.bench.planning.result import Capacity
from ascend_serving.bench.planning.sample import LENIENT_TTFT, Part, Sample, worst_burst
from ascend_serving.bench.planning.trial import Goal, Held, Laps, holds, overloaded, survives
from ascend_serving.bench.planning.workers import run_all
from ascend_serving.bench.replica import Replica, make_replica, stock_line
from ascend_serving.bench.report import Report, make_report
from ascend_serving.bench.simulate import Simulation
from ascend_serving.bench.trace import Trace
from ascend_serving.engine.launch.resolved import launch_of
from ascend_serving.scheduler.job import Target
from ascend_serving.scheduler.settings import Settings

BUDGETS = (128, 256, 384, 512, 768, 1024, 1536, 2048, 4096, 8192)
PRECISION = 1.03
_STRIDE = 1.125  # two halvings bring it within the precision
_SEAT_STEP = 8
_PEAK_WINDOW = 10.0


def settings_of(ours: Replica) -> Settings:
    launch = launch_of(ours.config)
    assert launch and launch.policy
    return launch.policy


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
        return search.highest(self._estimate(self.target.ttft * LENIENT_TTFT))

    def vllm(self) -> Capacity | None:
        """The likeliest budget is searched. Each other one is too, if it beats the best so far."""
        likely, guess = self._likely_budget, self._estimate(self.target.ttft)
        max_wait = self._max_wait if self.strict else math.inf
        best: Capacity | None = None
        for budget in sorted(BUDGETS, key=lambda budget: abs(math.log(budget / likely))):
            search = _Search(self, f"vLLM with a budget of {budget}", self.stock(budget), max_wait)
            above = best.rate * PRECISION if best else None
            if budget == likely or search.passes(above or guess / RANGE):
                best = search.highest(above or guess) or best
        return best

    def one_replica(self, rate: float) -> tuple[float, float]:
        """The share within target and the share to shed, if one replica got this rate."""
        own = self.rank_rate(self.sample.typical, rate)
        return overloaded(self.laps, own, self.replica, self.goal, self.seed)

    def rule_of_thumb_seats(self, rate: float) -> int:
        """Peak QPS times p99 output length, over a request's decode rate."""
        trace = self.trace.at_rate(self.rank_rate(self.sample.typical, rate))
        window = min(_PEAK_WINDOW, len(trace) / trace.rate)
        within = np.searchsorted(trace.arrivals, trace.arrivals + window) - np.arange(len(trace))
        seconds = np.percentile(trace.outputs, 99) * self.target.tpot
        return math.ceil(within.max() / window * seconds)

    def reports(self, ours: Capacity | None, vllm: Capacity | None) -> list[Report]:
        """Both schedulers on the typical part: at half, and all, of what each of them holds."""
        found = {each.rate for each in (ours, vllm) if each}
        rates = sorted({min(found) / 2, *found}) if found else []
        budget = vllm.budget if vllm else self._likely_budget
        replicas = {"ascend-serving": self.replica, f"vllm:{budget}": self.stock(budget)}

        def report(label: str, rate: float) -> Report:
            trace = self.trace.at_rate(self.rank_rate(self.sample.typical, rate))
            run = Simulation(trace, replicas[label], self.seed).run()
            run.label, run.rate = label, rate
            return make_report(run, self.target)

        return run_all([functools.partial(report, *each) for each in product(replicas, rates)])

    def stock(self, budget: int) -> Replica:
        return make_replica(stock_line(self.line, budget), self.replica.profile)

    def rank_rate(self, part: Part, rate: float) -> float:
        """From a replica's mean rate to that of one of its ranks, during this part."""
        return rate * part.factor / self.replica.profile.data_parallel_size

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
        return Laps.of(self.trace, self.replica.profile)

    @functools.cached_property
    def alone(self) -> arithmetic.Alone:
        return arithmetic.alone(self.trace, self.replica.profile)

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
    def _likely_budget(self) -> int:
        trace, profile = self.trace, self.replica.profile
        return arithmetic.budget_within(BUDGETS, trace, profile, self.target.tpot)

    @property
    def goal(self) -> Goal:
        return Goal(self._settings.target_of, self.share)

    def _estimate(self, ttft: float) -> float:
        queue = arithmetic.Queue(self.trace, self.replica.profile, self.target.tpot, reuse=True)
        return queue.capacity(ttft, self.share) / self.rank_rate(self.sample.typical, 1)


class _Search:
    """The runs of one scheduler. Each is made once."""

    def __init__(self, sizing: Sizing, name: str, replica: Replica, max_wait: float) -> None:
        self._sizing, self._name, self._replica = sizing, name, replica
        self._goal = replace(sizing.goal, max_wait=max_wait)
        self._laps, self._burst = functools.cache(self._run_laps), functools.cache(self._run_burst)

    def passes(self, rate: float) -> bool:
        return bool(self._laps(rate) and (not self._sizing.strict or self._burst(rate)))

    def highest(self, guess: float) -> Capacity | None:
        if not (rate := highest_rate(self.passes, guess, PRECISION, _STRIDE)):
            return None
        typical, burst = self._laps(rate), self._burst(rate)
        assert typical and burst
        limits = self._replica.config.scheduler_config
        seats = math.ceil(max(typical.most_running, burst.most_running) / _SEAT_STEP) * _SEAT_STEP
        return Capacity(
            rate=rate,
            attainment=typical.attainment,
            worst_wait=max(typical.worst_wait, burst.worst_wait),
            seats=min(seats, limits.max_num_seqs),
            budget=limits.max_num_batched_tokens,
        )

    def _run_laps(self, rate: float) -> Held | None:
        sizing = self._sizing
        own = sizing.rank_rate(sizing.sample.typical, rate)
        held = holds(sizing.laps, own, self._replica, self._goal, sizing.seed)
        sizing.progress(f"{self._name} {'holds' if held else 'misses'} {rate:.3g} requests/s")
        return held

    def _run_burst(self, rate: float) -> Held | None:
        sizing, profile = self._sizing, self._replica.profile
        if sizing.sample.is_whole:
            return self._laps(rate)
        sizing.progress(f"{self._name} takes the worst burst at {rate:.3g} requests/s")
        ranks = profile.data_parallel_size
        burst = worst_burst(sizing.sample, profile, sizing.target.tpot, rate / ranks)
        trace = burst.trace.at_rate(sizing.rank_rate(burst, rate))
        max_wait = self._goal.max_wait if sizing.strict else math.inf
        return survives(trace, self._replica, max_wait, sizing.seed)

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
from ascend_serving.bench.planning.sample import Sample
from ascend_serving.bench.planning.trial import Goal, Held, Laps, holds, overloaded
from ascend_serving.bench.planning.workers import run_all
from ascend_serving.bench.replica import Replica, make_replica, stock_line
from ascend_serving.bench.report import Report, make_report
from ascend_serving.bench.simulate import Simulation
from ascend_serving.engine.launch.resolved import launch_of
from ascend_serving.scheduler.job import Target
from ascend_serving.scheduler.settings import Settings

BUDGETS = (128, 256, 384, 512, 768, 1024, 1536, 2048, 4096, 8192)
PRECISION = 1.03
_STRIDE = 1.125  # two halvings bring it within the precision
_USUAL_GAIN = 1.2  # only where our search starts
_SEAT_STEP = 8
_PEAK_WINDOW = 10.0


@dataclass(frozen=True)
class Sizing:
    """Rates go in and come out as a replica's, and as the mean over the whole trace."""

    sample: Sample
    line: argparse.Namespace
    replica: Replica  # ours, from the line
    share: float
    seed: int
    progress: Callable[[str], None]

    def ours(self) -> Capacity | None:
        targets = [self.target, *(t.target for t in self._settings.tenants.values() if t.target)]
        # No scheduler can keep a bound that one prompt fills by itself.
        longest = 2 * float(self.alone.ttft.max())
        goal = replace(self._goal, max_wait=max(longest, *(t.max_ttft for t in targets)))
        search = _Search(self, "ascend-serving", self.replica, goal)
        return search.highest(self._guess * _USUAL_GAIN)

    def vllm(self) -> Capacity | None:
        """The likeliest budget is searched. Each other one is too, if it beats the best so far."""
        likely = self._likely_budget
        best: Capacity | None = None
        for budget in sorted(BUDGETS, key=lambda budget: abs(math.log(budget / likely))):
            name = f"vLLM with a budget of {budget}"
            search = _Search(self, name, self.stock(budget), self._goal)
            if best:
                above = best.rate * PRECISION
                best = (search.passes(above) and search.highest(above)) or best
            elif budget == likely or search.passes(self._guess / RANGE):
                best = search.highest(self._guess)
        return best

    def one_replica(self, rate: float) -> tuple[float, float]:
        """The share within target and the share to shed, if one replica got this rate."""
        return overloaded(self.laps, rate * self.scale, self.replica, self._goal, self.seed)

    def rule_of_thumb_seats(self, rate: float) -> int:
        """Peak QPS times p99 output length, over a request's decode rate."""
        trace = self.sample.trace.at_rate(rate * self.scale)
        window = min(_PEAK_WINDOW, len(trace) / trace.rate)
        within = np.searchsorted(trace.arrivals, trace.arrivals + window) - np.arange(len(trace))
        seconds = np.percentile(trace.outputs, 99) * self.target.tpot
        return math.ceil(within.max() / window * seconds)

    def reports(self, ours: Capacity | None, vllm: Capacity | None) -> list[Report]:
        """Both schedulers on the sample: at half, and all, of what each of them holds."""
        found = {each.rate for each in (ours, vllm) if each}
        rates = sorted({min(found) / 2, *found}) if found else []
        budget = vllm.budget if vllm else self._likely_budget
        replicas = {"ascend-serving": self.replica, f"vllm:{budget}": self.stock(budget)}

        def report(label: str, rate: float) -> Report:
            trace = self.sample.trace.at_rate(rate * self.scale)
            run = Simulation(trace, replicas[label], self.seed).run()
            run.label, run.rate = label, rate
            return make_report(run, self.target)

        return run_all([functools.partial(report, *each) for each in product(replicas, rates)])

    def stock(self, budget: int) -> Replica:
        return make_replica(stock_line(self.line, budget), self.replica.profile)

    @property
    def scale(self) -> float:
        """From a replica's mean rate to that of one of its ranks, during the sample."""
        return self.sample.peak_factor / self.replica.profile.data_parallel_size

    @property
    def target(self) -> Target:
        return self._settings.target

    @functools.cached_property
    def laps(self) -> Laps:
        return Laps.of(self.sample.trace, self.replica.profile)

    @functools.cached_property
    def alone(self) -> arithmetic.Alone:
        return arithmetic.alone(self.sample.trace, self.replica.profile)

    @property
    def reachable_share(self) -> float:
        """Of the requests, those that meet their target with the device to themselves."""
        trace = self.sample.trace
        names = (trace.label("tenant", index) or "" for index in range(len(trace)))
        return self.alone.share_within([self._settings.target_of(name) for name in names])

    @property
    def _settings(self) -> Settings:
        launch = launch_of(self.replica.config)
        assert launch and launch.policy
        return launch.policy

    @property
    def _likely_budget(self) -> int:
        trace, profile = self.sample.trace, self.replica.profile
        return arithmetic.budget_within(BUDGETS, trace, profile, self.target.tpot)

    @property
    def _goal(self) -> Goal:
        return Goal(self._settings.target_of, self.share)

    @functools.cached_property
    def _guess(self) -> float:
        trace, profile = self.sample.trace, self.replica.profile
        return arithmetic.rough_capacity(trace, profile, self.target, self.share) / self.scale


class _Search:
    def __init__(self, sizing: Sizing, name: str, replica: Replica, goal: Goal) -> None:
        self._sizing, self._name, self._replica, self._goal = sizing, name, replica, goal
        self._tried: dict[float, Held | None] = {}

    def passes(self, rate: float) -> bool:
        if rate not in self._tried:
            sizing = self._sizing
            held = holds(sizing.laps, rate * sizing.scale, self._replica, self._goal, sizing.seed)
            self._tried[rate] = held
            sizing.progress(f"{self._name} {'holds' if held else 'misses'} {rate:.3g} requests/s")
        return self._tried[rate] is not None

    def highest(self, guess: float) -> Capacity | None:
        rate = highest_rate(self.passes, guess, PRECISION, _STRIDE)
        if (held := self._tried.get(rate)) is None:
            return None
        limits = self._replica.config.scheduler_config
        seats = min(math.ceil(held.most_running / _SEAT_STEP) * _SEAT_STEP, limits.max_num_seqs)
        budget = limits.max_num_batched_tokens
        return Capacity(rate, held.attainment, held.worst_wait, seats, budget)

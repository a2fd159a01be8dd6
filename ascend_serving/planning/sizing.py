"""The load that one replica holds for ever: under our scheduler, and under vLLM's at its best."""

import argparse
import copy
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, field, replace
from itertools import count
from statistics import fmean

from ascend_serving.engine.launch.resolved import policy_of
from ascend_serving.planning import arithmetic
from ascend_serving.planning.sample import LENIENT_TTFT
from ascend_serving.planning.score import Goal
from ascend_serving.planning.trial import Held, Traffic
from ascend_serving.planning.tuner import Tuner, Tuning, climb, flags_of
from ascend_serving.planning.workers import report_done
from ascend_serving.profiles.profile import Profile
from ascend_serving.scheduler.job import Target
from ascend_serving.scheduler.settings import Settings
from ascend_serving.simulation.emulation.speculation import Speculation
from ascend_serving.simulation.replica import Replica, make_replica, ranks_in_lockstep
from ascend_serving.simulation.stand_ins import DECODE_NODE, PREFILL_NODE, speculation_of
from ascend_serving.traces.run import Record
from ascend_serving.traces.trace import Trace

PRECISION = 1.02
_STRIDE = PRECISION**8  # three halvings bring it within the precision
_RANGE = 100
_SEAT_STEP = 8
_OUR_TRIALS, _VLLM_TRIALS = 7, 36  # as a rule
_HOST_TIMES = (0, 2, 8)  # the KV cache


@dataclass(frozen=True)
class Capacity:
    load: float
    held: Held
    seats: int
    profile: Profile
    tuning: Tuning = field(default_factory=dict)  # of vLLM
    is_out_of_seats: bool = False


def settings_of(ours: Replica) -> Settings:
    policy = policy_of(ours.config)
    assert policy
    return policy


def costs_of(line: argparse.Namespace, profile: Profile, trace: Trace) -> arithmetic.Costs:
    role = line.kv_transfer_config and line.kv_transfer_config.kv_role
    speculation = Speculation(None if role == PREFILL_NODE else speculation_of(line))
    return arithmetic.Costs(
        profile,
        ranks_in_lockstep(profile),
        remote_prompts=role == DECODE_NODE,
        remote_answers=role == PREFILL_NODE,
        acceptance=tuple(speculation.rates[: speculation.length]),
        draft_model=speculation.runs_a_model,
        has_prefixes=bool(trace.prefixes),
    )


def highest(
    passes: Callable[[float], bool], guess: float, stride: float, precision: float
) -> float:
    """Bracket from the guess, then bisect. 0 if nothing passes; at most 100 times the guess."""
    low, high = 0.0, math.inf
    load, step = guess, stride
    while high > low * precision * (1 + 1e-9) and guess / _RANGE < load < guess * _RANGE:
        low, high = (load, high) if passes(load) else (low, load)
        load = low * step if high == math.inf else math.sqrt(low * high) or high / step
        step *= stride
    return low


@dataclass(frozen=True)
class Sizing:
    traffic: Traffic
    line: argparse.Namespace
    replica: Replica  # ours, from the line
    seed: int = 0
    progress: Callable[[str], None] = lambda _: None

    def ours(self, guess: float = 0) -> Capacity | None:
        lenient = replace(self.target, ttft=self.target.ttft * LENIENT_TTFT)
        search = self._searcher(_OUR_TRIALS)
        return search("ascend-serving", self.replica, guess or self.traffic.guess(lenient))

    def spread(self, ours: Capacity) -> tuple[float, float] | None:
        """By arithmetic, what ours would hold if each step were off by the profile's error."""

        def load(factor: float) -> float:
            costs = replace(self.traffic.costs, profile=ours.profile.scaled(factor))
            times = self.alone.ttft * factor, self.alone.tpot * factor
            met = [
                t is None or (a <= t.ttft and b <= t.tpot)
                for t, a, b in zip(targets, *times, strict=True)
            ]
            ratio = replace(self.traffic, costs=costs).guess(patient) / self.traffic.guess(patient)
            return self.traffic.settable(ours.load * ratio) * (fmean(met) >= self.target.attainment)

        patient = replace(self.target, ttft=math.inf)
        targets = list(map(self.goal.target_of, self.records))
        if not (error := ours.profile.error):
            return None
        return min(ours.load, load(1 + error)), max(ours.load, load(1 / (1 + error)))

    def by_host_gib(self, ours: Capacity) -> dict[int, float]:
        """What ours would hold with no host tier, a small one and a large one, for each card."""
        profile, loads, best = ours.profile, {}, 0.0
        search = self._searcher(_OUR_TRIALS * len(_HOST_TIMES), _OUR_TRIALS)
        has_tier = profile.host_us and not self.line.kv_transfer_config
        for times in _HOST_TIMES if has_tier and self.replica.switches["prefix_caching"] else ():
            line = copy.copy(self.line)
            line.kv_offloading_size = None
            line.host_gib = gib = math.ceil(times * profile.kv_tokens * profile.kv_kib / 2**20)
            name = f"ascend-serving, with {gib} GiB of host memory,"
            if times or self.replica.host_tokens:
                # Where more memory adds nobody, one miss shows it.
                least, replica = self.traffic.above(best, PRECISION**2), make_replica(line, profile)
                found = search(name, replica, least or ours.load, least=least)
                best = found.load if found else best
            else:
                best = ours.load
            loads[gib] = best
        return loads

    def vllm(self) -> Capacity | None:
        """The likeliest tuning is searched. Each other one is too, if it beats the best so far."""
        traffic, target, tuner = self.traffic, self.target, self.tuner
        guess, found = traffic.guess(target), dict[float, Capacity]()
        searcher = self._searcher(_VLLM_TRIALS)
        starts = tuner.starts(traffic.trace, target.tpot, target.ttft)

        def capacity(tuning: Tuning, best: float) -> float:
            search = functools.partial(searcher, f"vLLM with {flags_of(tuning)}")
            if best:  # a winner is seldom far ahead, so its search starts with a short stride
                above = traffic.above(best, PRECISION)
                result = search(tuner.replica(tuning), above, PRECISION**2, least=above)
            else:
                least = 0 if tuning is starts[0] else guess / _RANGE
                result = search(tuner.replica(tuning), guess, least=least)
            if result:
                found[result.load] = replace(result, tuning=tuning)
            return result.load if result else 0

        return found.get(climb(starts, tuner.neighbours, capacity)[1])

    def _searcher(self, usual: int, done: int = 0) -> Callable[..., Capacity | None]:
        """For one task, which takes this many trials as a rule."""
        parts = (trials / max(usual, trials + 1) for trials in count(done + 1))
        return functools.partial(self._search, parts)

    def _search(
        self,
        parts_done: Iterator[float],
        name: str,
        replica: Replica,
        guess: float,
        stride: float = _STRIDE,
        precision: float = PRECISION,
        least: float = 0,
    ) -> Capacity | None:
        """It ends at once if the `least` load does not hold."""
        traffic = self.traffic

        @functools.cache
        def trial(load: float) -> Held | None:
            held = traffic.holds(load, replica, self.goal, self.seed)
            self.progress(f"{name} {'holds' if held else 'misses'} {load:.3g} {traffic.unit}")
            report_done(next(parts_done))
            return held

        def passes(load: float) -> bool:
            return bool(trial(traffic.settable(load)))

        if (least and not passes(least)) or not (load := highest(passes, guess, stride, precision)):
            return None
        held = trial(load := traffic.settable(load))
        assert held
        seats = math.ceil(held.most_running / _SEAT_STEP) * _SEAT_STEP
        most = replica.config.scheduler_config.max_num_seqs
        return Capacity(
            load, held, min(seats, most), replica.profile, {}, held.most_running >= most
        )

    @property
    def tuner(self) -> Tuner:
        return Tuner(self.line, self.replica, self.traffic.costs)

    @functools.cached_property
    def alone(self) -> arithmetic.Alone:
        return arithmetic.alone(self.traffic.trace, self.traffic.costs)

    @functools.cached_property
    def goal(self) -> Goal:
        settings = settings_of(self.replica)
        return Goal(settings.target, settings.tenants, 2 * float(self.alone.ttft.max()))

    @functools.cached_property
    def records(self) -> list[Record]:
        return [Record.of(self.traffic.trace, row) for row in range(len(self.traffic.trace))]

    @functools.cached_property
    def target(self) -> Target:
        """The tightest of the tenants' targets, which the first guesses go by."""
        targets = self.goal.targets_of(self.records) or {self.goal.target}
        ttft, tpot, longest, attainment = zip(*map(astuple, targets), strict=True)
        return Target(min(ttft), min(tpot), min(longest), min(attainment))

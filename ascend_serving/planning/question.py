"""What `plan` is asked, and the searches that it takes: one for each profile and target."""

import argparse
import copy
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ascend_serving.config.launch.scheduler_choice import read_scheduler_keys
from ascend_serving.config.schema import SchedulerKeys
from ascend_serving.errors import UserError
from ascend_serving.planning import sample
from ascend_serving.planning.arithmetic import Costs, alone, round_up_ms
from ascend_serving.planning.launch_line import with_target
from ascend_serving.planning.score import SHARE, Goal
from ascend_serving.planning.sizing import Sizing, costs_of, settings_of
from ascend_serving.planning.trial import Arrivals, Traffic, Users
from ascend_serving.profiles.profile import Profile
from ascend_serving.scheduler.job import Target
from ascend_serving.simulation.replica import make_replica
from ascend_serving.traces.run import Record
from ascend_serving.traces.sessions import Sessions
from ascend_serving.traces.trace import Trace

_TURNS = 600
# A sweep's tight, middle and loose targets, as multiples of what an idle device does.
_TTFT_FACTORS, _TPOT_FACTORS = (2, 5, 15), (1.5, 3, 6)
_SWEEP_REQUESTS = 5000


@dataclass(frozen=True)
class Question:
    traffic: Trace | Sessions
    load: float  # requests a second, or users of the sessions
    line: argparse.Namespace
    flags: list[str]  # the words that the line was parsed from
    slo: dict[str, float]  # those keys that the command's own options give
    model: str = "MODEL"
    requests: int | None = None  # simulate this many, and not a sample
    spare: int = 0
    seed: int = 0

    def sizing(self, profile: Profile, config: dict[str, Any]) -> Sizing:
        """`config` is the --additional-config to plan with."""
        line, costs = copy.copy(self.line), self._costs(profile)
        line.additional_config = config
        replica = make_replica(line, costs.profile)
        traffic = self._traffic(costs, settings_of(replica).target)
        return Sizing(traffic, line, replica, self.seed)

    def configs(self, profiles: Sequence[Profile], sweep: bool) -> list[dict[str, Any]]:
        """A TTFT or TPOT that is not given is swept, with the other at its middle value."""
        all_costs, share = list(map(self._costs, profiles)), self._given.get("attainment", SHARE)
        first = self._traffic(all_costs[0]).trace.window(0, _SWEEP_REQUESTS)
        best = [alone(first, costs).best_target(share) for costs in all_costs]
        goal = Goal.of(self._keys)
        records = [Record.of(first, row) for row in range(len(first))]
        # Where each tenant has its own target, the server's only stands in for later tenants.
        is_covered = all(goal.target_of(each) or goal.is_background(each) for each in records)
        own = goal.targets_of(records) if is_covered else set()

        def values(name: str, factors: tuple[float, ...]) -> list[float]:
            loosest = max((getattr(target, name) * 1e3 for target in own), default=None)
            least = max(getattr(target, name) for target in best)
            most = self.slo.get("max_ttft_ms", math.inf)
            given = self._given.get(f"{name}_ms", loosest)
            return [given or min(most, round_up_ms(least * factor)) for factor in factors]

        ttfts, tpots = values("ttft", _TTFT_FACTORS), values("tpot", _TPOT_FACTORS)
        if all_costs[0].remote_answers and "tpot_ms" not in self._given:
            tpots = [ttfts[1]] * len(tpots)  # an slo needs a TPOT, though a prefill node has none
        pairs = {(ttft, tpots[1]) for ttft in ttfts} | {(ttfts[1], tpot) for tpot in tpots}
        return [
            with_target(self.line, self._given | {"ttft_ms": ttft, "tpot_ms": tpot}, self.slo)
            for ttft, tpot in (sorted(pairs) if sweep else [(ttfts[1], tpots[1])])
        ]

    @functools.cached_property
    def _keys(self) -> SchedulerKeys:
        keys = read_scheduler_keys(self.line.additional_config)
        if keys.enabled is False:
            raise UserError(
                'A plan compares our scheduler with vLLM\'s. Take out "enabled": false.'
            )
        return keys

    @property
    def _given(self) -> dict[str, float]:
        slo = self._keys.slo
        return (slo.model_dump(exclude_unset=True, exclude_none=True) if slo else {}) | self.slo

    def _costs(self, profile: Profile) -> Costs:
        trace = self.traffic if isinstance(self.traffic, Trace) else self.traffic.trace
        return costs_of(self.line, sample.with_large_blocks(profile, trace), trace)

    def _traffic(self, costs: Costs, target: Target | None = None) -> Traffic:
        """With no target to pick a sample by, it has all of the busiest hour."""
        if isinstance(self.traffic, Sessions):
            return Users(self.traffic, costs, self.requests or _TURNS)
        # A prefill node writes one token of each answer.
        trace = self.traffic.scaled(1, 0) if costs.remote_answers else self.traffic
        whole = sample.Part(trace, 0, 1) if self.requests else sample.busiest_hour(trace, costs)
        if self.requests or not target:
            return Arrivals(sample.Sample(whole, whole), costs)
        size = sample.sample_size(trace, costs.ranks)
        return Arrivals(sample.take_sample(whole, costs, target, size), costs)


def timed(trace: Trace, rate: float, warn: Callable[[str], None]) -> Trace:
    if trace.rate == math.inf:
        return trace.at_rate(rate)
    if (trace.arrivals[1:] == trace.arrivals[:-1]).mean() > 0.5:
        warn(
            "most requests share a timestamp, and so arrive at once. If the trace's clock is "
            "merely coarse, give --spread."
        )
    return trace

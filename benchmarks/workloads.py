"""A simulated benchmark's traffic, device and target, measured as `plan` measures."""

import argparse
import functools
import hashlib
import json
import pickle
import statistics
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ascend_serving.cli.flags import parse_simulated_line, prepare_for_simulating

prepare_for_simulating()

# ruff: noqa: E402
from ascend_serving.planning.reports.report import Report, make_report
from ascend_serving.planning.sample import Part, Sample, with_large_blocks
from ascend_serving.planning.score import SHARE, Goal
from ascend_serving.planning.sizing import Capacity, Sizing, costs_of
from ascend_serving.planning.trial import Arrivals, Traffic, Users
from ascend_serving.planning.tuner import BUDGET, Tuning
from ascend_serving.profiles.profile import Profile
from ascend_serving.scheduler.job import Target
from ascend_serving.simulation.coasting import Coasting
from ascend_serving.simulation.loop import Simulation
from ascend_serving.simulation.replica import Replica, make_replica
from ascend_serving.traces.clients import Clients, OpenLoop
from ascend_serving.traces.formats.files import read_trace
from ascend_serving.traces.run import Outcome, Run
from ascend_serving.traces.sessions import Sessions, has_clock
from ascend_serving.traces.trace import Trace
from benchmarks.devices import EXPERTS_ON_TWO, FAST_8B, PLAIN_8B, changed
from benchmarks.kept import kept

NO_QUEUE_LIMITS = {"max_queued_requests": 10**9, "max_queued_tokens": 10**12, "max_wait_ms": 1e12}
WORKLOADS = {
    "conv": ("azure2023_conv.csv", 1500, PLAIN_8B, Target(2, 0.05), False),
    "code": ("azure2023_code.csv", 1500, PLAIN_8B, Target(3, 0.05), False),
    "mooncake": ("mooncake_conversation.jsonl", 400, FAST_8B, Target(5, 0.05), True),
}
_AGENT_CONTEXT, _AGENT_TURNS = 128_000, 600
ROOM = 8  # times the cache, so that it holds every agent's session
HOST = 4  # times the cache
_parsed = functools.cache(lambda *line: parse_simulated_line(list(line)))
read_once = functools.cache(read_trace)


class Figures(Report):
    latency_s: float  # the mean, from arrival to the last token

    @classmethod
    def of(cls, run: Run, target: Target) -> "Figures":
        done = [record for record in run.records if record.outcome is Outcome.COMPLETED]
        latency = statistics.fmean(record.token_times[-1] - record.arrival for record in done)
        report = dict(make_report(run, Goal(target))) | {"kv_usage": [], "timeline": []}
        return cls(**report, latency_s=latency)

    @property
    def wait_s(self) -> float:
        return self.ttft_ms.max / 1e3


@dataclass(frozen=True)
class Workload:
    name: str
    trace: Trace
    profile: Profile
    target: Target
    caching: bool = False
    flags: tuple[str, ...] = ()  # for both schedulers
    share: float = SHARE

    def with_cache(self, factor: float) -> "Workload":
        kv_tokens = int(self.profile.kv_tokens * factor)
        return replace(self, profile=changed(self.profile, kv_tokens=kv_tokens))

    def with_host(self, factor: float) -> "Workload":
        gib = factor * self.profile.kv_tokens * self.profile.kv_kib / 2**20
        return replace(self, flags=(*self.flags, "--kv-offloading-size", f"{gib:.2f}"))

    def line(self, *flags: str) -> argparse.Namespace:
        caching = "--enable-prefix-caching" if self.caching else "--no-enable-prefix-caching"
        return _parsed(caching, *self.flags, *flags)

    def replica(self, *flags: str) -> Replica:
        return make_replica(self.line(*flags), self.profile)

    def vllm(self, budget: int, *flags: str) -> Replica:
        return self.replica("--max-num-batched-tokens", str(budget), *flags)

    def ours(self, *flags: str, **keys: Any) -> Replica:
        return self.replica(*flags, *self._our_flags(**keys))

    def _our_flags(self, slo: bool = True, itl_ms: float | None = None, **more: Any) -> list[str]:
        keys = {"enabled": True, "chunked_prefill_enabled": True, "constraints": "engine"}
        keys["overload"] = NO_QUEUE_LIMITS
        if slo:
            ttft, tpot = self.target.ttft * 1e3, self.target.tpot * 1e3
            keys["slo"] = {
                "ttft_ms": ttft,
                "tpot_ms": tpot,
                "itl_ms": itl_ms,
                "attainment": self.share,
            }
        return ["--additional-config", json.dumps({"ascend_scheduler_config": keys | more})]

    @functools.cached_property
    def sizing(self) -> Sizing:
        line, profile = self.line(*self._our_flags()), with_large_blocks(self.profile, self.trace)
        costs = costs_of(line, profile, self.trace)
        if has_clock(self.trace):
            whole = Part(self.trace.scaled(1, not costs.remote_answers), 0, 1)
            traffic: Traffic = Arrivals(Sample(whole, whole), costs)
        else:
            traffic = Users(Sessions.of(self.trace, _AGENT_CONTEXT), costs, _AGENT_TURNS)
        return Sizing(traffic, line, make_replica(line, profile), 0, self._progress)

    def _progress(self, text: str) -> None:
        print(f"{self.name}: {text}", file=sys.stderr, flush=True)

    def baseline(self) -> Capacity | None:
        return kept((self.inputs, self.sizing.goal), self.sizing.vllm)

    def clients(self, rate: float) -> Clients:
        """One pass, from an empty queue. For sessions, the rate is a number of users."""
        if has_clock(self.trace):
            return OpenLoop(self.trace.at_rate(rate))
        return self.sizing.traffic.clients(rate, 0)

    def run(self, replica: Replica, rate: float) -> Run:
        return Simulation(self.clients(rate), replica).run()

    def report(self, replica: Replica, rate: float) -> Figures:
        return Figures.of(self.run(replica, rate), self.target)

    def stock_report(self, tuning: Tuning | int, rate: float) -> Figures:
        """A number is a budget."""
        line = {BUDGET: tuning} if isinstance(tuning, int) else tuning
        replica = self.sizing.tuner.replica(line)
        return kept(
            (self.inputs, line, rate),
            lambda: Figures.of(Coasting(self.clients(rate), replica).run(), self.target),
        )

    @functools.cached_property
    def inputs(self) -> str:
        trace, digest = self.trace, hashlib.sha256()
        columns = [column.tolist() for column in (trace.arrivals, trace.prompts, trace.outputs)]
        digest.update(repr([columns, trace.labels, trace.prefix_block]).encode())
        for ids in trace.prefixes or ():
            digest.update(pickle.dumps(ids))
        return repr([digest.hexdigest(), self.profile, self.target, self.caching, self.flags])


def say(work: Workload, text: str) -> None:
    print(f"{work.name}: {text}", flush=True)


def load(folder: Path, name: str, skip: int = 0, count: int | None = None) -> Workload:
    file, usual, *rest = WORKLOADS[name]
    # Mooncake logs about every 3 s. Left in clumps, vLLM reaches 90% at no rate at all.
    return Workload(name, read_once(folder / file).window(skip, count or usual).spread(), *rest)


def load_agents(folder: Path) -> Workload:
    trace, flags = read_once(folder / "agents"), ("--max-model-len", str(_AGENT_CONTEXT))
    return Workload("agents", trace, EXPERTS_ON_TWO, Target(5, 0.08), True, flags)

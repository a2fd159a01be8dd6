"""The tenants' figures in docs/benchmarks.md, simulated on Azure conv.

python -m benchmarks.tenants TRACES [--only priority,background,...] [--skip N]
"""

import argparse
import math
from bisect import bisect
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ascend_serving.planning.reports.report import make_report
from ascend_serving.planning.score import Goal
from ascend_serving.planning.tuner import BUDGET
from ascend_serving.planning.workers import run_all
from ascend_serving.scheduler.job import Target
from ascend_serving.simulation.loop import Simulation
from ascend_serving.simulation.runner import Step
from ascend_serving.traces.run import Run
from ascend_serving.traces.trace import Trace
from benchmarks.workloads import Workload, load, say

URGENT = -1


def p99_ttft(run: Run, label: str, value: Any) -> float:
    chosen = [record for record in run.records if getattr(record, label) == value]
    return float(np.percentile([r.ttft if r.token_times else math.inf for r in chosen], 99))


def throughput(run: Run) -> float:
    return make_report(run, Goal(Target())).total_tokens_per_s


def priority(work: Workload) -> None:
    best = work.baseline()
    budget, rate = best.tuning[BUDGET], 1.5 * best.load
    work = replace(work, trace=work.trace.mixed("priority", {URGENT: 1, 0: 4}, seed=0))
    theirs = work.vllm(budget, "--scheduling-policy", "priority")
    lines = {f"chunk_size {budget}": {"slo": False, "chunk_size": budget}, "slo": {}}
    for name, keys in lines.items():
        fcfs, ours, stock = (
            work.run(replica, rate)
            for replica in (work.ours(**keys), work.ours(policy="priority", **keys), theirs)
        )
        waits = [p99_ttft(run, "priority", URGENT) for run in (ours, fcfs, stock)]
        say(
            work,
            f"priority, {name}, {rate:.1f}/s: urgent p99 TTFT {waits[0]:.3f} s, "
            f"fcfs {waits[1]:.2f} s, vLLM's priority {waits[2]:.3f} s; "
            f"throughput {throughput(ours) / throughput(fcfs):.3f}x fcfs",
        )


class Metered(Simulation):
    """Splits each step's time among its requests by the profile, which no scheduler sees."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.spent: list[tuple[float, Counter[str]]] = []

    def _execute(self, output: Any) -> Step:
        profile, parts = self.profile, Counter()
        for request_id, tokens in output.num_scheduled_tokens.items():
            context = self.requests[request_id].num_computed_tokens
            pairs = tokens * (context - tokens / 2) if tokens > 1 else 0
            cost = profile.token_us * 1e3 * tokens + profile.context_ns * context
            parts[self.records[int(request_id)].tenant] += cost + profile.pair_ns * pairs
        step = super()._execute(output)
        start, scale = max(self.now, self.groups[0].free_at), profile.seconds(step.work)
        spent = {name: scale * part / parts.total() for name, part in parts.items()}
        self.spent.append((start, Counter(spent)))
        return step


def shares(work: Workload) -> None:
    tenants = {"a": {"weight": 3}, "b": {"weight": 1}}
    for long in (None, "a", "b"):
        # Requests are dealt out so that both stay backlogged for most of the run.
        weights = {None: {"a": 3, "b": 1}, "a": {"a": 3, "b": 5}, "b": {"a": 15, "b": 1}}[long]
        trace = work.trace.at_rate(math.inf).mixed("tenant", weights, seed=0)
        longer = np.array([tenant == long for tenant in trace.labels["tenant"]])
        trace = replace(trace, prompts=np.where(longer, trace.prompts * 10, trace.prompts))
        for slo in (False, True):
            simulation = Metered(trace, work.ours(slo=slo, policy="wfq", tenants=tenants))
            run = simulation.run()
            until = min(max(r.chunks[0][0] for r in run.records if r.tenant == t) for t in tenants)
            spent = sum((part for start, part in simulation.spent if start < until), Counter())
            fcfs = Simulation(trace, work.ours(slo=slo)).run()
            say(
                work,
                f"wfq 3:1, longer prompts: {long}, slo: {slo}: {spent['a'] / spent['b']:.3f} to 1, "
                f"throughput {throughput(run) / throughput(fcfs):.3f}x fcfs",
            )


def merged(**traces: Trace) -> Trace:
    arrivals, prompts, outputs = (
        np.concatenate([getattr(trace, name) for trace in traces.values()])
        for name in ("arrivals", "prompts", "outputs")
    )
    order = np.argsort(arrivals, kind="stable")
    tenants = np.repeat(list(traces), [len(trace) for trace in traces.values()])[order].tolist()
    return Trace(arrivals[order], prompts[order], outputs[order], labels={"tenant": tenants})


def flood(work: Workload) -> None:
    capacity, work = work.baseline().load, replace(work, target=Target(3, 0.05))
    loud = work.trace.repeated(4).at_rate(5 * capacity)
    for part in (0.1, 0.3):  # of capacity; its share is a half
        quiet = work.trace.at_rate(part * capacity)
        trace = merged(
            quiet=quiet.window(0, int((quiet.arrivals < loud.arrivals[-1]).sum())), loud=loud
        )
        lines = {
            "fcfs": work.ours(),
            "wfq": work.ours(policy="wfq"),
            "the saas preset": work.replica("--additional-config", "@saas"),
        }
        waits = {
            name: p99_ttft(Simulation(trace, replica).run(), "tenant", "quiet")
            for name, replica in lines.items()
        }
        shown = ", ".join(f"{name} {wait:.2f} s" for name, wait in waits.items())
        say(
            work, f"beside a flood at 5x {capacity:.1f}/s, p99 TTFT of a tenant at {part}x: {shown}"
        )


def background(work: Workload) -> None:
    rate = 0.7 * work.baseline().load
    chat = work.trace.window(0, 700).at_rate(rate)
    alone = Goal(work.target).score(Simulation(chat, work.ours()).run().records).attainment
    trace = merged(chat=chat, night=work.trace.at_rate(math.inf))
    run = Simulation(trace, work.ours(tenants={"night": {"background": True}})).run()
    beside = np.mean([r.meets(work.target) for r in run.records if r.tenant == "chat"])

    end = chat.arrivals[-1]
    assert any(r.tenant == "night" and r.token_times[0] > end for r in run.records)
    saturated = Simulation(work.trace.at_rate(math.inf), work.vllm(2048)).run()
    tokens = sum(
        r.prompt_tokens * (r.token_times[0] < end) + bisect(r.token_times, end) for r in run.records
    )
    say(
        work,
        f"chat at {rate:.1f}/s: {alone:.1%} within target alone, {beside:.1%} beside background "
        f"work; throughput {tokens / end / throughput(saturated):.3f}x vLLM's saturated",
    )


def main() -> None:
    sections = {section.__name__: section for section in (priority, shares, flood, background)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default=",".join(sections))
    parser.add_argument("--skip", type=int, default=0, help="use a later part of the trace")
    options = parser.parse_args()
    work = load(options.folder, "conv", options.skip)
    run_all([partial(sections[name], work) for name in options.only.split(",")])


if __name__ == "__main__":
    main()

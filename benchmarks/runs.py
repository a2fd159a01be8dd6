"""One simulated run's figures, and the file that keeps those of vLLM's scheduler.

A run is deterministic, so vLLM's are made once. Delete the file after a change to the simulator.
"""

import hashlib
import json
import os
import statistics
from functools import cache
from pathlib import Path
from typing import Any

import vllm

from ascend_serving.simulation.loop import simulation_of
from ascend_serving.simulation.replica import Replica
from ascend_serving.planning.reports.report import Report, make_report
from ascend_serving.traces.run import Outcome, Run
from ascend_serving.traces.trace import Trace
from ascend_serving.scheduler.job import Target

KEPT = Path(os.environ.get("BASELINES_FILE", "results/vllm-baselines.jsonl"))
_TURNS_BETWEEN_COUNTS = 200


class Figures(Report):
    latency_s: float  # the mean, from arrival to the last token

    @classmethod
    def of(cls, run: Run, target: Target) -> "Figures":
        done = [record for record in run.records if record.outcome is Outcome.COMPLETED]
        latency = statistics.fmean(record.token_times[-1] - record.arrival for record in done)
        report = dict(make_report(run, target)) | {"kv_usage": [], "timeline": []}
        return cls(**report, latency_s=latency)

    @property
    def wait_s(self) -> float:
        return self.ttft_ms.max / 1e3


def simulate(trace: Trace, replica: Replica, target: Target, share: float) -> Figures | None:
    """None as soon as so many requests have missed that `share` is out of reach."""
    simulation = simulation_of(trace, replica, replica.profile.data_parallel_size)

    def missed(record: Any) -> bool:
        if record.outcome is Outcome.COMPLETED:
            return not record.meets(target)
        first_token = record.token_times[0] if record.token_times else simulation.now
        return first_token - record.arrival > target.ttft

    with simulation.clock():
        while share and all(simulation.advance() for _ in range(_TURNS_BETWEEN_COUNTS)):
            if len(trace) - sum(map(missed, simulation.records)) < share * len(trace):
                return None
    return Figures.of(simulation.run(), target)


@cache
def _known() -> dict[str, Figures | None]:
    rows = map(json.loads, KEPT.read_text().splitlines() if KEPT.exists() else [])
    return {key: figures and Figures(**figures) for key, figures in rows}


def figures(trace: Trace, replica: Replica, target: Target, share: float = 0) -> Figures | None:
    """Like `simulate`, but no run is made twice."""
    config, known = replica.config, _known()
    unused = {} if replica.speculation or replica.kv_role else {"draft_ms": 0, "transfer_us": 0}
    inputs = (
        vllm.__version__, config.scheduler_config, config.additional_config, replica.switches,
        *filter(None, [replica.speculation]),
        replica.profile.model_copy(update=unused), target, trace.prefixes, trace.labels,
        [column.tolist() for column in (trace.arrivals, trace.prompts, trace.outputs)],
    )  # fmt: skip
    whole = hashlib.sha256(repr(inputs).encode()).hexdigest()
    given_up = f"{whole}, under {share}"
    if whole not in known and given_up not in known:
        found = simulate(trace, replica, target, share)
        known[key := whole if found else given_up] = found
        if replica.switches["scheduler"] == "vllm":
            KEPT.parent.mkdir(exist_ok=True)
            with KEPT.open("a") as file:
                file.write(json.dumps([key, found and found.model_dump()]) + "\n")
    return known.get(whole)

"""The simulated benchmarks' workloads, and vLLM's scheduler at its best for each."""

import json
import math
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from ascend_serving.cli.flags import parse_line, prepare_for_reading

prepare_for_reading()

from ascend_serving.bench.capacity import highest_rate  # noqa: E402
from ascend_serving.profiles.profile import Profile, read_profile  # noqa: E402
from ascend_serving.simulation.replica import Replica, make_replica  # noqa: E402
from ascend_serving.traces.run import Run  # noqa: E402
from ascend_serving.simulation.loop import Simulation  # noqa: E402
from ascend_serving.traces.trace import Trace  # noqa: E402
from ascend_serving.traces.formats.files import read_trace  # noqa: E402
from ascend_serving.scheduler.job import Target  # noqa: E402
from benchmarks import tuning  # noqa: E402
from benchmarks.runs import Figures, figures  # noqa: E402

NO_QUEUE_LIMITS = {"max_queued_requests": 10**9, "max_queued_tokens": 10**12, "max_wait_ms": 1e12}
WORKLOADS = {
    "conv": ("azure2023_conv.csv", 1500, "8b-910b", Target(2, 0.05), False, 5.4, 384),
    "code": ("azure2023_code.csv", 1500, "8b-910b", Target(3, 0.05), False, 0.48, 512),
    "mooncake": ("mooncake_conversation.jsonl", 400, "8b-h100", Target(5, 0.05), True, 0.75, 1024),
}
_parsed = cache(lambda *line: parse_line(list(line)))
_read_trace = cache(read_trace)


@dataclass
class Workload:
    name: str
    trace: Trace
    profile: Profile
    target: Target
    caching: bool
    # The searches for vLLM's best start from this rate and this budget.
    guess: float
    budget: int = 512
    flags: tuple[str, ...] = ()  # for both schedulers

    def replica(self, *flags: str, kv_share: float = 1) -> Replica:
        kv_tokens = int(self.profile.kv_tokens * kv_share)
        profile = self.profile.model_copy(update={"kv_tokens": kv_tokens})
        caching = "--enable-prefix-caching" if self.caching else "--no-enable-prefix-caching"
        return make_replica(_parsed("model", caching, *self.flags, *flags), profile)

    def vllm(self, budget: int, *flags: str, **options: Any) -> Replica:
        return self.replica("--max-num-batched-tokens", str(budget), *flags, **options)

    def ours(
        self,
        *flags: str,
        slo: bool = True,
        kv_share: float = 1,
        itl_ms: float | None = None,
        bounded: bool = True,
        **more: Any,
    ) -> Replica:
        keys = {"enabled": True, "chunked_prefill_enabled": True, "constraints": "engine"}
        keys["overload"] = NO_QUEUE_LIMITS
        if slo:
            ttft, tpot = self.target.ttft * 1e3, self.target.tpot * 1e3
            keys["slo"] = {"ttft_ms": ttft, "tpot_ms": tpot, "itl_ms": itl_ms}
            keys["slo"] |= {} if bounded else {"max_ttft_ms": 1e9}
        config = json.dumps({"ascend_scheduler_config": keys | more})
        return self.replica(*flags, "--additional-config", config, kv_share=kv_share)

    def run(self, replica: Replica, rate: float) -> Run:
        return Simulation(self.trace.at_rate(rate), replica).run()

    def report(self, replica: Replica, rate: float, share: float = 0) -> Figures | None:
        """None only if fewer than `share` of the requests are within target."""
        return figures(self.trace.at_rate(rate), replica, self.target, share)

    def passes(self, replica: Replica, share: float, rate: float) -> bool:
        """A rate at which somebody waits over the replica's own `max_ttft_ms` does not."""
        report = self.report(replica, rate, share)
        longest = replica.switches.get("max_ttft_ms", math.inf)
        return bool(report and report.attainment >= share and report.ttft_ms.max <= longest)

    def capacity(self, replica: Replica, share: float, guess: float) -> float:
        return highest_rate(partial(self.passes, replica, share), guess, stride=1.035)

    def tuned(self, line: tuning.Line, **options: Any) -> Replica:
        return self.replica(*tuning.flags(line), **options)

    def baseline(self, share: float, budget_only: bool = False) -> tuple[tuning.Line, float]:
        """vLLM's best line and its capacity. Another is searched only if it beats the best."""

        def capacity(line: tuning.Line, best: float) -> float:
            replica, rate = self.tuned(line), best * 1.01 or self.guess
            beaten = best and not self.passes(replica, share, rate)
            return 0 if beaten else self.capacity(replica, share, rate)

        changes = (
            tuning.budgets if budget_only else partial(tuning.for_latency, caching=self.caching)
        )
        return tuning.best_line({tuning.BUDGET: self.budget}, changes, capacity)

    def describe(self, replica: Replica, rate: float) -> str:
        return f"{rate:.3f}/s (worst wait {self.report(replica, rate).wait_s:.0f} s)"


def say(work: Workload, text: str) -> None:
    print(f"{work.name:<9}{text}", flush=True)


def load(folder: Path, name: str, skip: int = 0, count: int | None = None) -> Workload:
    file, usual, profile, *rest = WORKLOADS[name]
    # Mooncake logs about every 3 s. Left in clumps, vLLM reaches 90% at no rate at all.
    trace = _read_trace(folder / file).window(skip, count or usual).spread()
    return Workload(name, trace, read_profile(profile), *rest)

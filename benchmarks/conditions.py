"""Hard conditions and a random sweep, in which ours must never be worse than vLLM's scheduler.

python -m benchmarks.conditions TRACES [--kernels FOLDER] [--only hard,edges,sweep] [--seeds 0 40]

Ours has default settings. It is held against the best of vLLM's likeliest lines and its budgets of
512 and 2,048. A seventh of the random draws are closed loops of agents, and 200 draws take about 30
minutes.

--kernels adds a device, which the published figures leave out. It takes the folder of
Llama-3.1-8B's kernel timings on an RTX PRO 6000, from `profiler/perf/` in casys-kaist/LLMServingSim
(CASYS Lab, KAIST; MIT licence).
"""

import argparse
import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ascend_serving.config.launch.classes import MAX_TTFT_FACTOR
from ascend_serving.planning.tuner import BUDGET
from ascend_serving.planning.workers import run_all
from ascend_serving.scheduler.cost.model import Work
from ascend_serving.scheduler.job import Target
from ascend_serving.simulation.loop import Simulation
from ascend_serving.traces.trace import Trace
from benchmarks.devices import DENSE_32B, EXPERTS_ON_TWO, changed, hard_devices
from benchmarks.workloads import ROOM, Figures, Workload, load, load_agents

_CLOSED_EVERY = 7  # of the random draws, one is a closed loop of agents


def made_up(count: int, prompt: int, output: int, seed: int = 0, burst: float = 1.0) -> Trace:
    """Log-normal lengths around these medians. A `burst` above 1 clumps the arrivals."""
    generator = np.random.default_rng(seed)
    arrivals = np.cumsum(generator.gamma(1 / burst, burst, count))
    prompts = np.clip(generator.lognormal(math.log(prompt), 0.5, count), 8, 36_000)
    outputs = np.clip(generator.lognormal(math.log(output), 0.65, count), 2, 9000)
    return Trace(arrivals - arrivals[0], prompts.astype(np.int64), outputs.astype(np.int64))


@dataclass
class Condition:
    name: str
    work: Workload
    rate: float
    options: dict[str, Any] = field(default_factory=dict)  # for `Workload.ours`
    every_twentieth: dict[str, float] = field(default_factory=dict)  # asks for these targets

    def ours(self) -> Figures:
        asks = self.every_twentieth

        class Asking(Simulation):
            def _request(self, number: int) -> Any:
                request = super()._request(number)
                request.sampling_params.extra_args |= asks if number % 20 == 7 else {}
                return request

        run = Asking(self.work.clients(self.rate), self.work.ours(**self.options)).run()
        return Figures.of(run, self.work.target)

    def judge(self) -> tuple[str, list[str]]:
        ours, work = self.ours(), self.work
        likely = work.sizing.tuner.starts(
            work.sizing.traffic.trace, work.target.tpot, work.target.ttft
        )
        lines = [*likely, {BUDGET: 512}, {BUDGET: 2048}]
        stock = [work.stock_report(line, self.rate) for line in lines]
        assert all(each.completed == each.requests for each in (ours, *stock))
        line, broken = by_the_rules(ours, stock, work.target)
        return f"{self.name}: {line}", broken


def by_the_rules(ours: Figures, stock: list[Figures], target: Target) -> tuple[str, list[str]]:
    """A line of figures, and the rules that ours breaks, against vLLM's best in each measure."""
    at_2048 = [each for each in stock if each.switches[BUDGET] == 2048]
    share, wait = max(each.attainment for each in stock), min(each.wait_s for each in stock)
    throughput = ours.requests_per_s / max(each.requests_per_s for each in stock)
    latency = ours.latency_s / min(each.latency_s for each in at_2048)
    rules = {
        "share": ours.attainment >= share - 0.02,
        "throughput": throughput >= 0.9,
        "latency": latency <= 1.25,
        "wait": ours.wait_s <= max(MAX_TTFT_FACTOR * target.ttft, 2 * wait),
    }
    line = (
        f"{ours.attainment:.1%} to vLLM's {share:.1%}, throughput {throughput:.2f}x, "
        f"mean latency {latency:.2f}x, worst wait {ours.wait_s:.1f} s to {wait:.1f}"
    )
    return line, [rule for rule, holds in rules.items() if not holds]


def hard_conditions(folder: Path, kernels: Path | None) -> Iterator[Condition]:
    conv, on = load(folder, "conv", count=1000), hard_devices(kernels)

    def work(device: str, ttft: float, tpot: float, trace: Trace = conv.trace) -> Workload:
        return replace(conv, trace=trace, profile=on[device], target=Target(ttft, tpot))

    yield Condition("eager", work("eager", 2, 0.05), 4)
    yield Condition("experts", work("experts", 2, 0.045), 3)
    yield Condition("noisy", work("noisy", 2, 0.05), 4.5)
    on["noisier"] = changed(on["8B"], noise=0.25, stall_share=0.01, stall_ms=300)
    yield Condition("noisier", work("noisier", 2, 0.05), 4.5)
    yield Condition("reasoning", work("small", 2, 0.04, made_up(200, 300, 2000)), 0.4)
    yield Condition("long prompts", work("8B", 6, 0.03, made_up(150, 13_000, 330)), 0.35)
    yield Condition("own targets", work("8B", 2, 0.05), 4.5, every_twentieth={"tpot_ms": 22})
    yield Condition("stepped", work("stepped", 2, 0.05), 5)
    if kernels:
        yield Condition("real kernels", work("kernels", 2, 0.05), 9)


def edge_conditions(folder: Path) -> Iterator[Condition]:
    """The kinds in which we have come nearest to a rule, or broken it."""
    code, on = load(folder, "code", count=400), hard_devices(None)
    on["rough"] = changed(on["8B"], noise=0.4, overlapped=False)
    chat, short = made_up(400, 700, 150, burst=1.5), made_up(600, 150, 60, burst=2)
    tiny, conv = made_up(500, 200, 8), load(folder, "conv", 700, 400).trace
    for name, trace, device, target, rate in (
        ("tiny answers, busy from the start", tiny, "fast 8B", Target(0.5, 0.02), 220),
        ("tiny answers, 40% noise", tiny, "rough", Target(0.5, 0.045), 40),
        ("tiny answers, noise and overload", tiny, "noisy", Target(0.5, 0.075), 58),
        ("tiny answers, experts", tiny, "experts", Target(0.3, 0.07), 12),
        ("a TTFT near a long prompt's own time", conv, "32B", Target(0.8, 0.07), 1.2),
        ("a tight TTFT, and stalls", short, "noisy", Target(0.3, 0.03), 15),
        ("a tight TPOT, 40% noise", chat, "rough", Target(0.5, 0.024), 5),
        ("a tight TTFT in overload", chat, "8B", Target(0.5, 0.045), 14),
        ("bursts, with cost in wide steps", code.trace, "stepped", Target(2.6, 0.075), 0.9),
    ):
        yield Condition(name, replace(code, trace=trace, profile=on[device], target=target), rate)


def random_agents(seed: int, folder: Path) -> Condition:
    rng = random.Random(seed)
    profile, users = rng.choice([EXPERTS_ON_TWO, DENSE_32B]), rng.randint(3, 34)
    target = Target(rng.choice([3, 5, 10]), rng.choice([0.06, 0.08, 0.12]))
    work = replace(load_agents(folder), profile=profile, target=target).with_cache(ROOM)
    name = f"seed {seed}, {users} agents on {profile.name}, {target.ttft} s and {target.tpot} s"
    return Condition(name, work, users)


def random_condition(seed: int, folder: Path, kernels: Path | None) -> Condition:
    if seed % _CLOSED_EVERY == _CLOSED_EVERY - 1:
        return random_agents(seed, folder)
    rng = random.Random(seed)
    device, profile = rng.choice(list(hard_devices(kernels).items()))
    skip = rng.randrange(5000)
    kind, make = rng.choice(
        [
            ("conv", lambda: load(folder, "conv", skip, 400).trace),
            ("code", lambda: load(folder, "code", skip, 400).trace),
            ("chat", lambda: made_up(400, 700, 150, seed, burst=1.5)),
            ("short", lambda: made_up(600, 150, 60, seed, burst=2)),
            ("reasoning", lambda: made_up(80, 300, 1200, seed)),
            ("long", lambda: made_up(100, 9000, 250, seed)),
        ]
    )
    trace = make()
    long_prompt = Work().with_chunk(0, int(np.percentile(trace.prompts, 95)))
    ttft = max(0.5, profile.seconds(long_prompt) * rng.choice([2, 4, 8]))
    tpot = profile.seconds(Work(1, context=1000)) * rng.choice([1.6, 2, 3, 5])
    work = Workload(kind, trace, profile, Target(round(ttft, 1), round(tpot, 3)))

    # vLLM's capacity to within a fifth. Where it has none, a load is a part of its raw throughput.
    raw = work.stock_report(2048, math.inf).requests_per_s
    low, high = raw / 6, raw
    for _ in range(3):
        middle = math.sqrt(low * high)
        passes = any(work.stock_report(budget, middle).attainment >= 0.9 for budget in (512, 2048))
        low, high = (middle, high) if passes else (low, middle)
    load_factor = rng.choice([0.2, 0.5, 0.8, 1, 1.2, 1.5, 2])
    name = f"seed {seed}, {kind} on {device}, {ttft:.1f} s and {tpot * 1e3:.0f} ms, {load_factor}x"
    return Condition(name, work, low * load_factor)


def never_worse(title: str, conditions: Iterable[Condition | Callable[[], Condition]]) -> None:
    """A condition that is slow to set up comes as a function, which a worker calls."""

    def holds(condition: Any) -> bool:
        line, broken = (condition() if callable(condition) else condition).judge()
        print(line + (f"; BREAKS {', '.join(broken)}" if broken else ""), flush=True)
        return not broken

    held = run_all([partial(holds, condition) for condition in conditions])
    print(f"{title}: every rule holds in {sum(held)} of {len(held)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("--kernels", type=Path, help="LLMServingSim's timings of Llama-3.1-8B on an RTX PRO 6000")
    add("--only", default="hard,edges,sweep")
    add("--seeds", type=int, nargs=2, default=(0, 40), help="the sweep's first, and its end")
    options = parser.parse_args()
    folder, kernels = options.folder, options.kernels
    sections = {
        "hard": hard_conditions(folder, kernels),
        "edges": edge_conditions(folder),
        "sweep": (partial(random_condition, n, folder, kernels) for n in range(*options.seeds)),
    }
    for name in options.only.split(","):
        never_worse(name, sections[name])


if __name__ == "__main__":
    main()

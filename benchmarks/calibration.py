"""Fit the Ascend cards' constants to published runs, and print the error on each run.

    python -m benchmarks.calibration MEASUREMENTS.csv CONFIGS

CONFIGS holds models' configs as ORG--NAME_config.json, as a checkout of aiconfigurator does. Each
run is simulated with constants that were fitted without its model. Exits 1 if a target is missed.

Ten constants are fitted for the A2 cards and ten for the A3: four efficiencies and six times. A
profile's `error` is the larger of its cards' median errors in TTFT and TPOT. Under load on A2 the
estimated TTFT is too low, because the sources' means include a slow first wave of requests, which
we do not model.
"""

import argparse
import functools
import math
import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ascend_serving.cli.flags import parse_simulated_line, prepare_for_simulating
from ascend_serving.planning.workers import run_all
from ascend_serving.profiles.estimate.costs import estimate
from ascend_serving.profiles.profile import Profile
from ascend_serving.scheduler.cost.model import Work
from ascend_serving.traces.clients import OpenLoop
from ascend_serving.traces.trace import Trace
from benchmarks.ascend_runs import Measured, read_runs

TARGETS = {"ttft": 0.25, "tpot": 0.2}
# Where the fit starts, and is drawn back to where the runs say little.
PRIOR = {
    "memory_efficiency": 0.6,
    "compute_efficiency": 0.7,
    "attention_efficiency": 0.45,
    "link_efficiency": 0.6,
    "link_latency_us": 20,
    "layer_us": 60,
    "eager_layer_us": 2000,
    "eager_experts_us": 1000,
    "piecewise_layer_us": 800,
    "request_us": 30,
}
FAMILIES = {"A2": ("910b2", "910b3"), "A3": ("a3",)}
_TOWARDS_PRIOR, _TOWARDS_EACH_OTHER = 0.15, 0.5
_TYPICAL_ERROR, _ROUNDS, _NUDGE = 0.1, 8, 0.02
_BUDGET = 8192
# Requests reach the engine one by one, and too late for the step planned as the last one ended.
_ON_ITS_WAY = 0.002
Constants = dict[str, dict[str, float]]  # by family


def family_of(run: Measured) -> str:
    return next(family for family, cards in FAMILIES.items() if run.card in cards)


def profile_of(run: Measured, constants: Constants) -> Profile:
    """Some runs do not fit by our rough account of memory, and the cache plays no part in them."""
    card = run.deployment.card.model_copy(update=constants[family_of(run)] | {"memory_gib": 1000})
    profile = estimate(replace(run.deployment, card=card), run.name)
    return profile.model_copy(update={"kv_tokens": 2_000_000})


def by_arithmetic(run: Measured, profile: Profile) -> dict[str, float]:
    """The figures that need no simulation, which is too slow to fit with."""
    if run.step:
        return dict.fromkeys(run.figures, profile.seconds(run.step))
    batch = run.clients or round(run.rate * run.output * run.figures["tpot"])
    decodes = Work(batch, context=batch * (run.prompt + run.output // 2))
    step = profile.seconds(decodes)
    prefill = profile.seconds(decodes.with_chunk(0, run.prompt)) - step
    # Answers of one length start together, and then each meets only the prompts after its own.
    prompts = (batch - 1) / (1 if run.spread else 2)
    figures = {"tpot": step + prompts * prefill / run.output}
    if run.clients == 1 and "ttft" in run.figures:
        figures["ttft"] = profile.seconds(Work().with_chunk(0, run.prompt))
    return figures


def fit(runs: Sequence[Measured]) -> Constants:
    """Gauss-Newton on log errors. A model with many rows does not outvote one with few."""
    count, prior = len(PRIOR), np.log(list(PRIOR.values()))
    highest = np.array([0 if name.endswith("efficiency") else math.inf for name in PRIOR])

    def constants(point: np.ndarray) -> Constants:
        values = np.exp(np.minimum(prior + point.reshape(-1, count), highest))
        return {f: dict(zip(PRIOR, v, strict=True)) for f, v in zip(FAMILIES, values, strict=True)}

    def errors(point: np.ndarray) -> np.ndarray:
        fitted, setups = constants(point), {run.setup: run for run in runs}
        profiles = {setup: profile_of(run, fitted) for setup, run in setups.items()}
        return np.array(
            [
                math.log(seconds / run.figures[name])
                for run in runs
                for name, seconds in by_arithmetic(run, profiles[run.setup]).items()
            ]
        )

    point, eye = np.zeros(len(FAMILIES) * count), np.eye(count)
    start = constants(point)
    rows = [(run, name) for run in runs for name in by_arithmetic(run, profile_of(run, start))]
    kinds = [(run.model, run.deployment.graphs, name) for run, name in rows]
    votes = np.array([kinds.count(kind) ** -0.5 for kind in kinds])
    pull = np.vstack(
        [_TOWARDS_PRIOR * np.eye(len(point)), _TOWARDS_EACH_OTHER * np.hstack([eye, -eye])]
    )
    for _ in range(_ROUNDS):
        now = errors(point)
        # A row has one family, so one nudge serves for both.
        both = np.array([now - errors(point - _NUDGE * np.tile(axis, 2)) for axis in eye])
        slopes = np.vstack([both * [family_of(run) == f for run, _ in rows] for f in FAMILIES])
        # Beyond the typical error a row pulls no harder, so a run that went wrong does little harm.
        weights = np.sqrt(votes * _TYPICAL_ERROR / np.maximum(np.abs(now), _TYPICAL_ERROR))
        system = np.vstack([weights[:, None] * slopes.T / _NUDGE, pull])
        point -= 0.8 * np.linalg.lstsq(system, np.append(weights * now, pull @ point))[0]
        point = np.minimum(point, np.tile(highest - prior, len(FAMILIES)))
    return constants(point)


class FixedClients(OpenLoop):
    """As `vllm bench serve --max-concurrency`: the next request is sent when one has ended."""

    def __init__(self, trace: Trace, clients: int) -> None:
        super().__init__(trace)
        self._later, self._last = iter(self.records), 0.0
        for record in self.records:
            record.arrival = math.inf
        for _ in range(clients):
            self.ended(0, 0.0)

    def ended(self, number: int, now: float) -> None:
        if record := next(self._later, None):
            record.arrival = self._last = max(now, self._last) + _ON_ITS_WAY


def simulated(run: Measured, profile: Profile) -> dict[str, float]:
    from ascend_serving.simulation.coasting import Coasting
    from ascend_serving.simulation.replica import make_replica

    if run.step:
        return by_arithmetic(run, profile)
    generator, count = np.random.default_rng(0), min(run.requests, 10 * run.clients or run.requests)
    lengths = [
        np.rint(mean * generator.uniform(1 - run.spread, 1 + run.spread, count)).astype(int)
        for mean in (run.prompt, run.output)
    ]
    arrivals = np.cumsum(generator.exponential(1 / run.rate if run.rate else 0, count))
    trace = Trace(arrivals - arrivals[0], *lengths)
    line = parse_simulated_line([f"--max-num-batched-tokens={_BUDGET}"])
    line.enable_prefix_caching = False
    clients = FixedClients(trace, run.clients) if run.clients else trace
    records = Coasting(clients, make_replica(line, profile)).run().records
    typical = statistics.median if run.rate else statistics.fmean
    return {name: typical([getattr(each, name) for each in records]) for name in run.figures}


def left_out(runs: Sequence[Measured], model: str) -> list[tuple[str, str, float]]:
    """Prints this model's rows. Returns the family, figure and error of each."""
    constants, found = fit([run for run in runs if run.model != model]), []
    for run in (run for run in runs if run.model == model):
        words = []
        for name, seconds in simulated(run, profile_of(run, constants)).items():
            found.append((family_of(run), name, error := seconds / run.figures[name] - 1))
            measured = run.figures[name] * 1e3
            words.append(f"{name.upper()} {seconds * 1e3:.1f} for {measured:.1f} ms, {error:+.0%}")
        print(f"{run.name}: {'; '.join(words)}", flush=True)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("configs", type=Path)
    options = parser.parse_args()
    prepare_for_simulating()
    runs, unusable = read_runs(options.table, options.configs)
    for fault, count in unusable.most_common():
        print(f"{count} rows left out: {fault}")
    models = sorted({run.model for run in runs})
    parts = run_all([functools.partial(left_out, runs, model) for model in models])
    print(f"{len(runs)} runs of {len(models)} models")
    for family, constants in fit(runs).items():
        print(family, ", ".join(f"{name}: {value:.3g}" for name, value in constants.items()))
    is_missed = False
    for figure, target in TARGETS.items():
        for families in (*([family] for family in FAMILIES), list(FAMILIES)):
            errors = [
                e for part in parts for f, name, e in part if name == figure and f in families
            ]
            median, worst = np.quantile(np.abs(errors), [0.5, 0.9])
            print(
                f"{figure.upper()} on {' and '.join(families)}: {len(errors)} rows, median error "
                f"{median:.0%}, nine in ten within {worst:.0%}, bias {np.median(errors):+.0%}"
            )
        is_missed |= median > target
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())

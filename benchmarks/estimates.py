"""How far are estimated profiles from runs on real cards?

    python -m benchmarks.estimates MEASURED [--aiconfigurator CHECKOUT]

MEASURED has a folder for each of LLMServingSim's example runs on RTX PRO 6000 cards, with its
`meta.json` and `requests.jsonl`. Each run's requests go through vLLM's scheduler in simulation,
with its launch flags. Exits 1 if a mean TPOT or a throughput is off by over 15%.

The runs are in `bench/examples/` of casys-kaist/LLMServingSim at 5daddb2, and were measured at
KAIST with vLLM 0.19. The default constants were chosen with their kernel timings in view.

CHECKOUT is ai-dynamo/aiconfigurator at 095f58a, which publishes vLLM's mean TPOT on H100 and H200
at fixed concurrency. Those rows had no part in the constants. Each is compared with a steady
batch's step, plus its share of prefill. That charges each answer with the prefill of a whole batch,
which may overstate the error for long prompts with short answers. Thirteen Qwen3-235B rows name a
single card, which cannot hold that model, and count as misses.
"""

import argparse
import json
import sys
from pathlib import Path

import pandas as pd

from ascend_serving.cli.flags import parse_simulated_line, prepare_for_simulating
from ascend_serving.planning.reports.report import make_report
from ascend_serving.planning.score import Goal
from ascend_serving.profiles.estimate.card import read_card
from ascend_serving.profiles.estimate.costs import estimate
from ascend_serving.profiles.estimate.deployment import Deployment
from ascend_serving.profiles.estimate.model import describe
from ascend_serving.profiles.estimate.precision import FORMATS, Precision, of_checkpoint
from ascend_serving.scheduler.cost.model import Work
from ascend_serving.scheduler.job import Target
from ascend_serving.traces.trace import Trace
from tests.support.model_kinds import PUBLISHED

TOLERANCE = 0.15
# The rows name these models by a repository for which the checkout has no config.
SAME_CONFIG = {
    "meta-llama/Llama-3.1-70B": "meta-llama/Meta-Llama-3.1-70B",
    "nvidia/Llama-3.1-8B-Instruct-FP8": "meta-llama/Meta-Llama-3.1-8B",
}


def against_run(run: Path) -> float:
    """Prints the errors, and returns the larger of TPOT's and throughput's."""
    from ascend_serving.simulation.loop import Simulation
    from ascend_serving.simulation.replica import make_replica

    launch = json.loads((run / "meta.json").read_text())["engine_kwargs"]
    real = pd.DataFrame(map(json.loads, (run / "requests.jsonl").read_text().splitlines()))
    real = real.sort_values("queued_ts")
    columns = real.queued_ts - real.queued_ts.min(), real.input_toks, real.output_toks
    trace = Trace(*(column.to_numpy() for column in columns))
    deployment = Deployment(
        describe(next(config for name, config in PUBLISHED.items() if name in launch["model"])),
        read_card("rtx-pro-6000"),
        Precision(),
        launch["tensor_parallel_size"],
        launch["data_parallel_size"],
        launch["enable_expert_parallel"],
    )
    flags = [f"--{name}={launch[name]}" for name in ("max_num_seqs", "max_num_batched_tokens")]
    replica = make_replica(parse_simulated_line(flags), estimate(deployment, run.name))
    report = make_report(Simulation(trace, replica).run(), Goal(Target()))
    if report.completed < len(real):
        sys.exit(f"Some requests failed: {report.error_messages}")

    gaps = (real.last_token_ts - real.first_token_ts) / (real.output_toks - 1)
    seconds = real.last_token_ts.max() - real.queued_ts.min()
    waits = real.first_token_ts - real.queued_ts
    figures = {
        "mean TPOT ms": (gaps.mean() * 1e3, report.tpot_ms.mean),
        "tokens/s": (real.output_toks.sum() / seconds, report.output_tokens_per_s),
        "mean TTFT ms": (waits.mean() * 1e3, report.ttft_ms.mean),
    }
    for name, (measured, ours) in figures.items():
        print(f"{run.name} {name}: {measured:.1f}, ours {ours:.1f}, {ours / measured - 1:+.1%}")
    return max(abs(ours / measured - 1) for measured, ours in list(figures.values())[:2])


def against_published_rows(checkout: Path) -> None:
    """Every row for one vLLM server on H100 or H200. Each holds a fixed number of requests."""
    rows = pd.read_csv(next(checkout.rglob("silicon_sample.csv")))
    rows = rows.query("backend == 'vllm' and mode == 'agg' and system in ('h100_sxm', 'h200_sxm')")
    rows = rows.fillna({"attention_dp_size": 1})
    configs = {}
    for name in set(rows.model_path):
        file = SAME_CONFIG.get(name, name).replace("/", "--") + "_config.json"
        configs[name] = json.loads(next(checkout.rglob(file)).read_text())
    error = rows.apply(lambda row: _tpot_ms(row, configs[row.model_path]), axis=1)
    error = error / rows.silicon_tpot_ms - 1
    for name, errors in [*error.groupby(rows.model_path), ("all", error)]:
        print(
            f"{name:34} {len(errors):4} rows, median error {errors.median():+.0%}, "
            f"{(errors.abs() <= TOLERANCE).mean():.0%} within {TOLERANCE:.0%}"
        )


def _tpot_ms(row: pd.Series, config: dict) -> float:
    """A decode step of the requests that fit, and its part of the others' prefill."""
    fp8 = Precision(FORMATS["fp8"], FORMATS["fp8"])
    ranks, context = int(row.attention_dp_size), int(row.isl + row.osl // 2)
    deployment = Deployment(
        describe(config),
        read_card(row.system.removesuffix("_sxm")),
        fp8 if row.precision == "fp8" else of_checkpoint(config, None),
        int(row.tp_size),
        ranks,
        row.moe_ep_size > 1,
        mean_context=context,
    )
    if deployment.kv_tokens < context:
        return float("nan")  # It would be refused, which counts as a miss.
    profile = estimate(deployment, row.model_path)
    batch = max(1, min(int(row.batch_size) // ranks, profile.kv_tokens // context))
    decodes = Work(decodes=batch, context=batch * context)
    step = profile.seconds(decodes)
    prefill = profile.seconds(decodes.with_chunk(0, int(row.isl))) - step
    return (step + (batch - 1) / row.osl * prefill) * 1e3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measured", type=Path)
    parser.add_argument("--aiconfigurator", type=Path, help="a checkout, for its measured rows")
    options = parser.parse_args()
    if not (runs := sorted(file.parent for file in options.measured.glob("*/meta.json"))):
        parser.error(f"{options.measured} has no run")
    prepare_for_simulating()
    if options.aiconfigurator:
        against_published_rows(options.aiconfigurator)
    return int(max(map(against_run, runs)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())

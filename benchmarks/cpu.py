"""The real-engine figures in docs/benchmarks.md, on this machine's CPU.

    python -m benchmarks.cpu schedulers azure2023_conv.csv
    python -m benchmarks.cpu bystanders azure2023_conv.csv
    python -m benchmarks.cpu batching azure2023_conv.csv

`schedulers` replays the trace under vLLM's scheduler at each budget and under ours at each target,
then holds the simulator against our runs. `bystanders` times a first token beside an impossible
target, and after a pause of the engine. `batching` compares the server's throughput with
`transformers` static batching.

The published run of `schedulers` has --runs 1 --requests 60 --load 0.6. Prompts are scaled by 0.2
and outputs by 0.1, and vLLM's budgets are 256, 512 and 2,048. Both schedulers use our CPU platform,
and share two cores with the client. A lone decode step took 24 ms, and the rate was 3.56 requests a
second.
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import openai

from ascend_serving.planning.reports.report import Report, make_report
from ascend_serving.planning.score import Goal
from ascend_serving.scheduler.job import Target
from ascend_serving.traces.clients import OpenLoop
from ascend_serving.traces.formats.files import read_trace
from ascend_serving.traces.replay import Server, replay
from ascend_serving.traces.trace import Trace
from benchmarks.real_server import MODEL, command, server

BUDGETS = (256, 512, 2048)
COMMON = ["--no-enable-prefix-caching", "--max-num-seqs", "128", "--kv-cache-memory-bytes", "2G"]
# The targets, in lone decode steps, so that they suit any machine.
TTFT_STEPS, TPOT_STEPS = 60, (3, 1.6)


def lengths(options: argparse.Namespace) -> list[Any]:
    scales = ["--prompt-scale", options.prompt_scale, "--output-scale", options.output_scale]
    return [options.trace, "--requests", options.requests, "--skip", options.skip, *scales]


def warm_up(url: str, options: argparse.Namespace) -> None:
    few = ["--requests", 8, "--rate", 2, "--seed", 99]
    command("replay", *lengths(options), *few, "--url", url, "--json")


def scaled_trace(options: argparse.Namespace) -> Trace:
    trace = read_trace(options.trace).window(options.skip, options.requests)
    return trace.scaled(options.prompt_scale, options.output_scale)


def ours(target: Target) -> list[str]:
    slo = {"ttft_ms": target.ttft * 1e3, "tpot_ms": target.tpot * 1e3}
    keys = {"enabled": True, "chunked_prefill_enabled": True, "slo": slo}
    return ["--additional-config", json.dumps({"ascend_scheduler_config": keys})]


def stream(url: str, words: int, max_tokens: int, **xargs: float) -> Any:
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": "word " * words}],
        max_tokens=max_tokens,
        stream=True,
        extra_body={"ignore_eos": True, "vllm_xargs": xargs},
    )


def median_gap(url: str) -> float:
    times = [time.perf_counter() for _ in stream(url, 50, 40)]
    return statistics.median(b - a for a, b in pairwise(times))


def schedulers(options: argparse.Namespace) -> None:
    trace, runs = scaled_trace(options), {}

    def measure(name: str, url: str) -> None:
        runs[name] = [
            asyncio.run(replay(OpenLoop(trace.at_rate(rate)), Server(url), seed))
            for seed in range(options.runs)
        ]

    for budget in BUDGETS:
        name, flags = f"vllm-{budget}", ["--max-num-batched-tokens", str(budget)]
        with server([*COMMON, *flags], options.results / f"{name}.log") as running:
            warm_up(running.url, options)
            if not runs:
                step = median_gap(running.url)
                queued = trace.window(0, len(trace) // 2).at_rate(float("inf"))
                saturated = (
                    len(queued)
                    / asyncio.run(replay(OpenLoop(queued), Server(running.url))).duration
                )
                rate = options.load * saturated
                print(f"a lone decode step: {step * 1e3:.0f} ms; {rate:.2f} requests a second")
            measure(name, running.url)

    for steps in TPOT_STEPS:
        target, profile = Target(TTFT_STEPS * step, steps * step), options.results / "cpu.yaml"
        with server([*COMMON, *ours(target)], options.results / "ours.log") as running:
            warm_up(running.url, options)
            measure("ours", running.url)
            command("profile", "--url", running.url, "--output", profile)
        print(f"TTFT {target.ttft:.1f} s, TPOT {steps} steps ({target.tpot * 1e3:.0f} ms):")
        for name, each in runs.items():
            reports = [make_report(run, Goal(target)) for run in each]
            shares = ", ".join(f"{report.attainment:.1%}" for report in reports)
            wait = max(report.ttft_ms.max for report in reports) / 1e3
            tokens = key_figures(reports)["throughput"]
            print(f"  {name}: {shares}; {tokens:.1f} tokens/s; worst wait {wait:.1f} s", flush=True)

        traffic = [*lengths(options), "--rate", rate, "--json", "--profile", profile]
        simulated = key_figures([Report(**command("simulate", *traffic, *COMMON, *ours(target)))])
        real = key_figures([make_report(run, Goal(target)) for run in runs["ours"]])
        gaps = ", ".join(f"{key} {simulated[key] / real[key] - 1:+.0%}" for key in real)
        print(f"  simulate against replay, ours: {gaps}", flush=True)


def key_figures(reports: list[Report]) -> dict[str, float]:
    return {
        "median TTFT": statistics.median(report.ttft_ms.p50 for report in reports),
        "median TPOT": statistics.median(report.tpot_ms.p50 for report in reports),
        "throughput": statistics.median(report.output_tokens_per_s for report in reports),
    }


def bystanders(options: argparse.Namespace) -> None:
    def first_token(situation: str) -> None:
        started = time.perf_counter()
        list(stream(url, 100, 1))
        print(f"{situation}: a first token in {time.perf_counter() - started:.2f} s", flush=True)

    with server([*COMMON, *ours(Target(5, 1))], options.results / "ours.log") as running:
        warm_up(url := running.url, options)
        with contextlib.ExitStack() as streams:
            for _ in range(32):
                streams.enter_context(stream(url, 10, 1500))
            step = median_gap(url)
            # The same stream joins with and without its impossible target, twice over.
            for xargs in [{}, {"tpot_ms": round(750 * step)}] * 2:
                with stream(url, 10, 1500, **xargs):
                    time.sleep(3)
                    first_token(f"33 streams at {step * 1e3:.0f} ms, of which one asks for {xargs}")
        with stream(url, 10, 1500):
            first_token("beside one stream")
            engine = max(running.family, key=lambda process: process.memory_info().rss)
            engine.suspend()
            time.sleep(19)
            engine.resume()
            first_token("after a pause of 19 s")


def batching(options: argparse.Namespace) -> None:
    config = json.dumps(
        {"ascend_scheduler_config": {"enabled": True, "chunked_prefill_enabled": True}}
    )
    flags = ["--max-num-seqs", str(options.batch), "--additional-config", config]
    with server(flags, options.results / "batching.log") as running:
        warm_up(url := running.url, options)
        report = command("replay", *lengths(options), "--rate", "inf", "--url", url, "--json")
    served, static = report["output_tokens_per_s"], static_batching(options)
    print(f"output tokens/s at batch {options.batch}: ours {served:.1f}, transformers {static:.1f}")
    print(f"ratio: {served / static:.2f}x")


def static_batching(options: argparse.Namespace) -> float:
    """Each batch runs until its longest answer ends. Only the tokens asked for count."""
    import torch
    from transformers import AutoModelForCausalLM

    trace = scaled_trace(options)
    dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    model.generate(torch.ones(2, 32, dtype=torch.long), max_new_tokens=4, pad_token_id=0)
    started = time.perf_counter()
    for first in range(0, len(trace), options.batch):
        rows = range(first, min(first + options.batch, len(trace)))
        prompts = [torch.tensor(trace.prompt_tokens(row, 0)) for row in rows]
        ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
        longest = int(trace.outputs[rows].max())
        model.generate(
            ids, attention_mask=ids != 0, min_new_tokens=longest, max_new_tokens=longest,
            do_sample=False, pad_token_id=0,
        )  # fmt: skip
    return float(trace.outputs.sum() / (time.perf_counter() - started))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("benchmark", choices=["schedulers", "bystanders", "batching"])
    add("trace", type=Path)
    add("--requests", type=int, default=80)
    add("--skip", type=int, default=0)
    add("--prompt-scale", type=float, default=0.2)
    add("--output-scale", type=float, default=0.1)
    add("--load", type=float, default=0.65, help="the rate, as a part of vLLM's saturated one")
    add("--runs", type=int, default=3)
    add("--batch", type=int, default=16)
    add("--results", type=Path, default=Path("results"))
    options = parser.parse_args()
    options.results.mkdir(exist_ok=True)
    benchmarks = {"schedulers": schedulers, "bystanders": bystanders, "batching": batching}
    benchmarks[options.benchmark](options)


if __name__ == "__main__":
    main()

"""The real-engine figures in docs/benchmarks.md, on this machine's CPU.

    python scripts/bench_cpu.py schedulers azure2023_conv.csv --rate R
    python scripts/bench_cpu.py batching azure2023_conv.csv

`schedulers` replays the trace under vLLM's scheduler at each budget and under ours, then fits a
profile and holds the simulator against those runs. `batching` compares the server's throughput with
`transformers` static batching.
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

from real_server import MODEL, command, server

BUDGETS = (256, 512, 2048)


def lengths(options: argparse.Namespace) -> list[Any]:
    scales = ["--prompt-scale", options.prompt_scale, "--output-scale", options.output_scale]
    return [options.trace, "--requests", options.requests, "--skip", options.skip, *scales]


def warm_up(url: str, options: argparse.Namespace) -> None:
    few = ["--requests", 8, "--rate", 2, "--seed", 99]
    command("replay", *lengths(options), *few, "--url", url, "--json")


def schedulers(options: argparse.Namespace) -> None:
    slo = {"ttft_ms": options.ttft_ms, "tpot_ms": options.tpot_ms}
    keys = {"enabled": True, "chunked_prefill_enabled": True, "slo": slo}
    lines = {f"vllm-{budget}": ["--max-num-batched-tokens", str(budget)] for budget in BUDGETS}
    lines["ours"] = ["--additional-config", json.dumps({"ascend_scheduler_config": keys})]
    common = ["--no-enable-prefix-caching", "--max-num-seqs", "128"]
    traffic = [*lengths(options), "--rate", options.rate, "--json"]
    traffic += ["--ttft-ms", options.ttft_ms, "--tpot-ms", options.tpot_ms]
    profile = options.results / "cpu.yaml"

    # Rounds take turns, so that a slow spell of the machine does not fall on one scheduler.
    reports: dict[str, list[Any]] = {name: [] for name in lines}
    for seed in range(options.runs):
        for name, flags in lines.items():
            with server([*common, *flags], options.results / f"{name}.log") as running:
                warm_up(url := running.url, options)
                saved = ["--label", name, "--output", options.results / f"{name}-{seed}.json"]
                report = command("replay", *traffic, "--url", url, "--seed", seed, *saved)
                reports[name].append(report)
                wait = report["ttft_ms"]["max"] / 1000
                print(f"{name}, run {seed}: {report['attainment']:.1%}, worst wait {wait:.1f} s")
                print(f"  {running.resident_gib:.1f} GiB resident", flush=True)
                if name == "ours":
                    command("profile", "--url", url, "--output", profile.with_stem(f"cpu-{seed}"))

    medians = {
        name: statistics.median(r["attainment"] for r in runs) for name, runs in reports.items()
    }
    print("medians:", ", ".join(f"{name} {share:.1%}" for name, share in medians.items()))
    ours = medians.pop("ours")
    print(f"ours leads vLLM's best by {100 * (ours - max(medians.values())):.1f} points")

    for name, flags in lines.items():
        simulated = [
            command(
                "simulate",
                *traffic,
                "--profile",
                profile.with_stem(f"cpu-{seed}"),
                "--seed",
                seed,
                *common,
                *flags,
            )
            for seed in range(options.runs)
        ]
        real, virtual = (key_figures(runs) for runs in (reports[name], simulated))
        gaps = ", ".join(f"{key} {virtual[key] / real[key] - 1:+.0%}" for key in real)
        print(f"simulate against replay, {name}: {gaps}", flush=True)


def key_figures(reports: list[Any]) -> dict[str, float]:
    return {
        "median TTFT": statistics.median(report["ttft_ms"]["p50"] for report in reports),
        "median TPOT": statistics.median(report["tpot_ms"]["p50"] for report in reports),
        "throughput": statistics.median(report["output_tokens_per_s"] for report in reports),
    }


def batching(options: argparse.Namespace) -> None:
    config = json.dumps(
        {"ascend_scheduler_config": {"enabled": True, "chunked_prefill_enabled": True}}
    )
    flags = ["--max-num-seqs", str(options.batch), "--additional-config", config]
    with server(flags, options.results / "batching.log") as running:
        warm_up(url := running.url, options)
        report = command("replay", *lengths(options), "--rate", "inf", "--url", url, "--json")
    ours, static = report["output_tokens_per_s"], static_batching(options)
    print(f"output tokens/s at batch {options.batch}: ours {ours:.1f}, transformers {static:.1f}")
    print(f"ratio: {ours / static:.2f}x")


def static_batching(options: argparse.Namespace) -> float:
    """Each batch runs until its longest answer ends. Only the tokens asked for count."""
    import torch
    from transformers import AutoModelForCausalLM

    from ascend_serving.bench.trace_file import read_trace

    trace = read_trace(options.trace).window(options.skip, options.requests)
    trace = trace.scaled(options.prompt_scale, options.output_scale)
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
    add("benchmark", choices=["schedulers", "batching"])
    add("trace", type=Path)
    add("--requests", type=int, default=80)
    add("--skip", type=int, default=0)
    add("--prompt-scale", type=float, default=0.2)
    add("--output-scale", type=float, default=0.1)
    add("--rate", type=float, default=0.9, help="set it so that vLLM's best meets 50-75%%")
    add("--ttft-ms", type=float, default=6000)
    add("--tpot-ms", type=float, default=300, help="about twice a lone decode step")
    add("--runs", type=int, default=7)
    add("--batch", type=int, default=16)
    add("--results", type=Path, default=Path("results"))
    options = parser.parse_args()
    options.results.mkdir(exist_ok=True)
    {"schedulers": schedulers, "batching": batching}[options.benchmark](options)


if __name__ == "__main__":
    main()

"""Scripted agents on the real engine, on this machine's CPU: some that fit its cache, and too many.

python -m benchmarks.cpu_agents [--users 4 12] [--seconds 90]

A session grows from 700 to about 1,200 tokens. Each figure is one run of 90 s in float32, and all
take about 12 minutes. vLLM runs with a budget of 128, and with one of 512, a long-prefill threshold
and cache-aware admission. The published run had a TTFT of 1.1 s and a TPOT of 109 ms.
"""

import argparse
import json
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import openai

from ascend_serving.planning.score import Goal
from ascend_serving.scheduler.job import Target
from ascend_serving.traces.run import Outcome, Record
from benchmarks.cpu import median_gap
from benchmarks.real_server import MODEL, server

_FIRST_PROMPT, _TURNS, _KV_TOKENS = 700, 12, 6144  # a session ends near 1,200 tokens
# In float32, so that how a prompt is chunked seldom changes a greedy token.
_COMMON = (
    "--dtype float32 --max-model-len 2048 --kv-cache-memory-bytes 1G --block-size 128 "
    f"--num-gpu-blocks-override {_KV_TOKENS // 128}"
)
_STOCK = {
    "vllm-128": "--max-num-batched-tokens 128 --max-num-seqs 64",
    "vllm-512": "--max-num-batched-tokens 512 --long-prefill-token-threshold 256 "
    "--cache-aware-admission-window 64",
}
_TTFT_STEPS, _TPOT_STEPS = 40, 4  # in lone decode steps, so that they suit any machine
Answers = dict[tuple[str, int], tuple[Record, str]]  # by user and turn


def script(user: str) -> Iterator[tuple[list[int], int, float]]:
    """Each turn's prompt, the length of its answer, and the pause after it."""
    generator = random.Random(user)
    for session in count():
        prompt = generator.choices(range(1000, 9000), k=_FIRST_PROMPT)
        for _ in range(_TURNS if session else generator.randint(1, _TURNS)):
            yield prompt, generator.randint(6, 18), generator.lognormvariate(0.5, 0.4)
            prompt = prompt + generator.choices(range(1000, 9000), k=generator.randint(10, 70))


def run_user(url: str, user: str, until: float) -> Answers:
    client, answers = openai.OpenAI(base_url=f"{url}/v1", api_key="none"), Answers()
    for turn, (prompt, tokens, pause) in enumerate(script(user)):
        if (now := time.perf_counter()) > until:
            break
        record, text = Record(now, len(prompt), tokens, output_tokens=tokens), ""
        for chunk in client.completions.create(
            model=MODEL,
            prompt=prompt,
            max_tokens=tokens,
            temperature=0,
            stream=True,
            extra_body={"ignore_eos": True},
        ):
            record.token_times.append(time.perf_counter())
            text += chunk.choices[0].text
        record.outcome, answers[user, turn] = Outcome.COMPLETED, (record, text)
        time.sleep(pause)
    return answers


def measure(url: str, users: int, seconds: float, target: Target) -> tuple[str, Answers]:
    """The first quarter of the time, in which every session is cold, is not scored."""
    until, answers = time.perf_counter() + seconds, Answers()
    with ThreadPoolExecutor(users) as pool:
        for each in pool.map(lambda n: run_user(url, f"{n} of {users}", until), range(users)):
            answers |= each
    scored = 0.75 * seconds
    records = [r for r, _ in answers.values() if until - scored < r.token_times[-1] <= until]
    wait = max(record.ttft for record, _ in answers.values())
    return (
        f"{60 * len(records) / scored:.1f} turns a minute, "
        f"{Goal(target).score(records).attainment:.0%} within target, worst wait {wait:.1f} s"
    ), answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, nargs="+", default=(4, 12))
    parser.add_argument("--seconds", type=float, default=90, help="for each number of users")
    parser.add_argument("--results", type=Path, default=Path("results"))
    options = parser.parse_args()
    options.results.mkdir(exist_ok=True)
    target, texts = Target(), dict[tuple[str, int], str]()
    for name in (*_STOCK, "ours"):
        keys = {"enabled": True, "chunked_prefill_enabled": True, "constraints": "engine"}
        slo = {"ttft_ms": target.ttft * 1e3, "tpot_ms": target.tpot * 1e3}
        ours = ["--additional-config", json.dumps({"ascend_scheduler_config": keys | {"slo": slo}})]
        flags = _COMMON.split() + (_STOCK[name].split() if name in _STOCK else ours)
        with server(flags, options.results / f"{name}.log") as running:
            step = min(median_gap(running.url) for _ in range(2))
            if not texts:
                target = Target(_TTFT_STEPS * step, _TPOT_STEPS * step)
                print(f"TTFT {target.ttft:.1f} s, TPOT {target.tpot * 1e3:.0f} ms")
            for users in options.users:
                figures, answers = measure(running.url, users, options.seconds, target)
                same = [texts[key] == text for key, (_, text) in answers.items() if key in texts]
                texts = {key: text for key, (_, text) in answers.items()} | texts
                alike = f"; {sum(same)} of {len(same)} answers as before" * bool(same)
                print(f"{name}, {users} users: {figures}{alike}", flush=True)


if __name__ == "__main__":
    main()

"""Faults and load, against the real server on loopback. Exits 1 if any check fails.

    python scripts/bench_faults.py [--only soak,prometheus,fuzz,client,router,steps] [--minutes 20]

It needs `prometheus` on PATH. uv fetches schemathesis, guidellm and vllm-router.
"""

import argparse
import asyncio
import json
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from typing import Any

import httpx
import yaml
from real_server import MODEL, Service, command, free_port, server, service
from soak import PROPER, soak

from ascend_serving.bench.trace import synthetic

ROOT = Path(__file__).resolve().parents[1]
RESULTS = Path("results").resolve()
SCALES = (0.15, 0.1)
KEYS = {
    "enabled": True,
    "chunked_prefill_enabled": True,
    "constraints": "engine",
    "policy": "wfq",
    "slo": {"ttft_ms": 3000, "tpot_ms": 300},
    "overload": {"max_queued_requests": 96, "max_wait_ms": 30_000},
    "tenants": {"a": {"weight": 3, "max_running": 12, "max_queued": 64}, "b": {}},
}
LINE = ["--max-model-len", "4096", "--max-num-seqs", "32", "--kv-cache-memory-bytes", "200M"]
LINE += ["--additional-config", json.dumps({"ascend_scheduler_config": KEYS})]
MEMORY_SLACK = 1.03
failures = []


def check(holds: Any, text: str) -> None:
    print(f"{'ok' if holds else 'FAILED':<7}{text}", flush=True)
    if not holds:
        failures.append(text)


def tool(package: str, *words: Any) -> list[str]:
    return ["uv", "tool", "run", "--quiet", "--from", package, *map(str, words)]


def succeeds(words: list[str], log: str) -> bool:
    with (RESULTS / log).open("w") as file:
        return not subprocess.run(
            words, stdout=file, stderr=file, cwd=RESULTS, timeout=900
        ).returncode


def engine_status(running: Service) -> dict[str, Any]:
    return httpx.get(f"{running.url}/v1/ascend_serving/status", timeout=60).json()["engines"][0]


def check_soak(running: Service, minutes: float) -> None:
    sample = ["synthetic", "--requests", 60, "--rate", "inf", "--seed", 1, "--url", running.url]
    report = command(
        "replay", *sample, "--prompt-scale", SCALES[0], "--output-scale", SCALES[1], "--json"
    )
    rate = 3 * report["requests_per_s"]
    trace = synthetic(int(rate * minutes * 60), 0).scaled(*SCALES).at_rate(rate)
    with ThreadPoolExecutor() as threads:
        traffic, memory = threads.submit(asyncio.run, soak(running.url, trace)), []
        while not traffic.done():
            memory.append(running.resident_gib)
            time.sleep(1)
    endings = traffic.result()
    check(set(endings) <= set(PROPER), f"{minutes:g} min at {rate:.1f}/s: {dict(endings)}")
    quarter = len(memory) // 4
    peaks = [round(max(memory[i * quarter : (i + 1) * quarter]), 3) for i in range(4)]
    check(peaks[3] < peaks[1] * MEMORY_SLACK, f"peak GiB resident in each quarter: {peaks}")

    time.sleep(3)
    status = engine_status(running)
    held = {name: status[name] for name in ("running", "kv_usage", "queued_tokens")}
    check(not any([*held.values(), *status["waiting"].values()]), f"held afterwards: {held}")
    quota = KEYS["tenants"]["a"]["max_running"]
    body = {"prompt": "a", "user": "a", "n": quota, "max_tokens": 300, "ignore_eos": True}
    with httpx.stream(
        "POST", f"{running.url}/v1/completions", json=body | {"stream": True}, timeout=60
    ):
        deadline = time.monotonic() + 60
        while (status := engine_status(running))["running"] < quota and time.monotonic() < deadline:
            time.sleep(0.5)
    free = status["running"] == quota
    check(free, f"a tenant then runs {status['running']} of {quota}; waiting: {status['waiting']}")


def prometheus_for(running: Service) -> Any:
    target = {"targets": [running.url.removeprefix("http://")]}
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
        "rule_files": [str(ROOT / "deploy/alerts.yaml")],
        "scrape_configs": [{"job_name": "ascend-serving", "static_configs": [target]}],
    }
    (RESULTS / "prometheus.yaml").write_text(yaml.safe_dump(config))
    shutil.rmtree(RESULTS / "series", ignore_errors=True)
    line = [
        "prometheus",
        f"--config.file={RESULTS}/prometheus.yaml",
        f"--storage.tsdb.path={RESULTS}/series",
    ]
    return service(
        lambda port: [*line, f"--web.listen-address=127.0.0.1:{port}"],
        RESULTS / "prometheus.log",
        "/-/ready",
    )


def check_queries(prometheus: Service) -> None:
    def has_numbers(query: str) -> bool:
        query = query.replace("$__rate_interval", "5m").replace("$instance", ".*")
        reply = httpx.get(
            f"{prometheus.url}/api/v1/query", params={"query": query}, timeout=60
        ).json()
        return any(row["value"][1] != "NaN" for row in reply.get("data", {}).get("result", ()))

    panels = json.loads((ROOT / "deploy/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    (group,) = httpx.get(f"{prometheus.url}/api/v1/rules").json()["data"]["groups"]
    # With `bool`, a comparison gives a number whether or not the alert is due.
    queries += [re.sub(r" (>|<|==) ", r" \1 bool ", rule["query"]) for rule in group["rules"]]
    empty = [query for query in queries if not has_numbers(query)]
    check(
        not empty,
        f"{len(queries) - len(empty)} of {len(queries)} queries give numbers {empty or ''}",
    )
    states = {rule["name"]: rule["state"] for rule in group["rules"]}
    check(all(rule["health"] == "ok" for rule in group["rules"]), f"alert rules: {states}")


def check_fuzz(running: Service) -> None:
    """Our routes as the server declares them, and the fields that we read from a completion."""
    served = httpx.get(f"{running.url}/openapi.json", timeout=60).json()
    paths = {path: item for path, item in served["paths"].items() if "ascend_serving" in path}
    keys = {
        "type": "object",
        "properties": {name: {} for name in ("tenant", "session", "ttft_ms", "tpot_ms")},
    }
    fields = {
        "vllm_xargs": keys,
        "user": {"type": "string"},
        "prompt_cache_key": {},
        "priority": {"type": "integer"},
    }
    fields |= {"prompt": {"const": "a"}, "max_tokens": {"const": 1}, "stream": {"type": "boolean"}}
    body = {
        "type": "object",
        "properties": fields,
        "required": ["prompt", "max_tokens"],
        "additionalProperties": False,
    }
    header = {
        "name": "x-gateway-inference-fairness-id",
        "in": "header",
        "schema": {"type": "string"},
    }
    paths["/v1/completions"] = {
        "post": {
            "parameters": [header],
            "requestBody": {"content": {"application/json": {"schema": body}}},
            "responses": {"default": {"description": "any"}},
        }
    }
    (RESULTS / "schema.json").write_text(json.dumps(served | {"paths": paths}))
    words = ["run", "schema.json", "--url", running.url, "--checks", "not_a_server_error"]
    words += ["--max-examples", 400, "--seed", 0, "--request-timeout", 60]
    passed = succeeds(tool("schemathesis", "schemathesis", *words), "schemathesis.log")
    cases = re.findall(r"\d+ generated.*", (RESULTS / "schemathesis.log").read_text())
    check(passed, f"schemathesis finds no 5xx: {' '.join(cases)}")
    for name, content, status in (("65 MiB", b" " * (65 << 20), 413), ("deep", b"[" * 10**6, 400)):
        reply = httpx.post(f"{running.url}/v1/completions", content=content, timeout=60)
        took = reply.elapsed.total_seconds()
        check(reply.status_code == status, f"a {name} body: {reply.status_code} in {took:.2f} s")


def check_client(running: Service) -> None:
    torch = f"torch=={metadata.version('torch')}"  # which uv has already
    words = ["benchmark", "--target", running.url, "--profile", "constant", "--rate", 1]
    words += [
        "--max-requests",
        30,
        "--data",
        "prompt_tokens=64,output_tokens=16",
        "--outputs",
        "guidellm.json",
    ]
    if not succeeds(tool("guidellm==0.6.0", "--with", torch, "guidellm", *words), "guidellm.log"):
        return check(False, "guidellm failed; see results/guidellm.log")
    (run,) = json.loads((RESULTS / "guidellm.json").read_text())["benchmarks"]
    totals = run["metrics"]["request_totals"]
    return check(totals["successful"] == 30 and not totals["errored"], f"guidellm: {totals}")


def check_router(first: Service) -> None:
    def ask(url: str, session: int) -> int:
        body = {"model": MODEL, "prompt": "a", "max_tokens": 1}
        headers = {"x-session-id": f"session-{session}"}
        return httpx.post(
            f"{url}/v1/completions", json=body, headers=headers, timeout=120
        ).status_code

    def served(replica: Service) -> int:
        return sum(t["met"] + t["missed"] for t in engine_status(replica)["tenants"].values())

    def line(port: int) -> list[str]:
        words = ["--host", "127.0.0.1", "--port", port, "--policy", "consistent_hash"]
        words += ["--cb-failure-threshold", 3]
        words += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        return tool("vllm-router", "vllm-router", *words, "--worker-urls", first.url, second.url)

    with (
        server(LINE, RESULTS / "second.log") as second,
        service(line, RESULTS / "router.log") as router,
    ):
        turns = []
        for session in range(12):
            before = served(second)
            assert [ask(router.url, session) for _ in range(4)] == [200] * 4
            turns.append(served(second) - before)
        check(set(turns) == {0, 4}, f"of each session's 4 turns, the second replica served {turns}")
        for member in second.family:
            member.kill()
        statuses = [ask(router.url, session) for session in range(12)]
        check(set(statuses) == {200}, f"with that replica killed: {statuses}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="soak,prometheus,fuzz,client,router,steps")
    parser.add_argument("--minutes", type=float, default=20)
    options = parser.parse_args()
    only = set(options.only.split(","))
    if "prometheus" in only and not (shutil.which("prometheus") and "soak" in only):
        parser.error("the prometheus check needs `prometheus` on PATH, and the soak's traffic")
    RESULTS.mkdir(exist_ok=True)
    if only - {"steps"}:
        with server(LINE, RESULTS / "server.log") as running:
            with ExitStack() as stack:
                prometheus = "prometheus" in only and stack.enter_context(prometheus_for(running))
                if "soak" in only:
                    check_soak(running, options.minutes)
                if prometheus:
                    check_queries(prometheus)
            for name, section in (
                ("fuzz", check_fuzz),
                ("client", check_client),
                ("router", check_router),
            ):
                if name in only:
                    section(running)
    if "steps" in only:
        done = subprocess.run([sys.executable, "-m", "tests.chaos", "1000000"], cwd=ROOT)
        check(not done.returncode, "a million simulated steps")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()

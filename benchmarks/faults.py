"""Faults and load, against the real server on loopback. Exits 1 if any check fails.

    python -m benchmarks.faults [--only soak,prometheus,fuzz,client,router,steps] [--minutes 20]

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
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from importlib import metadata
from pathlib import Path
from typing import Any

import httpx
import yaml

from ascend_serving.traces.synthetic import synthetic
from benchmarks.real_server import MODEL, Service, command, free_port, server, service
from benchmarks.soak import PROPER, soak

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
ROUTER = "vllm-router==0.1.17"
REPLICA_SEATS, SESSIONS = 4, 12
REPLICA_KEYS = {
    "enabled": True,
    "chunked_prefill_enabled": True,
    "overload": {"max_wait_ms": 1000},
    "tenants": {"a": {"max_queued": REPLICA_SEATS}},
}
# One layer of random weights, so that two replicas fit on a small machine.
REPLICA_LINE = ["--load-format", "dummy", "--hf-overrides", '{"num_hidden_layers": 1}']
REPLICA_LINE += ["--max-num-seqs", REPLICA_SEATS, "--kv-cache-memory-bytes", "200M"]
REPLICA_LINE += ["--additional-config", json.dumps({"ascend_scheduler_config": REPLICA_KEYS})]
API_KEY = "key-of-a"  # only the router's replicas ask for it
HTTP = httpx.Client(headers={"authorization": f"Bearer {API_KEY}"}, timeout=120)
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
    return HTTP.get(f"{running.url}/v1/ascend_serving/status").json()["engines"][0]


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


def router_line(port: int, replicas: list[Service]) -> list[str]:
    """The manual's own line, moved to loopback. The last value of a flag wins."""
    manual = (ROOT / "docs/operate.md").read_text().replace("\\\n", "")
    (line,) = re.findall("^vllm-router .*", manual, re.M)
    words = [*line.split(), "--host", "127.0.0.1", "--port", port]
    words += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    return tool(ROUTER, *words, "--worker-urls", *(replica.url for replica in replicas))


def ask(target: Service, session: int | None = None, **fields: Any) -> httpx.Response:
    headers = {} if session is None else {"x-session-id": f"session-{session}"}
    body = {"model": MODEL, "prompt": "a", "max_tokens": 1, "ignore_eos": True} | fields
    return HTTP.post(f"{target.url}/v1/completions", json=body, headers=headers)


def endless(target: Service, **fields: Any) -> AbstractContextManager[httpx.Response]:
    body = {"model": MODEL, "prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    return HTTP.stream("POST", f"{target.url}/v1/completions", json=body | fields)


def served(replica: Service) -> int:
    return sum(t["met"] + t["missed"] for t in engine_status(replica)["tenants"].values())


def running_on(replicas: list[Service]) -> list[int]:
    time.sleep(1)  # for the requests that were closed to leave
    return [engine_status(replica)["running"] for replica in replicas]


def check_spread(router: Service, replicas: list[Service]) -> None:
    with ExitStack() as stack:
        on_first = []
        for _ in range(6):
            before = engine_status(replicas[0])["running"]
            stream = stack.enter_context(endless(router))
            if engine_status(replicas[0])["running"] > before:
                on_first.append(stream)
        check((spread := running_on(replicas)) == [3, 3], f"six streams run as {spread}")
        for stream in on_first:
            stream.close()
        running_on(replicas)
        for _ in range(3):
            stack.enter_context(endless(router))
        spread = running_on(replicas)
        check(spread == [3, 3], f"one replica's three end, and three more make it {spread}")
    running_on(replicas)


def check_sessions(router: Service, replicas: list[Service]) -> None:
    """Idle replicas tie, so half of the sessions begin while the router's first choice is busy."""
    with endless(router):
        for session in range(0, SESSIONS, 2):
            ask(router, session).raise_for_status()
    running_on(replicas)
    turns = []
    for session in range(SESSIONS):
        before = served(replicas[1])
        for _ in range(4):
            ask(router, session).raise_for_status()
        turns.append(served(replicas[1]) - before)
    check(set(turns) == {0, 4}, f"of each session's 4 turns, the second replica served {turns}")


def check_refusals(router: Service, replicas: list[Service]) -> None:
    """The first replica is filled behind the router's back, so that it looks idle."""
    busy = replicas[0]
    for reason, choices in (("waited_too_long", 1), ("tenant_queue_full", REPLICA_SEATS)):
        before, replies = engine_status(busy)["rejected"].get(reason, 0), []
        with endless(busy, n=REPLICA_SEATS), ThreadPoolExecutor(SESSIONS) as threads:
            for session in range(SESSIONS):
                if choices > 1:  # one request in the queue leaves no room for all of them
                    threads.submit(ask, busy)
                    time.sleep(0.4)
                replies.append(ask(router, session, n=choices).status_code)
        refused = engine_status(busy)["rejected"].get(reason, 0) - before
        check(
            refused and set(replies) == {200},
            f"one replica refuses {refused} as {reason}, and clients get {Counter(replies)}",
        )
        running_on(replicas)


def check_overload(router: Service, replicas: list[Service]) -> None:
    def ending(_: int) -> str:
        reply = ask(router, max_tokens=100)
        from_a_replica = "Retry later" in reply.text and "Retry-After" in reply.headers
        return str(reply.status_code) if reply.is_success or from_a_replica else reply.text[:80]

    with ThreadPoolExecutor(12 * REPLICA_SEATS) as threads:
        endings = Counter(threads.map(ending, range(400)))
    shed = [engine_status(replica)["rejected"] for replica in replicas]
    proper = "200" in endings and {"200"} < set(endings) <= {"200", "429", "503"}
    check(proper, f"48 clients for 8 seats get {dict(endings)}; the replicas refused {shed}")
    with endless(router), endless(router):
        spread = running_on(replicas)
    check(spread == [1, 1], f"straight afterwards, two streams run as {spread}")


def check_router() -> None:
    keys = {"ASCEND_SERVING_API_KEYS": f"a: {API_KEY}"}
    with ExitStack() as stack:
        replicas = [
            stack.enter_context(server(REPLICA_LINE, RESULTS / f"replica-{name}.log", **keys))
            for name in "ab"
        ]
        log = RESULTS / "router.log"
        router = stack.enter_context(service(lambda port: router_line(port, replicas), log))
        for section in (check_spread, check_sessions, check_refusals, check_overload):
            section(router, replicas)
        for member in replicas[1].family:
            member.kill()
        statuses = Counter(ask(router, session).status_code for session in range(SESSIONS))
        check(set(statuses) == {200}, f"with one replica killed, clients get {statuses}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="soak,prometheus,fuzz,client,router,steps")
    parser.add_argument("--minutes", type=float, default=20)
    options = parser.parse_args()
    only = set(options.only.split(","))
    if "prometheus" in only and not (shutil.which("prometheus") and "soak" in only):
        parser.error("the prometheus check needs `prometheus` on PATH, and the soak's traffic")
    RESULTS.mkdir(exist_ok=True)
    if only - {"router", "steps"}:
        with server(LINE, RESULTS / "server.log") as running:
            with ExitStack() as stack:
                prometheus = "prometheus" in only and stack.enter_context(prometheus_for(running))
                if "soak" in only:
                    check_soak(running, options.minutes)
                if prometheus:
                    check_queries(prometheus)
            for name, section in (("fuzz", check_fuzz), ("client", check_client)):
                if name in only:
                    section(running)
    if "router" in only:
        check_router()
    if "steps" in only:
        done = subprocess.run([sys.executable, "-m", "tests.support.chaos", "1000000"], cwd=ROOT)
        check(not done.returncode, "a million simulated steps")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()

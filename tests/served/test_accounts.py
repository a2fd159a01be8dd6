"""What tenants are charged and what they can learn of each other, with keys and the defaults."""

import asyncio
import json
import os
import random
import shutil
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from ascend_serving.cli.main import main
from tests.support.clients import http, sent
from tests.support.models import real_model, write_config
from tests.support.random_calls import CHAT, COMPLETIONS, TOO_LONG, draw_call, send_all
from tests.support.serving import metric, scrape, started, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.each_vllm]

SEATS, MAX_WAIT = 8, 1.5
PROFILE = {"name": "pretend card", "source": "a test", "block_size": 16, "kv_tokens": 200_000}
PROFILE |= {"floor_ms": 5, "base_ms": 0, "token_us": 100, "context_ns": 0, "pair_ns": 0, "noise": 0}
PLENTY = {"tokens_per_minute": 10**9}
TENANTS = {
    "alice": PLENTY,
    "bob": PLENTY,
    "narrow": PLENTY | {"max_running": 2, "max_queued": 4},
    "frugal": {"tokens_per_minute": 3000},
}
KEYS = {name: f"key-of-{name}" for name in TENANTS} | {"operator": "operator"}
ENDLESS = {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True}
KINDS = ("prompt_tokens", "cached_tokens", "output_tokens")


class Server:
    def __init__(self, url, process, folder):
        self.url, self.process, self.folder = url, process, folder

    def ask(self, tenant, path, body=None):
        method, headers = "GET" if body is None else "POST", {"x-api-key": KEYS[tenant]}
        return http.request(method, self.url + path, json=body, headers=headers)

    def holding(self, tenant, path=COMPLETIONS, **body):
        return sent(self.url, path, ENDLESS | body, {"x-api-key": KEYS[tenant]})

    def engine(self):
        return self.ask("operator", "/v1/ascend_serving/status").json()["engines"][0]

    def charged(self, tenant):
        return self.ask("operator", f"/charged/{tenant}").json()

    def logged(self):
        text = (self.folder / "requests.jsonl").read_text()
        return [json.loads(line) for line in text.splitlines(keepends=True) if line[-1] == "\n"]

    def counted(self):
        """The usage counters, by tenant and name."""
        totals = Counter()
        for family in text_string_to_metric_families(scrape(self.url)):
            if family.type == "counter" and family.name.startswith("ascend_serving:usage_"):
                for sample in family.samples:
                    name = family.name.partition("usage_")[2]
                    totals[sample.labels["tenant"], name] += sample.value
        return totals


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accounts")
    write_config(folder, vocab_size=49152, eos_token_id=2, max_position_embeddings=4096)
    for file in Path(real_model()).glob("tokenizer*.json"):
        shutil.copy(file, folder)
    (folder / "profile.yaml").write_text(json.dumps(PROFILE))
    (folder / "keys.yaml").write_text(yaml.safe_dump({name: KEYS[name] for name in TENANTS}))
    section = {"enabled": True, "chunked_prefill_enabled": True, "constraints": "engine"}
    section |= {"chunk_size": 256, "tenants": TENANTS, "slo": {"ttft_ms": 9000, "tpot_ms": 900}}
    section["overload"] = {"max_wait_ms": MAX_WAIT * 1000}
    command = [sys.executable, "-m", "ascend_serving", "serve", folder, "--served-model-name=m"]
    command += ["--emulate", folder / "profile.yaml", f"--max-num-seqs={SEATS}"]
    command += ["--max-model-len=4096", "--enable-prompt-tokens-details"]
    command += ["--middleware", "tests.support.still_buckets.Charged"]
    command += ["--additional-config", json.dumps({"ascend_scheduler_config": section})]
    variables = {
        "ASCEND_SERVING_API_KEYS_FILE": str(folder / "keys.yaml"),
        "ASCEND_SERVING_METRICS_KEY": "key-of-prometheus",
        "ASCEND_SERVING_REQUEST_LOG": str(folder / "requests.jsonl"),
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "VLLM_API_KEY": "operator",
        "VLLM_ENABLE_RESPONSES_API_STORE": "1",
        "VLLM_KEEP_ALIVE_ON_ENGINE_DEATH": "1",
        "VLLM_SERVER_DEV_MODE": "1",
    }
    with started(command, folder / "log", env=os.environ | variables) as (url, process):
        yield Server(url, process, folder)


def test_a_tenant_cannot_confirm_anothers_prompt(server):
    def cached(tenant, **more):
        body = {"input": "The code is 7. " + "Keep it secret. " * 20, "max_output_tokens": 1} | more
        usage = server.ask(tenant, "/v1/responses", body).json()["usage"]
        return usage["input_tokens_details"]["cached_tokens"]

    assert (cached("alice"), cached("alice") > 64) == (0, True)
    assert cached("bob", user="alice", vllm_xargs={"tenant": "alice"}) == 0
    assert cached("narrow", cache_salt="alice") == cached("operator") == 0


def test_only_the_operator_and_the_scraper_see_tenants(server):
    server.ask("alice", COMPLETIONS, {"prompt": [5] * 7, "max_tokens": 1})
    series = "ascend_serving:usage_prompt_tokens_total"
    for key in ("", KEYS["bob"]):
        assert not any(f'"{name}"' in scrape(server.url, key) for name in TENANTS)
        assert metric(server.url, series, key) == metric(server.url, series) >= 7
    assert 'tenant="alice"' in scrape(server.url, "key-of-prometheus")
    scraper = {"x-api-key": "key-of-prometheus"}
    assert http.get(f"{server.url}/v1/models", headers=scraper).status_code == 401
    assert server.ask("bob", "/v1/ascend_serving/steps").status_code == 403
    assert server.ask("operator", "/v1/ascend_serving/steps").is_success
    assert "alice" not in server.ask("bob", "/v1/ascend_serving/status").text


@pytest.mark.parametrize("way", ["hang up", "cancel"])
def test_tokens_that_nobody_waited_for_are_charged(server, way):
    def computed():
        return metric(server.url, "vllm:generation_tokens_total")

    def cancelled():
        series = 'ascend_serving:usage_output_tokens_total{outcome="cancelled",tenant="bob"'
        return metric(server.url, series)

    before, charged, counted = computed(), server.charged("bob"), cancelled()
    if way == "hang up":
        with server.holding("bob", n=SEATS):
            wait_for(lambda: computed() > before + 100)
    else:
        body = {"input": "Hi", "max_output_tokens": 3000, "ignore_eos": True, "background": True}
        response = server.ask("bob", "/v1/responses", body).json()
        wait_for(lambda: computed() > before + 100)
        server.ask("bob", f"/v1/responses/{response['id']}/cancel", {})
    wait_for(lambda: cancelled() > counted + 100 and server.engine()["running"] == 0)
    # The steps in flight when the client left are not charged.
    assert 0 <= computed() - before - (cancelled() - counted) <= 50 * SEATS
    assert 0 < server.charged("bob") - charged - (cancelled() - counted) < 50


def test_a_call_that_ends_in_an_error_status_is_free(server):
    before, prompts = server.charged("alice"), ["word " * 20] * 4
    assert server.ask("alice", COMPLETIONS, {"prompt": [*prompts, TOO_LONG]}).status_code == 400
    with server.holding("bob", n=SEATS):
        wait_for(lambda: server.engine()["running"] == SEATS)
        assert server.ask("alice", COMPLETIONS, {"prompt": prompts}).status_code == 503
    assert server.charged("alice") == before


def test_a_beam_search_is_charged_for_one_prompt(server):
    chat = {"messages": [{"role": "user", "content": "word " * 400}]}
    body = chat | {"use_beam_search": True, "n": 2, "max_tokens": 8, "ignore_eos": True}
    prompt, before = server.ask("alice", "/tokenize", chat).json()["count"], server.charged("alice")
    assert server.ask("alice", CHAT, body | {"stream": True}).is_success
    assert server.charged("alice") == before + prompt + 2 * 8


def test_an_answer_that_ends_on_a_stop_string_is_scored(server):
    def scored():
        account = server.engine()["tenants"]["alice"]
        return account["met"] + account["missed"]

    before = scored()
    (choice,) = server.ask("alice", COMPLETIONS, ENDLESS | {"stop": "filler"}).json()["choices"]
    assert choice["stop_reason"] == "filler"
    wait_for(lambda: scored() == before + 1, 10)


def test_more_choices_than_seats_are_served_though_the_last_start_after_max_wait(server):
    body = ENDLESS | {"n": SEATS + 4, "max_tokens": 400}
    assert len(server.ask("alice", COMPLETIONS, body).json()["choices"]) == SEATS + 4


def test_anthropics_client_gets_its_own_errors(server):
    def error(key, text="Hi"):
        client = anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, timeout=60)
        with pytest.raises(anthropic.APIStatusError) as caught:
            messages = [{"role": "user", "content": text}]
            client.messages.create(model="m", messages=messages, max_tokens=1)
        assert caught.value.body["type"] == "error"
        return caught.value.status_code, caught.value.body["error"]["type"]

    assert error("wrong") == (401, "authentication_error")
    assert error(KEYS["alice"], TOO_LONG) == (400, "invalid_request_error")
    with server.holding("bob", n=SEATS):
        wait_for(lambda: server.engine()["running"] == SEATS)
        assert error(KEYS["alice"]) == (503, "overloaded_error")
        with server.holding("narrow", n=4):
            wait_for(lambda: sum(server.engine()["waiting"].values()) == 4)
            assert error(KEYS["narrow"]) == (429, "rate_limit_error")


def test_a_paused_engine_refuses_without_waiting_for_its_resume(server):
    assert server.ask("operator", "/pause?mode=keep", {}).is_success
    try:
        assert server.ask("alice", COMPLETIONS, {"prompt": "Hi"}).status_code == 503
        with server.holding("narrow", n=4):
            wait_for(lambda: sum(server.engine()["waiting"].values()) == 4)
            assert server.ask("narrow", COMPLETIONS, {"prompt": "Hi"}).status_code == 429
    finally:
        assert server.ask("operator", "/resume", {}).is_success
    assert server.ask("alice", COMPLETIONS, {"prompt": "Hi"}).is_success


def kill_engine_in_mid_stream(server):
    """Returns the tokens that the stream had brought before its error."""
    family = psutil.Process(server.process.pid).children(recursive=True)
    (engine,) = (member for member in family if "EngineCor" in member.name())
    headers = {"x-api-key": KEYS["alice"], "x-request-id": "last-stream"}
    options = {"json": ENDLESS | {"stream": True, "return_token_ids": True}, "headers": headers}
    with http.stream("POST", server.url + COMPLETIONS, **options) as reply:
        lines = reply.iter_lines()
        first = next(lines)
        yield
        time.sleep(2)
        engine.kill()
        *parts, last = (json.loads(line[6:]) for line in (first, *lines) if line[:6] == "data: ")
    assert last["error"]["code"] == 503
    yield sum(len(part["choices"][0]["token_ids"]) for part in parts)


@pytest.mark.parametrize(("seed", "engine_dies"), [(1, False), (2, False), (3, True)])
def test_the_limit_the_metrics_the_log_and_the_answers_agree(server, seed, engine_dies):
    """The last of these leaves the server with no engine."""
    rng = random.Random(seed)
    calls = [draw_call(rng, 1000 * seed + number, list(TENANTS)) for number in range(70)]
    wait_for(lambda: server.engine()["running"] == 0)
    before = server.counted()
    with ThreadPoolExecutor() as threads:
        if engine_dies:
            next(killing := kill_engine_in_mid_stream(server))
            streamed = threads.submit(next, killing)
        asyncio.run(send_all(server.url, calls, KEYS))

    def lines_of(id_, logged):
        return [line for line in logged if id_ in (line["id"] or "")]

    def is_settled():
        logged = server.logged()
        return all(lines_of(call.id, logged) for call in calls)

    wait_for(is_settled)
    time.sleep(0.5)  # for any second ending
    logged, counted = server.logged(), server.counted()
    main(["report", str(server.folder / "requests.jsonl"), "--output", str(server.folder / "out")])
    report = json.loads((server.folder / "out").read_text())
    assert (report["models"], report["schedulers"]) == ({"m": len(logged)}, {"ascend": len(logged)})
    for tenant in TENANTS:
        own = [line["usage"] for line in logged if line["tenant"] == tenant]
        prompt, _, output = sums = [sum(usage[kind] for usage in own) for kind in KINDS]
        assert sums == [counted[tenant, kind] for kind in KINDS], tenant
        reported = report["tenants"][tenant]
        assert [*reported["total"]["usage"].values()] == sums, tenant
        assert reported["target"] == {"ttft_ms": 9000, "tpot_ms": 900, "attainment": 0.9}
        assert prompt + output == server.charged(tenant), tenant
        entered = sum(call.tenant == tenant for call in calls) + (engine_dies and tenant == "alice")
        assert counted[tenant, "requests"] - before[tenant, "requests"] == entered, tenant

    outcomes = Counter()
    for call in calls:
        lines = lines_of(call.id, logged)
        assert len({(line["id"], line["choice"]) for line in lines}) == len(lines), call
        ((tenant, status, outcome),) = {(n["tenant"], n["status"], n["outcome"]) for n in lines}
        prompt, _, output = (sum(line["usage"][kind] for line in lines) for kind in KINDS)
        assert tenant == call.tenant and call.status in (None, status), call
        assert call.usage in (None, (prompt, output)), call
        if (status or 200) >= 400:
            assert outcome in ("refused", "failed") and prompt == output == 0, call
        elif call.is_whole:
            assert outcome == ("failed" if call.has_failed else "completed"), call
        outcomes.update([outcome] + ["with usage"] * bool(call.usage))
    assert all(outcomes[kind] for kind in ("completed", "cancelled", "refused", "with usage"))

    if engine_dies:
        (line,) = lines_of("last-stream", logged)
        assert (line["outcome"], line["usage"]["output_tokens"]) == ("failed", streamed.result())

"""Keys, priorities, pins, reloads and the status route, on one server with the real model."""

import json
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

import openai
import psutil
import pytest
import yaml

from ascend_serving.cli.main import main
from ascend_serving.engine.compat.server import SESSION_ID
from tests.support import endpoint_plugin
from tests.support.clients import http
from tests.support.models import REAL_MODEL, real_model
from tests.support.monitoring import metric_names, queries
from tests.support.serving import metric, mount, scrape, started, wait_for

pytestmark = pytest.mark.slow

RULES = "You are a terse assistant for a library. " + "Answer in one short sentence. " * 20
KEYS = {"gold": "key-gold-1", "free": "key-free-2", "night": "key-night-3"}
TENANTS = {
    "gold": {"max_priority": 9},
    "free": {"max_running": 2, "max_queued": 2},
    "night": {"background": True},
}
BASE = {"enabled": True, "chunked_prefill_enabled": True, "constraints": "engine"}
ENDLESS = {
    "prompt": "A secret",
    "max_tokens": 900,
    "stream": True,
    "extra_body": {"ignore_eos": True},
}
FLAGS = [f"--served-model-name={REAL_MODEL}", "--max-model-len=1024"]


def client_for(url, key):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=120)


def complete(client, **options):
    options = {"prompt": "1, 2, 3,", "max_tokens": 3} | options
    return client.completions.create(model=REAL_MODEL, **options)


def waiting(url):
    return metric(url, "ascend_serving:requests_waiting")


def engine(url):
    reply = http.get(f"{url}/v1/ascend_serving/status", headers={"x-api-key": "operator"})
    return reply.json()["engines"][0]


def mount_settings(folder, keys=KEYS, tenants=TENANTS, **more):
    section = BASE | {
        "policy": "priority",
        "priority_order": "higher_first",
        "tenants": tenants,
        "cache": {"pinned": [{"file": str(folder / "rules.txt")}]},
    }
    launch = {"ascend_scheduler_config": section | more}
    mount(folder, keys=yaml.safe_dump(keys), launch=yaml.safe_dump(launch))


def reloads(url, result):
    return metric(url, f'ascend_serving:reloads_total{{result="{result}"')


class TestWithKeys:
    """The server runs under the container's first process, with its files mounted."""

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("keys")
        (folder / "rules.txt").write_text(RULES + "\n")
        mount_settings(folder)
        command = [sys.executable, "-m", "ascend_serving.container", real_model(), *FLAGS]
        command += ["--max-num-seqs=2", "--enable-prompt-tokens-details", "--dtype=float32"]
        command += ["--additional-config", f"@{folder}/launch.yaml"]
        variables = {
            "ASCEND_SERVING_API_KEYS_FILE": str(folder / "keys.yaml"),
            "ASCEND_SERVING_REQUEST_LOG": str(folder / "requests.jsonl"),
            **endpoint_plugin.install(folder),
            "VLLM_API_KEY": "operator",
            "VLLM_SERVER_DEV_MODE": "1",
            "VLLM_ENABLE_RESPONSES_API_STORE": "1",
        }
        with started(command, folder / "log", env=os.environ | variables) as (url, process):
            yield url, process, folder
        assert process.returncode == 0
        logs = (folder / "log").read_text() + (folder / "requests.jsonl").read_text()
        assert not any(secret in logs for secret in (*KEYS.values(), ENDLESS["prompt"]))

    @pytest.fixture
    def url(self, server):
        return server[0]

    @pytest.fixture
    def remount(self, server):
        """Change the files, and wait until the server has tried both."""
        url, _, folder = server

        def change(**settings):
            before = metric(url, "ascend_serving:reloads_total")
            mount_settings(folder, **settings)
            wait_for(lambda: metric(url, "ascend_serving:reloads_total") == before + 2)

        yield change
        change()
        assert metric(url, "ascend_serving:reload_failed") == 0

    @pytest.fixture
    def gold(self, url):
        return client_for(url, KEYS["gold"])

    @pytest.fixture
    def free(self, url):
        yield client_for(url, KEYS["free"])
        wait_for(lambda: metric(url, "vllm:num_requests_running") + waiting(url) == 0)

    def test_the_first_request_finds_the_pin_and_answers_as_without_it(self, gold, url):
        messages = [{"role": "system", "content": RULES}, {"role": "user", "content": "Hello?"}]
        cached, cold = (
            gold.chat.completions.create(
                model=REAL_MODEL, messages=messages, max_tokens=16, temperature=0, extra_body=extra
            )
            for extra in ({}, {"cache_salt": "shares nothing"})
        )
        pinned = metric(url, "ascend_serving:pinned_tokens")
        assert cached.usage.prompt_tokens_details.cached_tokens == pinned >= 128
        assert not getattr(cold.usage.prompt_tokens_details, "cached_tokens", 0)
        assert cached.choices[0].message.content == cold.choices[0].message.content

    def test_a_prompt_cache_key_is_a_session_and_so_is_vllms_header(self, gold, url):
        complete(gold, prompt="word " * 100, extra_body={"prompt_cache_key": "visit"})
        assert metric(url, "ascend_serving:retained_tokens") == 96
        complete(gold, prompt="other " * 100, extra_headers={"X-Session-ID": "visit"})
        assert metric(url, "ascend_serving:retained_tokens") == 96 * (1 + SESSION_ID.exists)

    def test_every_route_but_health_and_metrics_needs_a_key(self, url):
        routes = http.get(f"{url}/openapi.json", headers={"x-api-key": "operator"}).json()["paths"]
        wrong = {"authorization": "Bearer wrong"}
        open_routes = {
            path
            for path, methods in routes.items()
            for method in methods
            if http.request(method, url + path, headers=wrong).status_code != 401
        }
        assert "/invocations" in routes
        assert open_routes == {"/health", "/health_generate", "/ping", "/metrics"} & set(routes)
        assert all(http.get(url + path).is_success for path in open_routes)

    def test_an_urgent_request_displaces_one_that_then_finishes_unchanged(self, gold, free, url):
        options = {"max_tokens": 50, "temperature": 0, "extra_body": {"ignore_eos": True}}
        expected = complete(free, **options).choices[0].text
        before = metric(url, "ascend_serving:preemptions_total")
        streams = [complete(free, stream=True, **options) for _ in range(2)]
        assert complete(gold, extra_body={"priority": 9}).choices
        assert metric(url, "ascend_serving:preemptions_total") == before + 1
        assert ["".join(part.choices[0].text for part in s) for s in streams] == [expected] * 2

    def test_a_key_decides_the_tenant_and_its_quota_covers_every_sample_and_route(
        self, gold, free, url, capsys
    ):
        claims = {"priority": 9, "vllm_xargs": {"tenant": "gold", "ttft_ms": 1}}
        with ThreadPoolExecutor() as threads, complete(free, n=2, **ENDLESS):
            queued = threads.submit(complete, free, n=2, user="gold", extra_body=claims)
            wait_for(lambda: waiting(url) == 2)
            body = {
                "messages": [{"role": "user", "content": "Hi"}],
                "max_tokens": 2,
                "model": REAL_MODEL,
            }
            for route in ("/invocations", "/v1/chat/completions", "/v1/messages"):
                reply = http.post(url + route, json=body, headers={"x-api-key": KEYS["free"]})
                assert (reply.status_code, "max_queued" in reply.text) == (429, True), route

            shown = {}
            for name, key in KEYS.items():
                assert main(["status", "--url", url, "--api-key", key]) == 0
                shown[name] = capsys.readouterr().out
            assert "tenant_quota" in shown["free"] and "cmpl-" in shown["free"]
            assert "free" not in shown["gold"] and "secret" not in shown["free"]
        assert len(queued.result().choices) == 2

    def test_a_key_caps_the_priority(self, gold, free, url):
        before = metric(url, "ascend_serving:preemptions_total")
        with ThreadPoolExecutor() as threads, complete(gold, n=2, **ENDLESS):
            wait_for(lambda: engine(url)["running"] == 2)
            answer = threads.submit(complete, free, extra_body={"priority": 9})
            wait_for(lambda: answer.done() or engine(url)["requests"])
            assert [request["tenant"] for request in engine(url)["requests"]] == ["free"]
        assert answer.result().usage.completion_tokens > 0
        assert metric(url, "ascend_serving:preemptions_total") == before

    def test_each_sample_carries_the_priority(self, gold, free, url):
        with complete(free, n=2, **ENDLESS):
            wait_for(lambda: engine(url)["running"] == 2)
            urgent = ENDLESS | {"extra_body": {"ignore_eos": True, "priority": 9}}
            with complete(gold, n=2, **urgent):
                wait_for(lambda: len(engine(url)["requests"]) == 2)
                wait_for(lambda: {r["tenant"] for r in engine(url)["requests"]} == {"free"}, 10)
                assert engine(url)["running"] == 2

    def test_chat_starts_at_once_while_background_work_holds_every_seat(self, gold, free, url):
        night = client_for(url, KEYS["night"])
        ended = metric(url, "vllm:request_success_total")
        with complete(night, n=4, **ENDLESS) as batch:
            wait_for(lambda: (engine(url)["running"], waiting(url)) == (2, 2))
            hello = [{"role": "user", "content": "Hello?"}]
            options = {name: value for name, value in ENDLESS.items() if name != "prompt"}
            with gold.chat.completions.create(model=REAL_MODEL, messages=hello, **options) as chat:
                next(part for part in chat if part.choices[0].delta.content)
                # No background request has ended to make room, and none that waited went first.
                assert metric(url, "vllm:request_success_total") == ended
                assert [request["tenant"] for request in engine(url)["requests"]] == ["night"] * 3
            wait_for(lambda: (engine(url)["running"], waiting(url)) == (2, 2))
            assert next(batch).choices[0].finish_reason is None

    def test_the_request_log_says_who_waited_and_why(self, server, gold, free, url):
        def logged():
            lines = map(json.loads, (server[2] / "requests.jsonl").read_text().splitlines())
            return [line for line in lines if "queued-behind" in (line["id"] or "")]

        with ThreadPoolExecutor() as threads, complete(gold, n=2, **ENDLESS):
            wait_for(lambda: engine(url)["running"] == 2)
            answer = threads.submit(complete, free, extra_headers={"X-Request-Id": "queued-behind"})
            wait_for(lambda: engine(url)["waiting"].get("seats"))
        wait_for(logged)
        (line,), usage = logged(), answer.result().usage
        assert (line["tenant"], line["waited_for"]) == ("free", "seats")
        assert line["input_length"] + line["output_length"] == usage.total_tokens

    @pytest.mark.skipif(not find_spec("vllm.plugins.endpoint_plugins"), reason="new in vLLM 0.30")
    def test_an_endpoint_plugins_route_is_the_operators_and_its_work_is_counted(self, url):
        series = 'ascend_serving:usage_prompt_tokens_total{outcome="completed",tenant="gold"'
        before, route = metric(url, series), f"{url}/one_word"
        assert http.post(route, headers={"x-api-key": KEYS["gold"]}).status_code == 403
        for_gold = {"x-api-key": "operator", "x-gateway-inference-fairness-id": "gold"}
        assert len(http.post(route, headers=for_gold).json()) == 1
        assert metric(url, series) == before + 3

    def test_changed_files_take_effect_and_no_stream_drops(self, server, remount, gold, free, url):
        keys = {"gold": KEYS["gold"], "new": "key-new-4"}
        tenants = {"gold": {"max_running": 1}, "new": {"tokens_per_minute": 30}}
        slo = {"ttft_ms": 9000, "tpot_ms": 900}
        with complete(free, **ENDLESS) as stream, ThreadPoolExecutor() as threads:
            remount(keys=keys, tenants=tenants, slo=slo, chunk_size=256)
            with pytest.raises(openai.AuthenticationError):
                complete(free)
            assert engine(url)["running"] == 1 and next(stream).choices
            assert set(engine(url)["tenants"]) == {"*", "new", *KEYS}
            assert 'ttft_ms="9000.0"' in http.get(f"{url}/metrics").text
            assert "need a restart to take effect: ascend_scheduler_config.chunk_size." in (
                (server[2] / "log").read_text()
            )
            stream.close()

            with complete(gold, **ENDLESS):
                second = threads.submit(complete, gold)
                wait_for(lambda: engine(url)["waiting"].get("tenant_quota"))
            assert second.result().choices

        new = client_for(url, keys["new"]).with_raw_response
        first = complete(new, prompt=[5] * 29, max_tokens=1)
        assert first.headers["x-ratelimit-limit-tokens"] == "30"
        with pytest.raises(openai.RateLimitError) as refusal:
            complete(new, prompt=[5] * 29, max_tokens=1)
        assert 0 < int(refusal.value.response.headers["Retry-After"]) <= 60

    def test_bad_files_leave_the_old_settings(self, server, remount, gold, url):
        before = reloads(url, "failed")
        remount(keys=KEYS | {"new": "sk-"}, tenants={"gold": {"max_runing": 1}})
        assert reloads(url, "failed") == before + 2
        assert metric(url, "ascend_serving:reload_failed") == 1
        assert complete(gold).choices and set(engine(url)["tenants"]) >= {"*", *TENANTS}
        assert http.get(f"{url}/v1/models").status_code == 401
        log = (server[2] / "log").read_text()
        assert "old settings stay in force" in log and "Did you mean max_running?" in log

    def test_sighup_reloads_and_ends_no_process(self, server, gold, url):
        first = psutil.Process(server[1].pid)
        (api,) = first.children()
        before = reloads(url, "ok")
        for process in (first, *api.children(recursive=True)):
            process.send_signal(signal.SIGHUP)
        wait_for(lambda: reloads(url, "ok") == before + 2)
        assert complete(gold).choices

    def test_the_most_claims_allowed_do_not_lose_the_tenant(self, free, url):
        def ended():
            return {name: t["met"] + t["missed"] for name, t in engine(url)["tenants"].items()}

        before, claims = ended(), {"vllm_xargs": {f"key{i}": i for i in range(256)}}
        complete(free, extra_body=claims)
        assert ended() == before | {"free": before["free"] + 1}
        with pytest.raises(openai.BadRequestError, match="this tenant's max_queued is 2"):
            complete(free, n=3, extra_body=claims)

    def test_a_stored_response_is_its_tenants_own(self, gold, free, url):
        def respond(client, **options):
            options = {"input": "A secret", "max_output_tokens": 2} | options
            return client.responses.create(model=REAL_MODEL, **options)

        done = respond(gold)
        endless = {"max_output_tokens": 900, "extra_body": {"ignore_eos": True}}
        with respond(gold, background=True, stream=True, **endless) as events:
            running = next(events).response
        for theirs in (done.id, running.id):
            for attempt in (
                partial(free.responses.retrieve, theirs),
                partial(free.responses.retrieve, theirs, stream=True),
                partial(free.responses.cancel, theirs),
                partial(respond, free, previous_response_id=theirs),
                partial(respond, free, extra_body={"request_id": theirs}),
            ):
                with pytest.raises(openai.NotFoundError):
                    attempt()
        assert gold.responses.cancel(running.id).status == "cancelled"
        assert respond(gold, previous_response_id=done.id).previous_response_id == done.id
        for reader in (gold, client_for(url, "operator")):
            assert reader.responses.retrieve(done.id).output == done.output

    def test_only_the_operators_key_opens_the_operators_routes(self, gold, url):
        def status(path, key):
            return http.post(url + path, json={}, headers={"x-api-key": key}).status_code

        for path in ("/pause", "/pause/", "/scale_elastic_ep", "/collective_rpc", "/v1/unknown"):
            assert status(path, KEYS["gold"]) == 403, path
        with complete(gold, **ENDLESS) as stream:
            assert status("/pause?clear_cache=false", "operator") == 200
            assert list(stream)[-1].choices[0].finish_reason == "abort"
        assert status("/resume", "operator") == 200

    @pytest.mark.parametrize(
        ("body", "status"),
        [
            (b" " * (65 << 20), 413),
            (b"[" * 100_000, 400),
            (b'{"prompt": "\xff"}', 400),
            (b"[null]", 400),
        ],
        ids=["large", "deep", "not text", "not an object"],
    )
    def test_bodies_past_the_limits(self, url, body, status):
        headers = {"x-api-key": KEYS["gold"], "content-type": "application/json"}
        reply = http.post(f"{url}/v1/completions", content=body, headers=headers)
        assert reply.status_code == status and "The body" in reply.json()["error"]["message"]

    def test_the_dashboard_and_alerts_use_series_that_exist(self, url):
        exposed = set(re.findall(r"^[\w:]+", scrape(url), re.M))
        used = {name for query in queries() for name in metric_names(query)}
        assert len(used) > 15 and used <= exposed

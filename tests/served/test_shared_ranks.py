"""Limits, usage and reloads over two data-parallel ranks in lock-step, and two API processes."""

import json
import os
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import yaml

from ascend_serving.cli.main import main
from tests.support.clients import http, sent
from tests.support.model_kinds import write_kind
from tests.support.models import real_model
from tests.support.serving import metric, mount, started, wait_for

pytestmark = pytest.mark.slow

SEATS, QUEUE = 4, 24
PROFILE = {"name": "pretend card", "source": "a test", "block_size": 16, "kv_tokens": 200_000}
PROFILE |= {"floor_ms": 20, "base_ms": 0, "token_us": 0, "context_ns": 0, "pair_ns": 0, "noise": 0}
TENANTS = {
    "three": {"max_running": 3},
    "one": {"max_running": 1, "max_queued": 4},
    "night": {"background": True},
    "frugal": {"tokens_per_minute": 1},
}
OPERATOR = {"x-api-key": "operator"}
ENDLESS = 16_000


class Server:
    def __init__(self, folder):
        self.folder = folder
        self.url = self.process = None

    def mount(self, keys="unlisted: key-1", tenants=TENANTS, **more):
        section = {"enabled": True, "chunked_prefill_enabled": True, "constraints": "engine"}
        section |= {"tenants": tenants, "overload": {"max_queued_requests": QUEUE}} | more
        mount(self.folder, keys=keys, launch=yaml.safe_dump({"ascend_scheduler_config": section}))

    @contextmanager
    def reloading(self):
        """Each of the two API processes reads each of the two files."""
        before = metric(self.url, 'ascend_serving:reloads_total{result="ok"')
        yield
        wait_for(lambda: metric(self.url, 'ascend_serving:reloads_total{result="ok"') == before + 4)

    def logged(self, tenant):
        path = self.folder / "requests.jsonl"
        lines = map(json.loads, path.read_text().splitlines() if path.exists() else ())
        return [line for line in lines if line["tenant"] == tenant]

    def engines(self):
        return http.get(f"{self.url}/v1/ascend_serving/status", headers=OPERATOR).json()["engines"]

    def running(self):
        return [engine["running"] for engine in self.engines()]

    def waiting(self):
        return [sum(engine["waiting"].values()) for engine in self.engines()]

    def complete(self, rank, user=None, headers=OPERATOR, **body):
        body = {"prompt": "Hi", "user": user, "max_tokens": 2, "ignore_eos": True} | body
        headers = headers | {"X-data-parallel-rank": str(rank)}
        return http.post(f"{self.url}/v1/completions", json=body, headers=headers)

    @contextmanager
    def holding(self, rank, user, n):
        """Endless requests whose answers nobody waits for. They are withdrawn on leaving."""
        before = self.held()
        body = {"prompt": "Hi", "user": user, "n": n, "max_tokens": ENDLESS, "ignore_eos": True}
        headers = OPERATOR | {"X-data-parallel-rank": str(rank)}
        with sent(self.url, "/v1/completions", body, headers):
            wait_for(lambda: self.held() == before + n)
            yield

    def held(self):
        return sum(e["running"] + sum(e["waiting"].values()) for e in self.engines())


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    server = Server(folder := tmp_path_factory.mktemp("ranks"))
    write_kind(folder, "deepseek_v3", vocab_size=49152, eos_token_id=2)
    for file in Path(real_model()).glob("tokenizer*.json"):
        shutil.copy(file, folder)
    (folder / "profile.yaml").write_text(json.dumps(PROFILE))
    server.mount()
    command = [sys.executable, "-m", "ascend_serving", "serve", folder, "--max-model-len=16384"]
    command += ["--emulate", folder / "profile.yaml", "--data-parallel-size=2"]
    command += ["--scheduling-policy=wfq", "--priority-weights=user_a:3,user_b:1"]
    command += [f"--max-num-seqs={SEATS}", "--additional-config", f"@{folder}/launch.yaml"]
    variables = {
        "ASCEND_SERVING_API_KEYS_FILE": str(folder / "keys.yaml"),
        "ASCEND_SERVING_REQUEST_LOG": str(folder / "requests.jsonl"),
        "VLLM_API_KEY": "operator",
    }
    with started(command, folder / "log", env=os.environ | variables) as (url, process):
        server.url, server.process = url, process
        wait_for(lambda: (folder / "log").read_text().count("startup complete") == 2, 300)
        yield server
        assert "Traceback" not in (folder / "log").read_text()


@pytest.fixture
def server(two_ranks):
    yield two_ranks
    wait_for(lambda: two_ranks.held() == 0)


def test_a_quota_holds_over_all_ranks_and_one_rank_may_use_all_of_it(server, capsys):
    with ExitStack() as second:
        with server.holding(0, "three", 4):
            wait_for(lambda: server.running() == [3, 0])
            second.enter_context(server.holding(1, "three", 4))
            assert server.complete(1, "another", max_tokens=30).is_success
            assert [engine["waiting"]["tenant_quota"] for engine in server.engines()] == [1, 4]
            assert main(["status", "--url", server.url, "--api-key", "operator"]) == 0
            assert "All 2 ranks: 3 running, 5 waiting" in capsys.readouterr().out
        wait_for(lambda: server.running() == [0, 3])


def test_a_quota_below_the_number_of_ranks_serves_each_rank_in_turn(server):
    with ThreadPoolExecutor() as threads:
        answers = [threads.submit(server.complete, i % 2, "one", max_tokens=10) for i in range(4)]
    assert [answer.result().status_code for answer in answers] == [200] * 4


def test_a_tenants_queue_is_counted_over_all_ranks(server):
    with server.holding(0, "one", 1):
        wait_for(lambda: server.running() == [1, 0])
        with server.holding(0, "one", 2), server.holding(1, "one", 2):
            for rank in (0, 1):
                reply = server.complete(rank, "one", stream=True)
                assert (reply.status_code, "max_queued" in reply.text) == (429, True)
            assert server.waiting() == [2, 2]


def test_a_full_queue_sheds_the_least_urgent_request_of_any_rank(server):
    with ThreadPoolExecutor() as threads, ExitStack() as stack:
        for rank in (0, 1):
            stack.enter_context(server.holding(rank, "chat", SEATS))
        wait_for(lambda: server.running() == [SEATS, SEATS])
        stack.enter_context(server.holding(1, "chat", QUEUE - 1))
        night = threads.submit(server.complete, 0, "night")
        wait_for(lambda: server.waiting() == [1, QUEUE - 1])
        body = {"prompt": "Hi", "user": "chat"}
        headers = OPERATOR | {"X-data-parallel-rank": "1"}
        stack.enter_context(sent(server.url, "/v1/completions", body, headers))
        assert night.result().status_code == 429
        assert server.complete(0, "chat").status_code == 429
        assert server.waiting() == [0, QUEUE]


def test_the_rate_limit_is_one_for_all_api_processes(server):
    frugal = {"prompt": [5, 6, 7], "vllm_xargs": {"tenant": "frugal"}}
    statuses = [server.complete(i % 2, **frugal).status_code for i in range(20)]
    assert statuses == [200] + [429] * 19
    refusals = 'ascend_serving:usage_refusals_total{reason="rate_limited",tenant="frugal"'
    wait_for(lambda: len(server.logged("frugal")) == 20)
    assert metric(server.url, refusals) == 19
    assert {line["input_length"] for line in server.logged("frugal")} == {3}


def test_usage_the_log_and_the_metrics_cover_all_ranks(server):
    key = {"x-api-key": "key-1"}
    answers = [server.complete(i % 2, None, key, prompt=[5] * (64 + i)) for i in range(20)]
    wait_for(lambda: len(server.logged("unlisted")) == 20)
    assert len({tuple(line["hash_ids"]) for line in server.logged("unlisted")}) == 1
    for ours, theirs in (("prompt", "prompt"), ("output", "completion")):
        series = f'ascend_serving:usage_{ours}_tokens_total{{outcome="completed",tenant="unlisted"'
        used = sum(answer.json()["usage"][f"{theirs}_tokens"] for answer in answers)
        assert metric(server.url, series) == used
    for rank in (0, 1):
        labels = f'{{engine="{rank}",tenant="unlisted"'
        assert metric(server.url, f"ascend_serving:requests_met_total{labels}") == 10
        assert metric(server.url, f"ascend_serving:device_seconds_total{labels}") > 0


def test_a_reload_reaches_every_rank_and_sighup_every_api_process(server):
    with server.holding(1, "three", 4):
        wait_for(lambda: server.running() == [0, 3])
        with server.reloading():
            server.mount(
                keys="new: key-2", tenants=TENANTS | {"three": {"max_running": 4}, "x": {}}
            )
        wait_for(lambda: server.running() == [0, 4])
        assert all({"x", "new"} <= set(engine["tenants"]) for engine in server.engines())
        revoked = [server.complete(0, None, {"x-api-key": "key-1"}) for _ in range(10)]
        assert {reply.status_code for reply in revoked} == {401}
        with server.reloading():
            server.process.send_signal(signal.SIGHUP)
        assert server.running() == [0, 4]
    with server.reloading():
        server.mount()


def test_wfq_lets_a_quiet_user_past_a_flood(server):
    def ended(headers):
        assert server.complete(0, "user_a", headers, max_tokens=8).is_success
        return time.monotonic()

    with server.reloading():
        server.mount(admission={"max_running_requests": 1})
    with ThreadPoolExecutor(32) as threads:
        with server.holding(0, "user_a", 1):
            flood = [threads.submit(ended, OPERATOR) for _ in range(20)]
            wait_for(lambda: server.waiting() == [20, 0])
            quiet = threads.submit(ended, OPERATOR | {"x-gateway-inference-fairness-id": "user_b"})
            wait_for(lambda: server.waiting() == [21, 0])
        assert sum(each.result() < quiet.result() for each in flood) <= 2
    assert metric(server.url, 'ascend_serving:requests_met_total{engine="0",tenant="user_b"') == 1
    with server.reloading():
        server.mount()

"""Two real engines in lock-step on the emulated device: they decide together, and never hang."""

import json
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.model_kinds import write_kind
from tests.support.models import real_model
from tests.support.ranks import LOCKSTEP
from tests.support.serving import metric, started, wait_for

pytestmark = pytest.mark.slow
QUICK = {"floor_ms": 4, "base_ms": 4, "experts_ms": 0, "prefill_floor_ms": 30, "kv_tokens": 16384}
KEYS = {"enabled": True, "chunked_prefill_enabled": True, "constraints": "engine"}
KEYS["slo"] = {"ttft_ms": 3000, "tpot_ms": 50}


class Server:
    def __init__(self, url, process, log):
        self.url, self.process, self.log = url, process, log

    def post(self, path, **options):
        return httpx.post(self.url + path, timeout=120, **options)

    def ask(self, rank, prompt, tokens):
        body = {"prompt": [100 + prompt] * prompt, "max_tokens": tokens, "ignore_eos": True}
        return self.post("/v1/completions", json=body, headers={"X-data-parallel-rank": str(rank)})

    def completes(self, rank, prompt=10, tokens=40):
        return self.ask(rank, prompt, tokens).json()["usage"]["completion_tokens"] == tokens

    def wait_for_decodes(self):
        before = metric(self.url, "vllm:generation_tokens_total")
        wait_for(lambda: metric(self.url, "vllm:generation_tokens_total") > before)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    write_kind(folder, "deepseek_v3", vocab_size=49152, eos_token_id=2)
    for file in Path(real_model()).glob("tokenizer*.json"):
        shutil.copy(file, folder)
    (folder / "profile.yaml").write_text(LOCKSTEP.model_copy(update=QUICK).model_dump_json())
    command = [sys.executable, "-m", "ascend_serving", "serve", folder, "--max-model-len", "4096"]
    command += ["--emulate", folder / "profile.yaml", "--data-parallel-size", "2"]
    command += ["--api-server-count", "1", "--no-enable-prefix-caching"]
    command += ["--additional-config", json.dumps({"ascend_scheduler_config": KEYS})]
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1"}  # for /pause and /sleep
    with started(command, folder / "log", env=environment) as (url, process):
        yield Server(url, process, folder / "log")


def test_either_rank_serves_while_the_other_is_idle(server):
    assert all(server.completes(rank, tokens=n) for n in (40, 1, 2, 17) for rank in (0, 1))
    assert server.log.read_text().count("The 2 ranks price each step together") == 2


def test_a_rank_learns_from_the_others_prefill(server):
    assert server.completes(rank=1, prompt=123, tokens=3)
    steps = httpx.get(f"{server.url}/v1/ascend_serving/steps").json()["steps"]
    assert 123 in [step["prefill"] for step in steps]  # these are the steps of rank 0


@pytest.mark.parametrize(
    ("stop", "go_on"), [("/pause?mode=keep", "/resume"), ("/sleep?level=1&mode=keep", "/wake_up")]
)
def test_the_ranks_stop_and_go_on_together(server, stop, go_on):
    with ThreadPoolExecutor() as pool:
        decoding = pool.submit(server.completes, rank=1, tokens=300)
        server.wait_for_decodes()
        assert server.post(stop).is_success and server.post(go_on).is_success
        assert server.completes(rank=0) and decoding.result()
    assert server.post(stop).is_success and server.post(go_on).is_success
    assert server.completes(rank=1)


def test_a_dead_rank_hangs_nobody(server):
    processes = psutil.Process(server.process.pid).children(recursive=True)
    pid = int(re.search(r"EngineCore_DP1 pid=(\d+)", server.log.read_text())[1])
    with ThreadPoolExecutor() as pool:
        decoding = pool.submit(server.ask, rank=0, prompt=10, tokens=4000)
        server.wait_for_decodes()
        next(process for process in processes if process.pid == pid).kill()
        assert decoding.result().status_code >= 500
    server.process.wait(120)
    wait_for(lambda: not any(map(_is_alive, processes)))


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

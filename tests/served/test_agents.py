"""`@agents` on the emulated device: two ranks behind two API processes, each with a host tier."""

import json
import random
import shutil
import sys
from pathlib import Path

import httpx
import openai
import pytest

from tests.support.models import real_model, write_config
from tests.support.serving import metric, serving

pytestmark = pytest.mark.slow
PROFILE = {"name": "pretend card", "source": "a test", "block_size": 16, "kv_tokens": 2048}
PROFILE |= {"floor_ms": 1, "base_ms": 0, "token_us": 500, "context_ns": 0, "pair_ns": 0}
PROFILE |= {"kv_kib": 128, "host_us": 8}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    write_config(folder, vocab_size=49152, eos_token_id=2)
    for file in Path(real_model()).glob("tokenizer*.json"):
        shutil.copy(file, folder)
    (folder / "profile.yaml").write_text(json.dumps(PROFILE))
    command = [sys.executable, "-m", "ascend_serving", "serve", folder, "--max-model-len", "1024"]
    command += ["--emulate", folder / "profile.yaml", "--data-parallel-size", "2"]
    command += ["--additional-config", "@agents", "--enable-prompt-tokens-details"]
    with serving(command, folder / "log") as url:
        yield url


def cached(url, prompt):
    """A new connection each time, so that either API process may take it."""
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        model = client.models.list().data[0].id
        answer = client.completions.create(model=model, prompt=prompt, max_tokens=4)
    return answer.usage.prompt_tokens_details.cached_tokens


def test_every_turn_finds_its_history_though_the_sessions_outgrow_both_caches(url):
    generator = random.Random(0)
    sessions = [generator.choices(range(100, 9000), k=897) for _ in range(7)]
    for history, length in ((0, 641), (640, 769), (768, 897)):
        generator.shuffle(sessions)
        assert [cached(url, tokens[:length]) for tokens in sessions] == [history] * len(sessions)
    assert metric(url, "vllm:external_prefix_cache_hits_total") > 2000
    assert metric(url, "ascend_serving:recomputed_seconds_total") == 0
    engines = httpx.get(f"{url}/v1/ascend_serving/status").json()["engines"]
    assert [2 < engine["sessions_fit"] < 3 for engine in engines] == [True, True]

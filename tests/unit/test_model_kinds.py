"""Launch lines for each kind of model, from configs with no weights."""

import json
import socket

import pytest

from ascend_serving.cli.check import check_line
from ascend_serving.ops.device import Device
from tests.support.launch_lines import CHUNKING, ON, S, line
from tests.support.model_kinds import KINDS, write_kind
from tests.support.models import write_config

pytestmark = pytest.mark.slow  # vLLM inspects each kind of model

ENGINE = CHUNKING | {"constraints": "engine"}


def check(model, *args, **kwargs):
    return check_line([model, *line(*args, **kwargs)], Device.NPU)


@pytest.mark.parametrize("kind", ["glm5", "gemma4_text"])
def test_models_that_need_transformers_5_are_accepted(tmp_path, kind):
    result = check(write_kind(tmp_path, kind), "@chat", 4096)
    assert (result["errors"], result["chunked_prefill"]) == ([], True)


def test_gemma_4_keeps_its_images_whole(tmp_path):
    model = write_kind(tmp_path, "gemma4")
    assert check(model, {S: ON}, 2048)["buffer_tokens"] == 8192
    assert "--language-model-only" in check(model, "@chat", 4096)["errors"][0]
    assert check(model, "@chat", 4096, flags="--language-model-only")["errors"] == []


def test_a_multimodal_models_buffers_hold_a_step(tmp_path):
    result = check(write_kind(tmp_path, "qwen3.5"), "@qwen", 262_144)
    assert (result["max_num_batched_tokens"], result["buffer_tokens"]) == (262_144, 2048)


@pytest.mark.parametrize(("budget", "buffers"), [(None, 8192), (4096, 4096), (262_144, 16_384)])
def test_a_hybrid_models_buffers_hold_an_enlarged_block(tmp_path, budget, buffers):
    model = write_kind(tmp_path, "qwen3.5")
    result = check(model, {S: ENGINE}, 8192, budget, "--enable-prefix-caching")
    assert (result["chunk_size"], result["buffer_tokens"]) == (2048, buffers)


@pytest.mark.parametrize(("length", "warned"), [(32_768, False), (65_536, True)])
def test_large_buffers_for_whole_prompts_are_named(qwen, length, warned):
    assert (
        any("buffers" in warning for warning in check(qwen, {S: ON}, length)["warnings"]) == warned
    )


@pytest.mark.parametrize("config", ["{", "[]", json.dumps(KINDS["glm5"] | {"hidden_size": "big"})])
def test_a_damaged_config_is_refused(tmp_path, config):
    (tmp_path / "config.json").write_text(config)
    (error,) = check(str(tmp_path), "@demo")["errors"]
    assert "cannot be set up" in error


def test_a_local_model_needs_no_network(tmp_path, monkeypatch):
    (tmp_path / "tiny").mkdir()
    write_config(tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)  # "tiny" is also a valid name on the hub
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **_: pytest.fail(f"looked up {args}"))
    assert check("tiny", "@qwen", 4096)["errors"] == []


def test_offline_a_model_that_is_not_there_is_refused(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (error,) = check("nobody/nothing", "@demo")["errors"]
    assert "nobody/nothing cannot be set up" in error

"""The launch keys and API keys of a shared server."""

import json

import pytest
from vllm import AsyncEngineArgs

from ascend_serving.cli.check import check_line
from ascend_serving.cli.flags import parse_line
from ascend_serving.config.sources.api_keys import KEYS
from ascend_serving.ops.device import Device
from tests.support.launch_lines import CHUNKING, ON, S, line
from tests.support.models import write_config


def check(model, keys, flags="", device=Device.NPU):
    return check_line([model, *line({S: keys}, 4096, flags=flags)], device)


@pytest.mark.parametrize(
    ("space", "gib"), [("", 4), ("--swap-space 16", 16), ("--swap-space=8GiB -tp 2", 16)]
)
def test_swap_as_people_type_it(qwen, space, gib):
    result = check(qwen, ON, f"--preemption-mode SWAP {space}")
    assert (result["swap_gib"], result["warnings"]) == (gib, [])


@pytest.mark.parametrize(
    ("flags", "device", "quant", "why"),
    [
        ("--no-enable-prefix-caching", Device.NPU, {}, "needs prefix caching"),
        ("", Device.CPU, {}, "CPU platform"),
        ("", Device.NPU, {"kv_cache_type": "C8"}, "C8"),
        ("", Device.NPU, {"model.layers.0.mlp.down_proj.weight": "W8A8_MIX"}, "W8A8_MIX"),
        ("-pp 2", Device.NPU, {}, "pipeline parallelism"),
        ("-tp 4 -dcp 2", Device.NPU, {}, "context parallelism"),
    ],
)
def test_where_swap_cannot_work_it_says_why_and_recomputes(tmp_path, flags, device, quant, why):
    (tmp_path / "quant_model_description.json").write_text(json.dumps(quant))
    result = check(write_config(tmp_path), ON | {"preemption_mode": "swap"}, flags, device)
    assert result["swap_gib"] is None
    assert any(why in warning and "recompute" in warning for warning in result["warnings"])


@pytest.mark.parametrize(
    ("keys", "flags", "words"),
    [
        (CHUNKING | {"cache": {"eviction": "weighted"}}, "", '"constraints": "engine"'),
        (
            ON | {"cache": {"session_ttl_s": 5}},
            "--no-enable-prefix-caching",
            "needs prefix caching",
        ),
        (ON | {"tenants": {"a": {"kv_share": 0.7}, "b": {"kv_share": 0.7}}}, "", "more than 1"),
        (ON | {"policy": "wfq"}, "--scheduling-policy priority", "Keep one"),
        (ON, "--scheduling-policy wfq --priority-weights a:0", "above 0"),
        (ON | {"cache": {"pinned": [{"role": "System", "content": "Hi"}]}}, "", "lower case"),
        (ON, "--swap-space lots", "GiB"),
    ],
)
def test_refused(qwen, keys, flags, words):
    (error,) = check(qwen, keys, flags)["errors"]
    assert words in error


def test_a_pipeline_swaps_on_cuda(qwen):
    assert check(qwen, ON | {"preemption_mode": "swap"}, "-pp 2", Device.CUDA)["swap_gib"] == 8


@pytest.mark.parametrize(("variable", "flags"), [("1", ""), ("0", "--grpc")])
def test_tenant_keys_refuse_a_frontend_that_would_not_check_them(
    qwen, monkeypatch, variable, flags
):
    monkeypatch.setenv(KEYS, "gold: k1")
    assert check(qwen, ON)["errors"] == []
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", variable)
    (error,) = check(qwen, ON, flags)["errors"]
    assert (flags or "VLLM_USE_RUST_FRONTEND") in error


def test_a_pin_that_names_a_file_is_doubted(qwen):
    keys = ON | {"cache": {"pinned": [f"{qwen}/config.json"]}}
    (warning, *_) = check(qwen, keys, "--skip-tokenizer-init")["warnings"]
    assert "not the file" in warning


def test_a_keys_tenant_in_another_letter_case_is_doubted(qwen, monkeypatch):
    monkeypatch.setenv(KEYS, "GOLD=k1, free=k2")
    (warning,) = check(qwen, ON | {"tenants": {"gold": {}}})["warnings"]
    assert "GOLD" in warning and "gold" in warning


@pytest.mark.parametrize(
    ("keys", "cache", "sharing"),
    [
        ("", {}, None),
        ("gold=key-1", {}, "tenant"),
        ("gold=key-1", {"sharing": "all"}, "all"),
        ("", {"eviction": "partition"}, "tenant"),
    ],
)
def test_tenants_with_keys_share_no_cached_prompt_unless_told_to(
    qwen, monkeypatch, keys, cache, sharing
):
    if keys:
        monkeypatch.setenv(KEYS, keys)
    assert check(qwen, ON | {"cache": cache})["cache_sharing"] == sharing


@pytest.mark.each_vllm
@pytest.mark.parametrize("keys", [{}, {S: ON}], ids=["vLLM's scheduler", "ours"])
def test_no_draft_comes_from_another_tenants_answer(qwen, monkeypatch, keys):
    def answers_kept():
        words = [qwen, *line(keys, 4096, flags="--spec-method ngram --spec-tokens 2")]
        config = AsyncEngineArgs.from_cli_args(parse_line(words)).create_engine_config()
        return config.speculative_config.suffix_decoding_max_cached_requests

    assert answers_kept() > 0
    monkeypatch.setenv(KEYS, "gold=key-1")
    assert answers_kept() == 0

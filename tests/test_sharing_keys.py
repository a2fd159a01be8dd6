"""The launch keys and API keys of a shared server."""

import pytest

from ascend_serving.cli.check import check_line
from ascend_serving.config.api_keys import KEYS, digest, read_tenant_keys
from ascend_serving.config.errors import LaunchError
from ascend_serving.ops.device import Device
from tests.launch_lines import CHUNKING, ON, S, line
from tests.models import write_config


def check(model, keys, flags="", device=Device.NPU):
    return check_line([model, *line({S: keys}, 4096, flags=flags)], device)


@pytest.mark.parametrize(
    ("space", "gib"), [("", 4), ("--swap-space 16", 16), ("--swap-space=8GiB -tp 2", 16)]
)
def test_swap_as_people_type_it(qwen, space, gib):
    result = check(qwen, ON, f"--preemption-mode SWAP {space}")
    assert (result["swap_gib"], result["warnings"]) == (gib, [])


@pytest.mark.parametrize(
    ("flags", "device", "c8", "why"),
    [
        ("--no-enable-prefix-caching", Device.NPU, False, "needs prefix caching"),
        ("", Device.CPU, False, "CPU platform"),
        ("", Device.NPU, True, "C8"),
    ],
)
def test_where_swap_cannot_work_it_says_why_and_recomputes(tmp_path, flags, device, c8, why):
    if c8:
        (tmp_path / "quant_model_description.json").write_text('{"kv_cache_type": "C8"}')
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
        (ON, "--swap-space lots", "GiB"),
    ],
)
def test_refused(qwen, keys, flags, words):
    (error,) = check(qwen, keys, flags)["errors"]
    assert words in error


@pytest.mark.parametrize("text", ["a: k1, b=k2", "# keys\r\n\r\na: 'k1'\r\n\"b\" : k2  # new\r\n"])
def test_api_keys_as_people_type_them(monkeypatch, text):
    monkeypatch.setenv(KEYS, text)
    assert read_tenant_keys() == {digest("k1"): "a", digest("k2"): "b"}


@pytest.mark.parametrize("text", ["hunter2", "a: hunter2, b: hunter2", ""])
def test_bad_api_keys_are_refused_without_being_shown(monkeypatch, text):
    monkeypatch.setenv(KEYS, text)
    with pytest.raises(LaunchError) as caught:
        read_tenant_keys()
    assert "hunter2" not in str(caught.value)

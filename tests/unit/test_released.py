"""What users wrote or stored with a release still works. tests/released keeps a sample of each."""

import json
import os
import re
from pathlib import Path

import pytest
import yaml

from ascend_serving.cli.check import check_line
from ascend_serving.cli.main import main
from ascend_serving.config.sources.request_log import LogLine
from ascend_serving.ops.device import Device
from ascend_serving.planning.reports.report import read_reports, to_json
from ascend_serving.profiles.estimate.card import read_card
from ascend_serving.profiles.profile import read_profile
from ascend_serving.scheduler.cost.model import Work
from ascend_serving.traces.formats.files import read_trace

pytestmark = pytest.mark.each_vllm

RELEASES = Path(__file__).parents[1] / "released"  # a folder for each, named by its commit
LAUNCHES = {
    "batch.yaml": {"policy": "fcfs", "chunk_size": 8192},
    "chat.yaml": {"policy": "priority", "ttft_ms": 500, "tpot_ms": 50},
    "demo.yaml": {"ttft_ms": 3000, "tpot_ms": 200},
    "every_key.json": {"order": "prefix", "chunk_size": 1024, "eviction": "partition"},
    "qwen.yaml": {"graph_mode": True, "chunked_prefill": True, "prefix_caching": False},
    "saas.yaml": {"policy": "wfq", "ttft_ms": 3000},
    "tiers.yaml": {"policy": "priority", "ttft_ms": 3000},
}


def each(pattern):
    files = sorted(RELEASES.glob(f"*/{pattern}"))
    assert files
    return pytest.mark.parametrize("file", files, ids=lambda file: str(file.relative_to(RELEASES)))


def assert_contains(now, then):
    if isinstance(then, dict):
        for key, value in then.items():
            assert_contains(now[key], value)
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_contains(*pair)
    else:
        assert now == then


@each("launch/*")
def test_launch_files(qwen, file):
    flags = f"--max-model-len 8192 --max-num-batched-tokens 8192 --additional-config @{file}"
    result = check_line([qwen, *flags.split()], Device.NPU)
    assert result["errors"] == []
    assert_contains(result, {"scheduler": "ascend"} | LAUNCHES[file.name])


def test_flags_that_vllm_removed(qwen):
    flags = "--scheduling-policy wfq --priority-weights a:3,b:1 --preemption-mode recompute"
    flags += " --swap-space 4 --num-scheduler-steps 8 --max-model-len 4096"
    result = check_line([qwen, *flags.split()], Device.NPU)
    assert_contains(result, {"errors": [], "scheduler": "ascend", "policy": "wfq"})


@each("flags.json")
def test_each_commands_flags(file, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    for command, flags in json.loads(file.read_text()).items():
        with pytest.raises(SystemExit):
            main([command, "--help"])
        assert set(flags) <= set(re.findall("--[a-z-]+", capsys.readouterr().out)), command


@pytest.mark.parametrize(
    ("release", "tokens", "seconds"), [("7730427", 500, 0.0878235), ("6c4dac0", 3000, 0.2547222)]
)
def test_a_profile_gives_the_same_times(release, tokens, seconds):
    profile = read_profile(str(RELEASES / release / "profile.yaml"))
    work = Work(decodes=10, context=9000).with_chunk(0, tokens)
    assert profile.seconds(work) == pytest.approx(seconds)


@each("card.yaml")
def test_a_card_opens_whole(file):
    assert_contains(read_card(str(file)).model_dump(), yaml.safe_load(file.read_text()))


@each("report.json")
def test_a_report_opens_whole(file):
    assert_contains(json.loads(to_json(read_reports(file))), json.loads(file.read_text()))


@each("requests.jsonl")
def test_a_request_log_opens_whole_and_is_a_trace(file):
    for line in file.read_text().splitlines():
        assert_contains(LogLine.model_validate_json(line).model_dump(), json.loads(line))
    trace = read_trace(file, warn=lambda _: None)
    assert trace.prompts.tolist() == [200, 300, 300, 70, 130]
    assert trace.labels["tenant"] == ["chat", "chat", "chat", "night", "agents"]
    assert trace.prefixes[0] == trace.prefixes[1][:3]

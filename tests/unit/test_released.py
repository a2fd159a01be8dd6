"""What users wrote or stored with a release still works. tests/released keeps a sample of each."""

import json
import os
import re
from pathlib import Path

import pytest

from ascend_serving.bench.profile import read_profile
from ascend_serving.bench.report import read_reports, to_json
from ascend_serving.cli.check import check_line
from ascend_serving.cli.main import main
from ascend_serving.ops.device import Device
from ascend_serving.scheduler.cost.model import Work

pytestmark = pytest.mark.each_vllm

RELEASE = Path(__file__).parents[1] / "released/0.1.0"
LAUNCHES = {
    "batch.yaml": {"policy": "fcfs", "chunk_size": 8192},
    "chat.yaml": {"policy": "priority", "ttft_ms": 500, "tpot_ms": 50},
    "every_key.json": {"order": "prefix", "chunk_size": 1024, "eviction": "partition"},
    "qwen.yaml": {"graph_mode": True, "chunked_prefill": True, "prefix_caching": False},
    "saas.yaml": {"policy": "wfq", "ttft_ms": 3000},
}


def assert_contains(now, then):
    if isinstance(then, dict):
        for key, value in then.items():
            assert_contains(now[key], value)
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_contains(*pair)
    else:
        assert now == then


@pytest.mark.parametrize("file", sorted(RELEASE.glob("launch/*")), ids=lambda file: file.name)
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


@pytest.mark.parametrize(
    ("command", "flags"), json.loads((RELEASE / "flags.json").read_text()).items()
)
def test_each_commands_flags(command, flags, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(flags) <= set(re.findall("--[a-z-]+", capsys.readouterr().out))


def test_a_profile_gives_the_same_times():
    work = Work(decodes=10, context=9000).with_chunk(0, 500)
    assert read_profile(str(RELEASE / "profile.yaml")).seconds(work) == pytest.approx(0.0878235)


def test_a_report_opens_whole():
    file = RELEASE / "report.json"
    assert_contains(json.loads(to_json(read_reports(file))), json.loads(file.read_text()))

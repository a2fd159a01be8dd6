"""Faults in our own keys are named before vLLM is imported. Its flags are left to its parser."""

import json
import subprocess
import sys

import pytest

from ascend_serving.cli.check import check_line
from ascend_serving.cli.flags import refuse_launch_quickly
from ascend_serving.ops.device import Device
from tests.support.launch_lines import ACCEPTED, S, line


def test_faults_that_need_no_model_import_neither_torch_nor_vllm():
    faults = {
        "Did you mean chunk_size?": ["check", "m", *line({S: {"chunk_sise": 1}})],
        "trailing comma": ["check", "m", *line('{"a": 1,}')],
        "no such folder": ["check", "/no/such/model"],
        "nothing": ["simulate", "--additional_config=@nothing"],
    }
    program = f"""
import sys
from ascend_serving.cli.main import main
print([main(words) for words in {list(faults.values())}], {{"torch", "vllm"}} & set(sys.modules))
main(["check", "m", "--json", "--additional-config", "{{"])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    first, _, refusal = done.stdout.partition("\n")
    assert first == f"{[2] * len(faults)} set()"
    assert [words for words in faults if words not in done.stderr] == []
    assert "JSON" in json.loads(refusal)["errors"][0]


@pytest.mark.each_vllm
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max-num-sesq 8", "Did you mean --max-num-seqs?"),
        ("--zzz", "--help=WORD"),
        ("--max_num_seqs=many", "--max-num-seqs"),
        ("--dtype fp16", "half"),
        ("--speculative-config {method:mtp}", "--speculative-config"),
    ],
)
def test_a_bad_flag_is_named(qwen, flags, cause):
    (error,) = check_line([qwen, *flags.split()], Device.NPU)["errors"]
    assert cause in error


@pytest.mark.parametrize("case", ACCEPTED)
def test_no_good_line_is_refused_early(case):
    assert refuse_launch_quickly(["m", *ACCEPTED[case].flags]) is None

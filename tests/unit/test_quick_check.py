"""The faults that are reported before vLLM is imported."""

import argparse
import json
import subprocess
import sys

import pytest

from ascend_serving.cli.quick_check import refuse_launch_quickly
from ascend_serving.config.errors import LaunchError
from ascend_serving.engine.compat import commands
from tests.support.launch_lines import ACCEPTED, CHUNKING, REFUSED, S, line


def problems(*words):
    try:
        refuse_launch_quickly(list(words), argparse.ArgumentParser())
    except LaunchError as error:
        return error.problems
    return []


def test_faults_that_need_no_model_import_neither_torch_nor_vllm():
    faults = {
        "Did you mean --max-num-seqs?": ["check", "m", "--max-num-sesq", "8"],
        "Give a number": ["check", "m", "--max_num_seqs=many"],
        "Give one of auto, half": ["check", "m", "--dtype", "fp16"],
        "--block-size is 'big'": ["check", "m", "--block-size", "big"],
        "is not valid JSON": ["check", "m", "--speculative-config", "{method:mtp}"],
        "Did you mean chunk_size?": ["check", "m", *line({S: {"chunk_sise": 1}})],
        "trailing comma": ["check", "m", *line('{"a": 1,}')],
        "not a multiple of 256": ["check", "m", *line({S: CHUNKING}, 512, 1000)],
        "no such folder": ["check", "/no/such/model"],
        "Did you mean --against?": ["simulate", "--agianst", "vllm"],
    }
    program = f"""
import sys
from ascend_serving.cli.main import main
print([main(words) for words in {list(faults.values())}], {{"torch", "vllm"}} & set(sys.modules))
main(["check", "m", "--json", "--prot", "1"])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    first, _, refusal = done.stdout.partition("\n")
    assert first == f"{[2] * len(faults)} set()"
    assert [words for words in faults if words not in done.stderr] == []
    assert "--port" in json.loads(refusal)["errors"][0]


@pytest.mark.each_vllm
def test_every_flag_of_this_vllm_is_found_in_its_source():
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = commands.MAKE_ARG_PARSER.get()(FlexibleArgumentParser())
    flags = {flag for flag in commands.flag_actions(parser) if flag.startswith("--")}
    assert flags - commands.flags_in_source() == set()
    values = commands.values_in_source()
    assert {"--dtype", "--max-model-len"} <= set(values)
    for flag, kind in values.items():
        action = commands.flag_actions(parser)[flag]
        if kind is float:
            with pytest.raises((ValueError, argparse.ArgumentTypeError)):
                action.type("many")
        else:
            assert set(action.choices) - {None, "None"} == set(kind), flag


def test_no_good_line_is_refused():
    lines = [case.flags for case in ACCEPTED.values()]
    lines += [["--max-num-seq", "8"], ["--max-model-len", "auto"], ["-tp", "2", "--port=80"]]
    lines += [line({S: CHUNKING}, flags="--enable-prefix-caching --no-enable-prefix-cach")]
    assert [found for flags in lines if (found := problems("m", *flags))] == []


def test_a_quick_refusal_gives_every_reason_of_the_full_one():
    quick = {name: problems("m", *flags) for name, (flags, _) in REFUSED.items()}
    assert sum(map(bool, quick.values())) > len(quick) * 0.7
    for name, (_, reasons) in REFUSED.items():
        for error, words in zip(quick[name], reasons, strict=bool(quick[name])):
            assert all(word in error for word in words), error

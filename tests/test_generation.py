"""Greedy output is token for token that of `transformers`, in every mode, on the real engine."""

import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.generate import MODES
from tests.models import REAL_MODEL, write_model
from tests.prompts import NEW_TOKENS, PROMPTS

pytestmark = pytest.mark.slow


def reference(model):
    loaded, outputs = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), []
    with torch.no_grad():
        for prompt in PROMPTS:
            step, tokens, cache = prompt, [], None
            while len(tokens) < NEW_TOKENS:
                result = loaded(torch.tensor([step]), past_key_values=cache)
                step, cache = [int(result.logits[0, -1].argmax())], result.past_key_values
                tokens += step
            outputs.append(tokens)
    return outputs


def run_engine(jobs, root, **environment):
    command = [sys.executable, "-m", "tests.generate", json.dumps(jobs)]
    done = subprocess.run(
        command, cwd=root, env=os.environ | environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    (result,) = [line for line in done.stdout.splitlines() if line.startswith("[{")]
    return json.loads(result), done.stdout


@pytest.mark.parametrize("family", ["real", "Qwen2", "Qwen3"])
def test_every_mode_matches_transformers(family, tmp_path, pytestconfig):
    model = REAL_MODEL if family == "real" else write_model(tmp_path, family)
    jobs = [(model, mode, {"dtype": "float32"}) for mode in MODES]
    results, log = run_engine(jobs, pytestconfig.rootpath, ASCEND_SERVING_DEVICE="cpu")
    expected = reference(model)
    assert len({token for tokens in expected for token in tokens}) > 10, "the model is degenerate"
    for mode, result in zip(MODES, results, strict=True):
        assert result["tokens"] == expected, mode
    assert results[-1]["preemptions"] > 0
    assert "add_rms_norm: pytorch" in log and "vendor" not in log


def test_the_vendors_layers_give_the_same_output(tmp_path, pytestconfig):
    model = write_model(tmp_path, "Qwen3")
    jobs = [(model, "chunked", {"dtype": "float32"})]
    (result,), log = run_engine(
        jobs, pytestconfig.rootpath, ASCEND_SERVING_DEVICE="cpu", ASCEND_SERVING_OPS="off"
    )
    assert result["tokens"] == reference(model)
    assert "the vendor's layers run" in log


def test_llm_takes_the_old_keywords(tmp_path, pytestconfig):
    model = write_model(tmp_path, "Qwen2")
    old = {"enable_chunked_prefill": True, "enable_prefix_caching": True, "kv_cache_dtype": "fp8"}
    old |= {"preemption_mode": "swap", "swap_space": 4, "dtype": "float32"}
    (result,), log = run_engine(
        [(model, "chunked", old)], pytestconfig.rootpath, ASCEND_SERVING_DEVICE="cpu"
    )
    assert result["tokens"] == reference(model)
    assert "preempted requests recompute" in log


@pytest.mark.parametrize("kind", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_workers_each_run_our_ops_and_give_the_same_output(kind, tmp_path, pytestconfig):
    model = write_model(tmp_path, "Qwen3")
    jobs = [(model, "preempting", {"dtype": "float32", kind: 2})]
    (result,), log = run_engine(jobs, pytestconfig.rootpath, ASCEND_SERVING_DEVICE="cpu")
    assert result["tokens"] == reference(model)
    assert log.count("add_rms_norm: pytorch") == 2

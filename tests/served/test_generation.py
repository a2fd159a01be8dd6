"""The real engine's text: that of `transformers` when greedy, and the same however it is scheduled.

Importing vLLM takes longer than any job here, so one process runs them all.
"""

import json
import os
import re
import subprocess
import sys
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.generate import JOB_STARTS, MODES
from tests.support.models import REAL_MODEL, write_model
from tests.support.prompts import NEW_TOKENS, PROMPTS
from tests.support.sampled_requests import FEW, LONG_PROMPT, NOT_WITH_DRAFTS, REQUESTS

pytestmark = pytest.mark.slow

FAMILIES = ("real", "Qwen2", "Qwen3")
PARALLEL = ("tensor_parallel_size", "pipeline_parallel_size")
OLD_KEYWORDS = {
    "enable_chunked_prefill": True,
    "enable_prefix_caching": True,
    "kv_cache_dtype": "fp8",
    "preemption_mode": "swap",
    "swap_space": 4,
}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
CROWDED = {
    "batched": {"mode": "whole"},
    "preempting": {"mode": "preempting"},
    "speculating": {"mode": "preempting", "speculative_config": NGRAM | {"prompt_lookup_min": 1}},
}


@cache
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


def run_engines(jobs, root, folder, **environment):
    """Returns a function from a job's name to its result, with its log under `log`."""
    saved = folder / "results.json"
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.generate", json.dumps(list(jobs.values())), saved],
        cwd=root,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    results = dict(zip(jobs, json.loads(saved.read_text()), strict=True))
    logs = dict(zip(jobs, done.stdout.split(JOB_STARTS)[1:], strict=True))

    def result_of(name):
        assert "failure" not in results[name], results[name]["failure"]
        return results[name] | {"log": logs[name]}

    return result_of


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    tiny = {family: write_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES[1:]}
    # The real tokenizer's vocabulary, so that stop strings and grammars have text to work on.
    wordy = write_model(tmp_path_factory.mktemp("wordy"), "Qwen3", vocab_size=49152, hidden_size=64)
    return tiny | {"real": REAL_MODEL, "wordy": wordy}


@pytest.fixture(scope="module")
def result_of(models, tmp_path_factory, pytestconfig):
    def greedy(family, mode, **options):
        ours = {"ASCEND_SERVING_OPS": "on"}
        job = {"model": models[family], "mode": mode, "dtype": "float32", "environment": ours}
        return job | options

    # In bf16 the least difference in arithmetic soon changes a token.
    sampled = {"model": models["wordy"], "tokenizer": REAL_MODEL, "dtype": "bfloat16"}
    jobs = {
        **{(family, mode): greedy(family, mode) for family in FAMILIES for mode in MODES},
        "ops off": greedy("Qwen3", "chunked", environment={"ASCEND_SERVING_OPS": "off"}),
        "old keywords": greedy("Qwen2", "chunked", **OLD_KEYWORDS),
        "alone": sampled | {"mode": "whole", "work": "alone"},
        **{name: sampled | job | {"work": "together"} for name, job in CROWDED.items()},
        **{kind: greedy("Qwen3", "preempting", **{kind: 2}) for kind in PARALLEL},
    }
    # An empty CUDA_VISIBLE_DEVICES makes vLLM believe that Triton works.
    environment = {"ASCEND_SERVING_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    return run_engines(jobs, pytestconfig.rootpath, tmp_path_factory.mktemp("jobs"), **environment)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_mode_matches_transformers(family, mode, models, result_of):
    result, expected = result_of((family, mode)), reference(models[family])
    assert len({token for tokens in expected for token in tokens}) > 10, "the model is degenerate"
    assert result["tokens"] == expected
    assert result["preemptions"] > 0 or mode != "preempting"
    assert "add_rms_norm: pytorch" in result["log"] and "vendor" not in result["log"]


def test_the_vendors_layers_give_the_same_output(models, result_of):
    assert result_of("ops off")["tokens"] == reference(models["Qwen3"])
    assert "the vendor's layers run" in result_of("ops off")["log"]


def test_llm_takes_the_old_keywords(models, result_of):
    assert result_of("old keywords")["tokens"] == reference(models["Qwen2"])
    assert "preempted requests recompute" in result_of("old keywords")["log"]


@pytest.mark.parametrize("kind", PARALLEL)
def test_two_workers_each_run_our_ops_and_give_the_same_output(kind, models, result_of):
    assert result_of(kind)["tokens"] == reference(models["Qwen3"])
    assert result_of(kind)["log"].count("add_rms_norm: pytorch") == 2


@pytest.mark.parametrize("crowd", CROWDED)
def test_a_request_gets_the_same_answer_in_a_crowd_as_alone(crowd, result_of):
    result, expected = result_of(crowd), result_of("alone")["answers"]
    if crowd == "speculating":
        expected = {name: expected[name] for name in REQUESTS if name not in NOT_WITH_DRAFTS}
    for answers in result["rounds"]:
        assert [name for name in expected if answers[name] != expected[name]] == []
    assert result["cached"] > 0
    assert (result["preemptions"] > 0) == (crowd != "batched")
    assert (result["drafts"] > 0) == (crowd == "speculating")


def test_the_sampling_parameters_take_effect(result_of):
    answers = result_of("alone")["answers"]
    text = {name: answer["text"][0] for name, answer in answers.items()}
    assert text["seed"] != text["another seed"] and len(set(answers["n"]["text"])) == 3
    assert set(answers["allowed_token_ids"]["tokens"][0]) <= set(FEW)
    assert len(answers["min_tokens 9"]["tokens"][0]) > 9
    assert answers["stop"]["ends"] == answers["min_tokens 9"]["ends"] == ["stop"]
    assert len(answers["prompt_logprobs"]["prompt_logprobs"]) == len(LONG_PROMPT) - 1
    assert text["choice"] in ("yes please", "no thanks")
    assert re.match(r'\{\s*"', text["a tool's arguments"])
    assert re.match("[xy]{9}", text["another backend"])
    assert not any("error" in answer["ends"] for answer in answers.values())


def test_by_default_the_ops_are_raced_and_every_start_chooses_alike(result_of):
    logs = [result_of(name)["log"] for name in ("alone", *CROWDED)]
    first, *later = [re.findall(r"\w+: \w+.* \(ours took .* tokens\)", log) for log in logs]
    assert len(first) >= 4 and all(choices == first for choices in later)


def test_a_harmful_request_fails_alone(result_of):
    for name, outcome in result_of("alone")["harmful"].items():
        assert outcome == "error" or outcome.startswith("refused"), name

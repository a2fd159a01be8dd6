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
from tests.support.models import real_model, write_model
from tests.support.prompts import NEW_TOKENS, PROMPTS
from tests.support.sampled_requests import FEW, LONG_PROMPT, NOT_WITH_DRAFTS, REQUESTS

pytestmark = pytest.mark.slow

each_vllm = pytest.mark.each_vllm
TINY = ("Qwen2", "Qwen3")
PARALLEL = ("tensor_parallel_size", "pipeline_parallel_size")
OLD_KEYWORDS = {
    "enable_chunked_prefill": True,
    "enable_prefix_caching": True,
    "kv_cache_dtype": "fp8",
    "preemption_mode": "swap",
    "swap_space": 4,
}
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 2,
}
CROWDED = {
    "batched": {"mode": "whole"},
    "preempting": {"mode": "preempting"},
    "speculating": {"mode": "preempting", "speculative_config": NGRAM, "draft_lengths": [3]},
}


def greedy(family, mode, **options):
    ours = {"ASCEND_SERVING_OPS": "on"}
    return {"model": family, "mode": mode, "dtype": "float32", "environment": ours} | options


# In bf16 the least difference in arithmetic soon changes a token.
SAMPLED = {"model": "wordy", "tokenizer": "real", "dtype": "bfloat16"}
EVERY_MODE = {
    # The real model is slow. Its job with drafts runs it in plain chunks.
    **{f"real {mode}": greedy("real", mode) for mode in ("whole", "slo", "preempting")},
    **{f"{family} {mode}": greedy(family, mode) for family in TINY for mode in MODES},
}
JOBS = {
    **EVERY_MODE,
    "real drafts": greedy(
        "real", "chunked", speculative_config=NGRAM, draft_lengths=[3, 0, 1, 3, 2]
    ),
    "ops off": greedy("Qwen3", "chunked", environment={"ASCEND_SERVING_OPS": "off"}),
    "old keywords": greedy("Qwen2", "chunked", **OLD_KEYWORDS),
    "alone": SAMPLED | {"mode": "whole", "work": "alone"},
    **{name: SAMPLED | job | {"work": "together"} for name, job in CROWDED.items()},
    **{kind: greedy("Qwen3", "preempting", **{kind: 2}) for kind in PARALLEL},
}


def each_job(*names, on_each_vllm=()):
    """Only the jobs that the selected tests name are run."""
    cases = [pytest.param(name, marks=[each_vllm] * (name in on_each_vllm)) for name in names]
    return pytest.mark.parametrize("job", cases)


@cache
def loaded(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


@torch.no_grad()
def reference(model, answers):
    """The best token of `transformers` at each place in the answers.

    An answer that equals this is its greedy text, and one pass finds that out.
    """
    assert [len(answer) for answer in answers] == [NEW_TOKENS] * len(PROMPTS)
    texts = [torch.tensor([p + answer[:-1]]) for p, answer in zip(PROMPTS, answers, strict=True)]
    scores = [loaded(model)(text, logits_to_keep=NEW_TOKENS).logits[0] for text in texts]
    return [each.argmax(-1).tolist() for each in scores]


def assert_matches_transformers(job, models, result):
    tokens = result["tokens"]
    assert tokens == reference(models[JOBS[job]["model"]], tokens)
    assert len({token for answer in tokens for token in answer}) > 10, "the model is degenerate"


def alike(answer, other):
    """Text and tokens are equal. A logit may round the other way, which in bf16 is 1/32 here."""

    def within(row, others):
        return all(any(abs(value - each) < 0.05 for each in others) for value in row)

    return all(answer[key] == other[key] for key in ("text", "tokens", "ends")) and all(
        within(row, others) and within(others, row)
        for key in ("logprobs", "prompt_logprobs")
        for row, others in zip(answer[key], other[key], strict=True)
    )


def run_engines(jobs, root, folder, **environment):
    """Returns a function from a job's name to its result, with its log under `log`."""
    saved, log = folder / "results.json", folder / "log"
    command = [sys.executable, "-m", "tests.support.generate", json.dumps([*jobs.values()]), saved]
    with log.open("w") as file:
        done = subprocess.run(
            command, cwd=root, env=os.environ | environment, stdout=file, stderr=file, timeout=1200
        )
    assert done.returncode == 0, log.read_text()[-6000:]
    results = dict(zip(jobs, json.loads(saved.read_text()), strict=True))
    logs = dict(zip(jobs, log.read_text().split(JOB_STARTS)[1:], strict=True))

    def result_of(name):
        assert "failure" not in results[name], results[name]["failure"]
        return results[name] | {"log": logs[name]}

    return result_of


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    tiny = {family: write_model(tmp_path_factory.mktemp(family), family) for family in TINY}
    # The real tokenizer's vocabulary, so that stop strings and grammars have text to work on.
    wordy = write_model(tmp_path_factory.mktemp("wordy"), "Qwen3", vocab_size=49152, hidden_size=64)
    return tiny | {"real": real_model(), "wordy": wordy}


@pytest.fixture(scope="module")
def result_of(models, tmp_path_factory, request):
    tests = [item for item in request.session.items if item.module is request.module]
    wanted = {test.callspec.params["job"] for test in tests}
    wanted |= {"alone"} if wanted & set(CROWDED) else set()
    jobs = {
        name: job | {key: models[job[key]] for key in ("model", "tokenizer") if key in job}
        for name, job in JOBS.items()
        if name in wanted
    }
    # An empty CUDA_VISIBLE_DEVICES makes vLLM believe that Triton works.
    environment = {"ASCEND_SERVING_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    folder = tmp_path_factory.mktemp("jobs")
    return run_engines(jobs, request.config.rootpath, folder, **environment)


@each_job(*EVERY_MODE, on_each_vllm=("Qwen2 whole", "Qwen3 preempting"))
def test_every_mode_matches_transformers(job, models, result_of):
    result = result_of(job)
    assert_matches_transformers(job, models, result)
    assert result["preemptions"] > 0 or JOBS[job]["mode"] != "preempting"
    assert " rms_norm: pytorch" in result["log"] and "vendor" not in result["log"]


@each_vllm
@each_job("real drafts")
def test_drafts_of_a_changing_length_leave_the_text_alone(job, models, result_of):
    result = result_of(job)
    assert_matches_transformers(job, models, result)
    assert max(draft["length"] for draft in result["drafts"]) == 3
    assert all(draft["length"] <= draft["asked"] for draft in result["drafts"])
    assert result["turns"] < 0.9 * len(PROMPTS) * NEW_TOKENS, "few drafts were accepted"


@each_job("ops off")
def test_the_vendors_layers_give_the_same_output(job, models, result_of):
    assert_matches_transformers(job, models, result_of(job))
    assert "the vendor's layers run" in result_of(job)["log"]


@each_job("old keywords")
def test_llm_takes_the_old_keywords(job, models, result_of):
    assert_matches_transformers(job, models, result_of(job))
    assert "preempted requests recompute" in result_of(job)["log"]


@each_job(*PARALLEL)
def test_two_workers_each_run_our_ops_and_give_the_same_output(job, models, result_of):
    assert_matches_transformers(job, models, result_of(job))
    assert result_of(job)["log"].count("add_rms_norm: pytorch") == 2


@each_job(*CROWDED, on_each_vllm=("preempting", "speculating"))
def test_a_request_gets_the_same_answer_in_a_crowd_as_alone(job, result_of):
    result, expected = result_of(job), result_of("alone")["answers"]
    if job == "speculating":
        expected = {name: expected[name] for name in REQUESTS if name not in NOT_WITH_DRAFTS}
    for answers in result["rounds"]:
        assert [name for name in expected if not alike(answers[name], expected[name])] == []
    assert result["cached"] > 0
    assert (result["preemptions"] > 0) == (job != "batched")
    assert bool(result["drafts"]) == (job == "speculating")


@each_vllm
@each_job("alone")
def test_the_sampling_parameters_take_effect(job, result_of):
    answers = result_of(job)["answers"]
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


@each_job(*CROWDED)
def test_by_default_the_ops_are_raced_and_every_start_chooses_alike(job, result_of):
    logs = [result_of(name)["log"] for name in ("alone", job)]
    first, later = [re.findall(r"\w+: \w+.* \(ours took .* tokens\)", log) for log in logs]
    assert len(first) >= 4 and later == first


@each_vllm
@each_job("alone")
def test_a_harmful_request_fails_alone(job, result_of):
    for name, outcome in result_of(job)["harmful"].items():
        assert outcome == "error" or outcome.startswith("refused"), name

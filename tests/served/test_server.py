"""The OpenAI API of a really started server, through the `openai` client."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from ascend_serving.cli.main import main
from ascend_serving.profiles.profile import read_profile
from ascend_serving.scheduler.cost.model import Work
from tests.support.models import REAL_MODEL, real_model
from tests.support.serving import metric, serving, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.each_vllm]

KEYS = {
    "enabled": True,
    "chunked_prefill_enabled": True,
    "slo": {"ttft_ms": 5000, "tpot_ms": 500},
    "overload": {"max_queued_requests": 3, "max_wait_ms": 6000},
}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
YES_OR_NO = {"structured_outputs": {"choice": ["yes", "no"]}}
ENDLESS = {"prompt": "One", "max_tokens": 1000, "stream": True, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "launch.json").write_text(json.dumps({"ascend_scheduler_config": KEYS}))
    command = [sys.executable, "-m", "ascend_serving", "serve", real_model()]
    command += [f"--served-model-name={REAL_MODEL}", "--max-model-len=1024", "--max-num-seqs=2"]
    command += ["--swap-space=16", "--additional-config", f"@{folder}/launch.json"]
    with serving(command, folder / "log") as url:
        yield url
    log = (folder / "log").read_text()
    assert "--swap-space 16 has no effect" in log and "max_num_batched_tokens  1024" in log


@pytest.fixture
def client(url):
    yield openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=120)
    wait_for(lambda: metric(url, "vllm:num_requests_running") == 0)
    assert (
        metric(url, "vllm:kv_cache_usage_perc") == metric(url, "ascend_serving:queued_tokens") == 0
    )


def chat(client, **options):
    options = {"messages": QUESTION, "temperature": 0, "max_tokens": 12} | options
    return client.chat.completions.create(model=REAL_MODEL, **options)


def test_models_and_metrics(client, url):
    assert [model.id for model in client.models.list()] == [REAL_MODEL]
    assert 'scheduler="ascend"' in httpx.get(f"{url}/metrics").text


def test_chat_streamed_and_not(client):
    whole = chat(client).choices[0].message.content
    assert "Paris" in whole
    assert (
        "".join(part.choices[0].delta.content or "" for part in chat(client, stream=True)) == whole
    )


def test_completions_streamed_and_not(client):
    options = {"model": REAL_MODEL, "prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 6}
    whole = client.completions.create(**options).choices[0].text
    assert "5" in whole
    assert (
        "".join(p.choices[0].text for p in client.completions.create(**options, stream=True))
        == whole
    )


def test_several_samples_with_logprobs_and_own_targets(client):
    targets = {"vllm_xargs": {"ttft_ms": 900, "tpot_ms": "250.5", "theirs": 1}}
    reply = chat(
        client, n=3, temperature=1, top_p=0.9, logprobs=True, top_logprobs=2, extra_body=targets
    )
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert all(len(choice.logprobs.content[0].top_logprobs) == 2 for choice in reply.choices)


def test_structured_output(client):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}},
        "required": ["city"],
    }
    form = {
        "type": "json_schema",
        "json_schema": {"name": "answer", "schema": schema | {"additionalProperties": False}},
    }
    reply = chat(client, response_format=form, max_tokens=60)
    assert json.loads(reply.choices[0].message.content)["city"] in ("Paris", "Rome")


def test_a_grammar_ends_the_answer_despite_ignore_eos(client):
    (choice,) = chat(client, extra_body=YES_OR_NO | {"ignore_eos": True}).choices
    assert choice.message.content in ("yes", "no") and choice.finish_reason == "stop"


def test_a_grammar_that_ends_before_min_tokens_wins_or_is_a_400(client):
    """Newer vLLM lets the answer end there."""
    try:
        (choice,) = chat(client, extra_body=YES_OR_NO | {"min_tokens": 8}).choices
    except openai.BadRequestError as error:
        assert "Remove min_tokens" in error.message
    else:
        assert choice.message.content in ("yes", "no") and choice.finish_reason == "stop"


def test_an_unknown_stop_token_is_ignored_or_a_400(client):
    """Newer vLLM refuses it."""
    try:
        reply = chat(client, extra_body={"stop_token_ids": [10**6, -(10**6)], "min_tokens": 4})
    except openai.BadRequestError as error:
        assert "stop_token_ids" in error.message
    else:
        assert "Paris" in reply.choices[0].message.content


def test_min_tokens_holds_where_the_grammar_can_go_on(client):
    letters = {"structured_outputs": {"regex": "[a-z]+"}, "min_tokens": 6}
    assert chat(client, max_tokens=6, extra_body=letters).usage.completion_tokens == 6


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (YES_OR_NO | {"allowed_token_ids": [300]}, "Remove allowed_token_ids"),
        ({"structured_outputs": {"json": ""}}, "does not compile|cannot be an empty"),
        ({"structured_outputs": {"json_object": False}}, "json_object"),
        ({"bad_words": [" "]}, "bad_words"),
        ({"top_k": 10**30, "temperature": 1}, "top_k"),
        ({"vllm_xargs": {"theirs": [10**30]}}, "theirs|extra_args"),
        ({"repetition_detection": {"max_pattern_size": 10**30, "min_count": 2}}, "pattern_size"),
        ({"repetition_penalty": 1e300}, "repetition_penalty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_engine_cannot_do_is_a_400_with_the_cause(client, body, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(client, extra_body=body)


def test_a_disconnect_frees_the_request(client, url):
    before = metric(url, "vllm:generation_tokens_total")
    with client.completions.create(model=REAL_MODEL, **ENDLESS) as stream:
        next(stream)
    wait_for(lambda: metric(url, "vllm:num_requests_running") == 0)
    assert metric(url, "vllm:generation_tokens_total") - before < 500


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long(client, stream):
    with pytest.raises(openai.BadRequestError, match="1024"):
        chat(client, messages=[{"role": "user", "content": "word " * 3000}], stream=stream)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "xargs",
    [
        {"ttft_ms": "soon"},
        {"tpot_ms": -1},
        {"tpot_ms": "nan"},
        {"ttft_ms": [1]},
        {"tenant": ""},
        {"ttft_msec": 5},
        {"session": {"a": 1}},
    ],
    ids=str,
)
def test_nonsense_in_xargs_is_a_400_and_the_engine_lives(client, xargs, stream):
    with pytest.raises(openai.BadRequestError, match=next(iter(xargs))):
        chat(client, stream=stream, extra_body={"vllm_xargs": xargs})
    assert chat(client, max_tokens=1).choices


def test_a_null_max_tokens_is_the_default(client):
    reply = client.completions.create(
        model=REAL_MODEL, prompt="a", max_tokens=None, extra_body={"ignore_eos": True}
    )
    assert reply.usage.completion_tokens == 16


def test_overload_gets_true_statuses(client, url):
    def fails(stream):
        with pytest.raises(openai.APIStatusError) as caught:
            chat(client, stream=stream)
        return caught.value

    seated = [client.completions.create(model=REAL_MODEL, **ENDLESS) for _ in range(2)]
    with seated[0], seated[1], ThreadPoolExecutor() as threads:
        queued = threads.map(fails, [True, False, True])
        wait_for(
            lambda: metric(url, 'ascend_serving:requests_waiting{engine="0",reason="seats"') == 3
        )
        full = [fails(stream) for stream in (True, False)]
        errors = [*full, *queued]
    assert [error.status_code for error in errors] == [429, 429, 503, 503, 503]
    assert all(
        int(e.response.headers["Retry-After"]) > 0 and "Retry" in e.body["message"] for e in errors
    )
    assert metric(url, "ascend_serving:requests_rejected_total") == 5


def test_replay_then_fit_a_profile(client, url, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # or later servers would log only errors
    scales = ["--prompt-scale", "0.03", "--output-scale", "0.1"]
    assert (
        main(
            [
                "replay",
                "synthetic",
                "--url",
                url,
                "--requests",
                "3",
                "--rate",
                "2",
                "--json",
                *scales,
            ]
        )
        == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert (report["completed"], report["target_ttft_ms"], report["switches"]["scheduler"]) == (
        3,
        5000,
        "ascend",
    )
    assert report["kv_usage_peak"] is not None

    chat(client, max_tokens=60, extra_body={"ignore_eos": True})
    for tokens in (150, 300, 450):  # tiny prompts cost no more than a decode
        client.completions.create(model=REAL_MODEL, prompt=[100] * tokens, max_tokens=1)
    assert main(["profile", "--url", url, "--output", str(tmp_path / "cpu.yaml")]) == 0
    profile = read_profile(str(tmp_path / "cpu.yaml"))
    assert profile.seconds(Work().with_chunk(0, 450)) > 2 * profile.seconds(Work(decodes=1))

"""`serve --emulate`: real servers and engine processes, for models that have no weights."""

import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx
import jsonschema
import pytest
from transformers import AutoTokenizer

from ascend_serving.cli.main import main
from tests.served import tool_loops
from tests.support.deployments import SLO
from tests.support.model_kinds import KINDS, write_kind
from tests.support.models import real_model, write_config
from tests.support.serving import metric, serving

pytestmark = pytest.mark.slow
SENTENCE = " This answer is filler from an emulated model."
PROFILE = {"name": "pretend card", "source": "a test", "block_size": 16, "kv_tokens": 2048}
PROFILE |= {"floor_ms": 1, "base_ms": 0, "token_us": 0, "context_ns": 0, "pair_ns": 0, "noise": 0}
OURS = {"enabled": True, "chunked_prefill_enabled": True, "constraints": "engine"}


def emulated(folder, flags, tokens=(), **profile):
    tokenizer = AutoTokenizer.from_pretrained(real_model())
    tokenizer.add_tokens(list(tokens))
    tokenizer.save_pretrained(folder)
    (folder / "profile.yaml").write_text(json.dumps(PROFILE | profile))
    command = [sys.executable, "-m", "ascend_serving", "serve", folder, "--max-model-len", "2000"]
    command += ["--emulate", folder / "profile.yaml", "--api-server-count", "1"]
    command += ["--served-model-name", "m"]
    for flag, value in flags.items():
        text = json.dumps(value) if isinstance(value, dict) else value
        command.append(flag if value is None else f"{flag}={text}")
    return serving(command, folder / "log")


def speculation(method, rates):
    stated = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": rates}
    return {"method": method, "num_speculative_tokens": len(rates), **stated}


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """As Ascend users deploy: MLA, experts over ranks, MTP, overlapped steps and a KV transport."""
    folder = tmp_path_factory.mktemp("ranks")
    write_kind(folder, "deepseek_v3", vocab_size=49152, eos_token_id=2)
    flags = {
        "--data-parallel-size": 2,
        "--tensor-parallel-size": 2,
        "--quantization": "ascend",
        "--speculative-config": speculation("mtp", [1, 0]),
        "--kv-transfer-config": {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_both"},
        "--additional-config": {"ascend_scheduler_config": OURS},
        "--enable-auto-tool-choice": None,
        "--tool-call-parser": "hermes",
    }
    with emulated(folder, flags, floor_ms=5, prefill_floor_ms=300) as url:
        yield url, folder


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """vLLM's scheduler, one step at a time, with one of vLLM's own connectors."""
    folder = tmp_path_factory.mktemp("plain")
    write_config(folder, vocab_size=49152, eos_token_id=2)
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    connector["kv_connector_extra_config"] = {"shared_storage_path": str(folder / "kv")}
    flags = {
        "--speculative-config": speculation("ngram", [1, 0]),
        "--kv-transfer-config": connector,
        "--no-enable-prefix-caching": None,
    }
    with emulated(folder, flags, overlapped=False) as url:
        yield url, folder


@pytest.fixture(scope="module")
def decode_node(tmp_path_factory):
    """A hybrid model that reasons, with drafts of several lengths, under our scheduler's target."""
    folder = tmp_path_factory.mktemp("decode")
    text = KINDS["qwen3.5"]["text_config"] | {"vocab_size": 49156, "mtp_num_hidden_layers": 1}
    write_kind(folder, "qwen3.5", text_config=text)
    lengths = {"num_speculative_tokens_per_batch_size": [[1, 2, 3], [3, 256, 1]]}
    flags = {
        "--language-model-only": None,
        "--speculative-config": speculation("mtp", [0.8, 0.6, 0.4]) | lengths,
        "--kv-transfer-config": {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"},
        "--additional-config": SLO,
        "--enable-auto-tool-choice": None,
        "--tool-call-parser": "qwen3_coder",
        "--reasoning-parser": "qwen3",
    }
    tokens = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    with emulated(folder, flags, tokens, floor_ms=3, draft_ms=0.2, transfer_us=50) as url:
        yield url


@pytest.fixture(params=["two_ranks", "plain"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=[pytest.param("two_ranks", marks=pytest.mark.each_vllm), "decode_node"])
def agent_url(request):
    """Calls in Hermes's JSON, and in Qwen3's XML after reasoning."""
    server = request.getfixturevalue(request.param)
    return server if isinstance(server, str) else server[0]


def complete(url, prompt="Hello there", rank=None, **body):
    headers = {} if rank is None else {"X-data-parallel-rank": str(rank)}
    body["prompt"] = prompt
    answer = httpx.post(f"{url}/v1/completions", json=body, headers=headers, timeout=120)
    assert answer.is_success, answer.text
    return answer.json()


def chat(url, **body):
    body["messages"] = [{"role": "user", "content": "Hello"}]
    answer = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=120)
    assert answer.is_success, answer.text
    [choice] = answer.json()["choices"]
    assert choice["finish_reason"] == "stop" and not choice["message"].get("tool_calls")
    return choice["message"]["content"]


def test_it_says_that_it_is_emulated(server, capsys):
    url, folder = server
    assert "This server is emulated" in (folder / "log").read_text()
    assert main(["status", "--url", url]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "Emulated" in shown and "pretend card" in shown


def test_drafts_are_accepted_at_the_stated_rates(server):
    url, _ = server
    answer = complete(url, max_tokens=40, ignore_eos=True)
    assert answer["usage"]["completion_tokens"] == 40
    assert answer["choices"][0]["text"].startswith(SENTENCE * 3)
    accepted = metric(url, "vllm:spec_decode_num_accepted_tokens_total")
    assert metric(url, "vllm:spec_decode_num_draft_tokens_total") == 2 * accepted > 0


def test_answers_keep_to_what_the_request_allows(server):
    url, _ = server
    chosen = complete(url, structured_outputs={"choice": ["north", "south"]}, max_tokens=20)
    assert chosen["choices"][0]["text"] in ("north", "south")
    scored = complete(url, "One two three", logprobs=2, echo=True, max_tokens=5)
    assert len(scored["choices"][0]["logprobs"]["top_logprobs"]) == 3 + 5


def test_answers_end_by_themselves_unless_the_request_says_when(server):
    url, _ = server

    def ends(prompts, **body):
        choices = complete(url, prompts, return_token_ids=True, **body)["choices"]
        return [(len(choice["token_ids"]), choice["finish_reason"]) for choice in choices]

    prompts = [f"Question {number}" for number in range(6)]
    free = ends(prompts, max_tokens=1100)
    assert all(40 < length < 1100 and reason == "stop" for length, reason in free)
    assert len(set(free)) > 3 and ends(prompts[::-1], max_tokens=1200) == free[::-1]
    assert chat(url).startswith(SENTENCE)
    (length, _), prompt = min(zip(free, prompts, strict=True))
    assert ends(prompt, max_tokens=length - 5) == [(length - 5, "length")]
    assert ends(prompt, max_tokens=length + 5, ignore_eos=True) == [(length + 5, "length")]
    assert ends(prompt, max_tokens=1100, min_tokens=length + 5) == [(length + 6, "stop")]


def test_preempted_requests_resume_where_they_were(plain):
    url, _ = plain
    prompts = [[100 + n] * 10 for n in range(6)]
    choices = complete(url, prompts, max_tokens=700, ignore_eos=True)["choices"]
    assert metric(url, "vllm:num_preemptions_total") > 0
    assert len({choice["text"] for choice in choices}) == 1
    assert (SENTENCE * 100).startswith(choices[0]["text"])


def test_a_preempted_answer_still_fits_its_grammar(plain):
    url, _ = plain
    before = metric(url, "vllm:num_preemptions_total")
    prompts, pattern = [[200 + n] * 10 for n in range(6)], r"\d{500}.*[.]py"
    answer = complete(url, prompts, max_tokens=700, structured_outputs={"regex": pattern})
    assert metric(url, "vllm:num_preemptions_total") > before
    assert all(re.fullmatch(pattern, choice["text"]) for choice in answer["choices"])


def test_the_connector_stores_kv_and_finds_it_again(plain):
    url, folder = plain
    for _ in range(2):
        complete(url, list(range(500, 600)), max_tokens=1)
    assert list(folder.glob("kv/*/*.safetensors"))
    assert metric(url, "vllm:external_prefix_cache_hits_total") == 96


@pytest.mark.each_vllm
def test_a_remote_prompt_is_fetched_and_not_computed(two_ranks):
    url, _ = two_ranks
    prompt = list(range(700, 900))
    asked = {"do_remote_decode": True}
    handed = complete(url, prompt, 0, max_tokens=1, kv_transfer_params=asked)["kv_transfer_params"]
    complete(url, prompt, 1, max_tokens=8, kv_transfer_params=handed)
    assert metric(url, "vllm:external_prefix_cache_hits_total") == len(prompt)


def test_a_decode_node_serves_more_remote_prompts_than_its_memory_holds(decode_node):
    def fetch_and_decode(number):
        handed = {"do_remote_prefill": True}
        prompt = [1000 + number] * 160
        body = {"max_tokens": 100, "ignore_eos": True, "kv_transfer_params": handed}
        return complete(decode_node, prompt, **body)

    with ThreadPoolExecutor(24) as pool:
        answers = list(pool.map(fetch_and_decode, range(24)))
    assert [answer["usage"]["completion_tokens"] for answer in answers] == [100] * 24
    assert all((SENTENCE * 20).startswith(answer["choices"][0]["text"]) for answer in answers)
    assert metric(decode_node, "vllm:external_prefix_cache_hits_total") == 24 * 160
    drafts = metric(decode_node, "vllm:spec_decode_num_drafts_total")
    assert 0 < drafts <= metric(decode_node, "vllm:spec_decode_num_draft_tokens_total") < 3 * drafts


@pytest.mark.each_vllm
def test_one_ranks_prefill_holds_up_the_others_decodes(two_ranks):
    """A decode alone takes 5 ms. The bound is a lower one, so a slow machine cannot fail it."""
    url, _ = two_ranks

    def longest_gap():
        body = {"prompt": "Hello there", "max_tokens": 120, "ignore_eos": True, "stream": True}
        options = {"json": body, "headers": {"X-data-parallel-rank": "0"}, "timeout": 120}
        with httpx.stream("POST", f"{url}/v1/completions", **options) as answer:
            times = [time.monotonic() for line in answer.iter_lines() if line]
        return max(later - earlier for earlier, later in pairwise(times))

    engine = httpx.get(f"{url}/v1/ascend_serving/steps").json()
    assert engine["overlapped"] and engine["kv_tokens"] == PROFILE["kv_tokens"]
    with ThreadPoolExecutor() as pool:
        decoding = pool.submit(longest_gap)
        first = 1000
        while not decoding.done():
            complete(url, [first := first + 1] * 20, rank=1, max_tokens=1)
    assert decoding.result() > 0.2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", tool_loops.APIS)
def test_an_agent_calls_tools_and_comes_to_an_answer(agent_url, api, stream):
    turns, rounds = [{"role": "user", "content": f"Book a trip by {api.__name__}."}], 0
    while (reply := api(agent_url, turns, "auto", stream)).calls:
        assert (rounds := rounds + 1) <= 4
        for name, arguments in reply.calls:
            jsonschema.validate(arguments, tool_loops.SCHEMAS[name])
    assert rounds and reply.text.strip().startswith(SENTENCE.strip())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", tool_loops.APIS)
@pytest.mark.parametrize("choice", ["required", "book"])
def test_a_call_that_is_asked_for_fits_its_schema(agent_url, choice, api, stream):
    calls = api(
        agent_url, [{"role": "user", "content": f"{api.__name__} {stream}"}], choice, stream
    ).calls
    assert calls
    for name, arguments in calls:
        assert choice in ("required", name)
        jsonschema.validate(arguments, tool_loops.SCHEMAS[name])


@pytest.mark.parametrize(
    "schema",
    # xgrammar lacks `multipleOf`, so another backend takes that and corrects the text.
    [
        tool_loops.SCHEMAS["book"],
        {"type": "array", "items": {"type": "integer", "multipleOf": 7}, "minItems": 3},
    ],
)
def test_a_response_format_is_followed(agent_url, schema):
    asked = {"type": "json_schema", "json_schema": {"name": "trip", "schema": schema}}
    jsonschema.validate(json.loads(chat(agent_url, response_format=asked)), schema)


@pytest.mark.parametrize("choice", ["auto", "required", "none"])
def test_a_tool_that_has_no_grammar_gets_text(agent_url, choice):
    schema = {"type": "object", "properties": {"city": {"$ref": "#/$defs/missing"}}}
    tools = [{"type": "function", "function": {"name": "lost", "parameters": schema}}]
    assert SENTENCE in chat(agent_url, tools=tools, tool_choice=choice)


@pytest.mark.parametrize("length", [{"ignore_eos": True}, {"min_tokens": 300}])
def test_tools_do_not_cut_short_an_answer_of_a_set_length(agent_url, length):
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 300, **length}
    body["tools"] = [{"type": "function", "function": {"name": "clock"}}]
    answer = httpx.post(f"{agent_url}/v1/chat/completions", json=body, timeout=120).json()
    assert answer["usage"]["completion_tokens"] == 300

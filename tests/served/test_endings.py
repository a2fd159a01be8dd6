"""Every generating route ends in a way that its client understands, whatever the server does."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import anthropic
import openai
import psutil
import pytest

from tests.support.clients import http, sent
from tests.support.serving import started, vllm_has, wait_for, write_tiny_model

pytestmark = pytest.mark.slow

SEATS = QUEUE = 16
VLLM_QUEUE = 100
ENDLESS = 30_000
KEYS = {
    "enabled": True,
    "chunked_prefill_enabled": True,
    "constraints": "engine",
    "policy": "priority",
    "preemption_threshold": 100,
    "overload": {"max_queued_requests": QUEUE},
    "tenants": {"frugal": {"tokens_per_minute": 1}},
}
TENANT = "x-gateway-inference-fairness-id"
API_ERRORS = (openai.APIError, anthropic.APIError)


def completions(client, tokens, stream, choices, text):
    options = {"max_tokens": tokens, "stream": stream, "extra_body": {"ignore_eos": True}}
    return client.completions.create(model="tiny", prompt=text, n=choices, **options)


def prompts(client, tokens, stream, choices, text):
    return completions(client, tokens, stream, 1, [text] * choices)


def chat(client, tokens, stream, choices, text):
    options = {"max_tokens": tokens, "stream": stream, "extra_body": {"ignore_eos": True}}
    return client.chat.completions.create(model="tiny", messages=said(text), n=choices, **options)


def responses(client, tokens, stream, choices, text, **more):
    options = {"max_output_tokens": tokens, "stream": stream, "extra_body": {"ignore_eos": True}}
    return client.responses.create(model="tiny", input=text, **options, **more)


def messages(client, tokens, stream, choices, text):
    tenant = {name: value for name, value in client.default_headers.items() if name == TENANT}
    theirs = anthropic.Anthropic(
        base_url=root(client), api_key="none", max_retries=0, timeout=60, default_headers=tenant
    )
    return theirs.messages.create(
        model="tiny", messages=said(text), max_tokens=tokens, stream=stream
    )


def batch(client, tokens, stream, choices, text):
    body = {"messages": [said(text)] * choices, "max_tokens": tokens, "ignore_eos": True}
    return post(client, "/v1/chat/completions/batch", body, stream)


def invocations(client, tokens, stream, choices, text):
    body = {"prompt": text, "n": choices, "max_tokens": tokens, "ignore_eos": True}
    return post(client, "/invocations", body, stream)


def token_ids(client, tokens, stream, choices, text):
    params = {"n": choices, "max_tokens": tokens, "ignore_eos": True}
    body = {"token_ids": [5] * len(text), "sampling_params": params}
    return post(client, "/inference/v1/generate", body, stream)


def beams(client, tokens, stream, choices, text):
    extra = {"use_beam_search": True, "ignore_eos": True}
    return client.completions.create(
        model="tiny", prompt=text, n=choices, max_tokens=tokens, extra_body=extra
    )


def scores(client, tokens, stream, choices, text):
    body = {"query": text, "items": ["a"] * choices, "label_token_ids": [5, 6]}
    return post(client, "/generative_scoring", body, stream)


def said(text):
    return [{"role": "user", "content": text}]


def root(client):
    return str(client.base_url).removesuffix("/v1/")


def post(client, path, body, stream):
    body = {"model": "tiny", "stream": stream} | body
    return client.post(
        root(client) + path,
        body=body,
        cast_to=object,
        stream=stream,
        stream_cls=openai.Stream[object],
    )


@dataclass(frozen=True)
class Way:
    route: object
    stream: bool
    many: bool

    def __str__(self):
        return self.route.__name__ + "-streamed" * self.stream + "-many" * self.many

    def ask(self, client, tokens=2, choices=2, text="Hi"):
        """The whole answer: each event, or the one reply."""
        reply = self.route(client, tokens, self.stream, choices if self.many else 1, text)
        return list(reply) if self.stream else [reply]

    def error(self, client, **options):
        with pytest.raises(API_ERRORS) as caught:
            self.ask(client, **options)
        return caught.value


WAYS = [
    *(Way(r, s, False) for r in (completions, chat, responses, messages) for s in (False, True)),
    *(Way(r, s, True) for r in (completions, prompts, chat, token_ids) for s in (False, True)),
    *(Way(route, False, True) for route in (batch, invocations, beams, scores)),
]
# These keep all of their choices in the engine for as long as they are asked to.
LASTING = [way for way in WAYS if way.route not in (beams, scores)]


def status_of(error):
    """The HTTP status, or in a stream that had begun, the one in its error event."""
    assert isinstance(error.body, dict), repr(error)  # not a timeout or a broken connection
    body = error.body.get("error", error.body)
    return body.get("code") or {"rate_limit_error": 429, "overloaded_error": 503}[body["type"]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@contextmanager
def tiny_server(model, log, module=("ascend_serving", "serve")):
    command = [sys.executable, "-m", *module, model, "--served-model-name=tiny"]
    command += [f"--max-num-seqs={SEATS}", "--max-model-len=32768", "--shutdown-timeout=5"]
    command += ["--additional-config", json.dumps({"ascend_scheduler_config": KEYS})]
    # The Messages API cannot ignore an end of text, which this model never ranks first.
    command += ["--override-generation-config", json.dumps({"temperature": 0.01})]
    if vllm_has("enable_scale_out"):
        command += ["--enable-scale-out", f"--max-num-queued-reqs={VLLM_QUEUE}"]
    environment = os.environ | {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    with started(command, log, env=environment) as (url, process):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=60)
        yield client, process


def held(client):
    """The numbers of running and of waiting requests."""
    (engine,) = http.get(f"{root(client)}/v1/ascend_serving/status").json()["engines"]
    return engine["running"], sum(engine["waiting"].values())


@contextmanager
def occupied(client, running=SEATS, waiting=0):
    """Fill seats and then the queue, with requests more urgent than those under test."""
    body = {"prompt": "Hi", "max_tokens": ENDLESS, "ignore_eos": True, "priority": -1}
    with ExitStack() as stack:
        for n, then in ((running, (running, 0)), (waiting, (running, waiting))):
            if n:
                stack.enter_context(sent(root(client), "/v1/completions", body | {"n": n}))
                wait_for(lambda then=then: held(client) == then)
        yield


@contextmanager
def all_in_flight(client):
    """Each lasting way in the engine at once. Yields their errors, as they come."""
    with ThreadPoolExecutor(len(LASTING)) as threads:
        errors, total = {}, 0
        for way in LASTING:
            errors[way] = threads.submit(way.error, client, tokens=ENDLESS)
            total += 1 + way.many
            wait_for(lambda total=total: sum(held(client)) == total)
        yield errors


def assert_all_hear_503(errors):
    statuses = {str(way): status_of(error.result()) for way, error in errors.items()}
    assert statuses == dict.fromkeys(statuses, 503)
    # Some streams had begun, and the others still had their status to give.
    assert {hasattr(e.result(), "status_code") for e in errors.values()} == {True, False}


def tracebacks(log):
    """vLLM's scoring route logs one for any error at all."""
    text = log.read_text()
    return text.count("Traceback") - text.count("Error during generation")


class TestOneServer:
    """The last of these tests stops the server."""

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, model, tmp_path_factory):
        log = tmp_path_factory.mktemp("endings") / "log"
        with tiny_server(model, log) as (client, process):
            yield client, process, log

    @pytest.fixture
    def client(self, server):
        client, _, log = server
        before = tracebacks(log)
        yield client
        wait_for(lambda: held(client) == (0, 0))
        assert tracebacks(log) == before, log.read_text()[-4000:]

    @pytest.mark.parametrize("way", WAYS, ids=str)
    def test_as_many_choices_as_the_queue_holds_are_served(self, client, way):
        choices = QUEUE // 2 if way.route is beams else QUEUE  # it asks for twice as many logprobs
        parts = [
            part if isinstance(part, dict) else part.to_dict()
            for part in way.ask(client, 2, choices)
        ]
        if way.many:
            served = [each for part in parts for each in part.get("choices", part.get("data"))]
            ended = [each["index"] for each in served if each.get("finish_reason", "a score")]
            assert sorted(ended) == list(range(choices))
        else:
            last = json.dumps(parts[-1])
            assert any(
                end in last
                for end in ('"length"', '"max_tokens"', "max_output_tokens", "message_stop")
            )

    @pytest.mark.parametrize("way", [way for way in WAYS if way.route is not scores], ids=str)
    def test_a_prompt_that_is_too_long_is_a_400(self, client, way):
        assert way.error(client, text="1 " * 17_000).status_code == 400

    @pytest.mark.parametrize("route", [completions, prompts, chat, batch, invocations, scores])
    def test_more_choices_than_the_queue_could_hold_is_a_400(self, client, route):
        for stream in {False, route not in (batch, scores)}:
            error = Way(route, stream, True).error(client, choices=QUEUE + 1)
            assert error.status_code == 400
            assert f"{QUEUE + 1} choices" in error.message
            assert f"max_queued_requests is {QUEUE}" in error.message

    def test_prompts_times_n_count_together(self, client):
        with pytest.raises(openai.BadRequestError, match="18 choices"):
            completions(client, 1, True, 6, ["a", "b", "c"])

    def test_a_full_queue_is_a_429(self, client):
        with occupied(client, waiting=QUEUE):
            errors = {str(way): way.error(client) for way in WAYS}
        seen = {k: (e.status_code, e.response.headers["Retry-After"]) for k, e in errors.items()}
        assert seen == dict.fromkeys(seen, (429, "5"))

    def test_a_tenant_past_its_rate_gets_a_429(self, client):
        frugal = client.with_options(default_headers={TENANT: "frugal"})
        used = completions(frugal, 2, False, 1, "Hi").usage.total_tokens
        for way in WAYS:
            reply = way.error(frugal).response
            assert (reply.status_code, "tokens_per_minute" in reply.text) == (429, True), way
            assert 60 * (used - 1) < int(reply.headers["Retry-After"]) <= 60 * used, way
            assert reply.headers["x-ratelimit-remaining-tokens"] == "0"
        assert "x-ratelimit-limit-tokens" not in http.get(f"{root(client)}/v1/models").headers

    def test_anthropics_user_id_names_the_tenant(self, client):
        body = {"model": "tiny", "messages": said("Hi"), "max_tokens": 9}
        body["metadata"] = {"user_id": "frugal"}
        replies = [http.post(f"{root(client)}/v1/messages", json=body) for _ in range(2)]
        assert "tokens_per_minute" in replies[1].json()["error"]["message"]

    @pytest.mark.skipif(not vllm_has("max_num_queued_reqs"), reason="new in vLLM 0.30")
    def test_vllms_own_queue_limit_is_its_503_with_a_time_to_retry(self, client):
        for way in (Way(chat, False, True), Way(completions, True, True), Way(scores, False, True)):
            reply = way.error(client, choices=VLLM_QUEUE + 1).response
            assert (reply.status_code, reply.headers["Retry-After"]) == (503, "5"), way
            assert "currently busy" in reply.text

    def test_flex_work_on_every_route_gives_up_its_seats(self, client):
        limits = {"max_tokens": ENDLESS, "ignore_eos": True}
        bodies = {
            "/v1/completions": {"prompt": "Hi", "n": SEATS - 6} | limits,
            "/v1/chat/completions": {"messages": said("Hi")} | limits,
            "/v1/chat/completions/batch": {"messages": [said("Hi")]} | limits,
            "/v1/responses": {"input": "Hi", "max_output_tokens": ENDLESS, "ignore_eos": True},
            "/v1/messages": {"messages": said("Hi"), "max_tokens": ENDLESS},
            "/invocations": {"prompt": "Hi"} | limits,
            "/inference/v1/generate": {"token_ids": [5], "sampling_params": limits},
        }
        with ExitStack() as stack:
            for path, body in bodies.items():
                flex = {"model": "tiny", "service_tier": "flex"}
                stack.enter_context(sent(root(client), path, body | flex))
            wait_for(lambda: held(client) == (SEATS, 0))
            with completions(client, ENDLESS, True, SEATS, "Hi") as stream:
                started = set()
                while len(started) < SEATS:
                    started |= {choice.index for choice in next(stream).choices}
                assert held(client) == (SEATS, SEATS)

    def test_choices_queue_together_or_not_at_all(self, client):
        with occupied(client, waiting=QUEUE - 1):
            for way in LASTING:
                if way.many:
                    assert way.error(client).status_code == 429, way
                    assert held(client) == (SEATS, QUEUE - 1)

    @pytest.mark.parametrize("way", [way for way in LASTING if way.many], ids=str)
    def test_a_choice_that_is_shed_ends_the_call_and_frees_the_others(self, client, way):
        with occupied(client, running=SEATS - 1), ThreadPoolExecutor() as threads:
            error = threads.submit(way.error, client, tokens=ENDLESS)
            wait_for(lambda: held(client) == (SEATS, 1))
            body = {"prompt": "Hi", "n": QUEUE, "priority": -1, "max_tokens": 1}
            with sent(root(client), "/v1/completions", body):
                assert status_of(error.result()) == 429
            wait_for(lambda: held(client) == (SEATS - 1, 0))

    def test_a_refused_background_response_has_failed(self, client):
        with occupied(client, waiting=QUEUE):
            whole = responses(client, 2, False, 1, "Hi", background=True)
            stream = responses(client, 2, True, 1, "Hi", background=True)
            streamed = next(stream).response
            with pytest.raises(openai.APIError, match="queue is full"):
                list(stream)
            for each in (whole, streamed):
                wait_for(lambda each=each: client.responses.retrieve(each.id).status == "failed")
                assert client.responses.retrieve(each.id).error.code == "rate_limit_exceeded"
        *_, last = client.responses.retrieve(streamed.id, stream=True)
        assert (last.type, last.response.status) == ("response.failed", "failed")
        with pytest.raises(openai.BadRequestError, match="streamed again"):
            client.responses.retrieve(whole.id, stream=True)

    def test_a_background_stream_ends_when_it_completes_or_is_cancelled(self, server):
        client = server[0]
        events = list(responses(client, 2, True, 1, "Hi", background=True))
        assert events[-1].type in ("response.completed", "response.incomplete")
        again = {"stream": True, "starting_after": events[-1].sequence_number}
        assert list(client.responses.retrieve(events[0].response.id, **again)) == []

        stream = responses(client, ENDLESS, True, 1, "Hi", background=True)
        assert client.responses.cancel(next(stream).response.id).status == "cancelled"
        assert "response.completed" not in [event.type for event in stream]
        wait_for(lambda: held(client) == (0, 0))

    def test_answers_that_outlast_the_drain_get_an_error_and_the_server_exits(self, server):
        client, process, _ = server
        family = psutil.Process(process.pid).children(recursive=True)
        with sent(root(client), "/v1/completions", {}, missing=1), all_in_flight(client) as errors:
            process.send_signal(signal.SIGTERM)
            wait_for(lambda: http.get(f"{root(client)}/health").status_code == 503)
            assert WAYS[0].error(client).status_code == 503
            assert not any(error.done() for error in errors.values())
            assert_all_hear_503(errors)
            assert process.wait(60) == 0
        assert psutil.wait_procs(family, timeout=10)[1] == []


def test_when_the_engine_dies_every_client_hears_and_the_container_fails(model, tmp_path):
    with tiny_server(model, tmp_path / "log", ["ascend_serving.container"]) as (client, process):
        family = psutil.Process(process.pid).children(recursive=True)
        (engine,) = (member for member in family if "EngineCor" in member.name())
        with sent(root(client), "/v1/completions", {}, missing=1), all_in_flight(client) as errors:
            # Told to stop, an engine goes on with its requests but aborts each new one.
            engine.terminate()
            wait_for(lambda: "EngineCore: draining" in (tmp_path / "log").read_text())
            assert {way.error(client).status_code for way in WAYS} == {503}
            engine.kill()
            assert_all_hear_503(errors)
            assert process.wait(60) == 1
    wait_for(lambda: not any(m.is_running() and m.status() != "zombie" for m in family), 10)

"""The request log and the usage counters, over vLLM's real output processor."""

import contextlib
import json
import os
import resource
from copy import copy
from inspect import signature
from types import SimpleNamespace

import pytest
from prometheus_client import REGISTRY
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.output_processor import OutputProcessor

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.sources.request_log import VARIABLE, LogLine, check_request_log
from ascend_serving.engine.inputs.terms import Caller, cache_salt, decide
from ascend_serving.engine.protocol import refusal_output
from ascend_serving.scheduler.admission.overload import Refusal
from ascend_serving.scheduler.job import Target
from ascend_serving.scheduler.settings import Settings, Tenant
from ascend_serving.server import middleware, tap  # noqa: F401 (it installs the tap)
from ascend_serving.server.accounting import log_writer
from ascend_serving.server.accounting.books import Books
from ascend_serving.server.accounting.keyed_hashes import prefix_hashes
from ascend_serving.server.accounting.log_writer import LogWriter
from ascend_serving.server.accounting.metrics import PREFIX
from ascend_serving.server.auth.access import with_body
from ascend_serving.server.call import Call, Prompt, current
from tests.support.monitoring import DEPLOY

PROMPT = list(range(1000, 1200))


def engine_request(name="a", prompt=PROMPT, **fields):
    params = SamplingParams(max_tokens=9, output_kind=RequestOutputKind.FINAL_ONLY)
    request = EngineCoreRequest(name, prompt, None, params, None, 0.0, None, None, None)
    for field, value in {"external_req_id": name, **fields}.items():
        setattr(request, field, value)
    return request


def counted(name, **labels):
    return REGISTRY.get_sample_value(f"ascend_serving:{name}_total", labels) or 0


class Server:
    def __init__(self, log, tenant):
        self.tenant, self._log = tenant, log
        (stats,) = {"collect_stats", "log_stats"} & set(signature(OutputProcessor).parameters)
        self.processor = OutputProcessor(None, **{stats: False})
        self.launch = SimpleNamespace(policy=None, sharing="all")
        config = SimpleNamespace(scheduler_config=SimpleNamespace(ascend_serving=self.launch))
        config.model_config = SimpleNamespace(served_model_name="m")
        self._engine, self._books = SimpleNamespace(vllm_config=config), Books(config, [])

    @contextlib.contextmanager
    def call(self, status, caller=None, prompt=True, **claims):
        caller = caller or Caller(self.tenant, by_key=True)
        call = Call(self._engine, None, self._books.enter, "mine", caller=caller)
        token = current.set(call)
        with call.held(), contextlib.ExitStack() as stack:
            stack.callback(current.reset, token)
            if prompt:
                terms = decide(caller, self.launch.policy, SimpleNamespace(extra_args=claims))
                call.prompts = [Prompt("call", terms, call.arrival, 200, 9, 1)]
                request = tap.Request("call", call, call.prompts[0], call.batch)
                stack.enter_context(tap.following(request))
            yield call
            call.answer(status)

    def start(self, name, choice=0, **fields):
        request = engine_request(name, external_req_id="call", **fields)
        self.processor.add_request(request, None, None, choice)
        return request

    def emit(self, name, tokens, finish=None):
        self.processor.process_outputs([EngineCoreOutput(name, [7] * tokens, finish_reason=finish)])

    def lines(self, *keys):
        assert self._books.log.flush(30)
        lines = self._log.read_text().splitlines() if self._log.exists() else []
        return [tuple(json.loads(line)[key] for key in keys) for line in lines]

    def tokens(self, outcome):
        labels = {"tenant": self.tenant, "outcome": outcome}
        return [counted(f"usage_{kind}_tokens", **labels) for kind in ("prompt", "output")]


@pytest.fixture
def server(tmp_path, monkeypatch, request):
    monkeypatch.setenv(VARIABLE, str(tmp_path / "log"))
    return Server(tmp_path / "log", tenant=request.node.name)


def test_a_prompt_is_logged_for_each_choice_and_counted_once(server):
    with server.call(200):
        for choice, name in enumerate("ab"):
            server.start(name, choice)
        server.emit("a", 2, FinishReason.STOP)
        server.emit("b", 3)
        server.emit("b", 1, FinishReason.LENGTH)
    lines = server.lines("choice", "outcome", "input_length", "output_length")
    assert lines == [(0, "completed", 200, 2), (1, "completed", 200, 4)]
    assert server.tokens("completed") == [200, 6]
    billed = [
        (usage["prompt_tokens"], usage["output_tokens"]) for (usage,) in server.lines("usage")
    ]
    assert billed == [(200, 2), (0, 4)]


def test_a_client_that_leaves_is_counted_apart_for_what_was_computed(server):
    with server.call(200):
        server.start("started")
        server.start("waiting", 1)
        server.emit("started", 3)
        server.processor.abort_requests(["started", "waiting"], internal=True)
    assert server.lines("outcome", "output_length") == [("cancelled", 3), ("cancelled", 0)]
    assert (server.tokens("cancelled"), server.tokens("completed")) == ([200, 3], [0, 0])


def test_a_choice_that_was_cut_short_says_when(server):
    with server.call(200):
        server.start("whole")
        server.start("waiting", 1)
        server.emit("whole", 3, FinishReason.STOP)
        server.processor.abort_requests(["waiting"], internal=True)
    (whole,), (waiting,) = server.lines("cancelled_after_ms")
    assert whole is None and waiting >= 0


def test_a_line_has_the_model_the_scheduler_and_the_target_that_it_was_served_by(server):
    with server.call(503):
        pass
    tenants = {"a": Tenant(target=Target(5, 0.08, attainment=0.99)), "b": Tenant(background=True)}
    server.launch.policy = Settings(512, target=Target(1.5, 0.06), tenants=tenants)
    calls = [("a", {}), ("a", {"prompt": False}), ("b", {}), ("b", {"prompt": False})]
    for tenant, more in (*calls, ("c", {"ttft_ms": 200}), (None, {"ttft_ms": 1e300})):
        with server.call(503, Caller(tenant), **more):
            pass
    assert server.lines("model", "scheduler") == [("m", "vllm")] + [("m", "ascend")] * 6
    assert [
        (own and [*own.values()], late) for own, late in server.lines("target", "background")
    ] == [
        (None, False),
        *[([5000, 80, 0.99], False)] * 2,
        *[(None, True)] * 2,
        ([200, 60, 0.9], False),
        ([None, 60, 0.9], False),
    ]


def test_a_call_that_the_scheduler_refuses_is_one_refusal_and_no_tokens(server):
    server.launch.policy = Settings(512)
    with server.call(200):
        server.start("a")
        server.start("b", 1)
        server.emit("a", 1)
        server.processor.process_outputs([refusal_output(engine_request("b"), Refusal.QUEUE_FULL)])
        server.processor.abort_requests(["a"], internal=True)
    assert (
        server.lines("outcome", "refusal", "input_length") == [("refused", "queue_full", 200)] * 2
    )
    assert counted("usage_refusals", tenant=server.tenant, reason="queue_full") == 1
    assert server.tokens("refused") == server.tokens("cancelled") == [0, 0]


def test_calls_that_never_reach_the_engine(server):
    for status in (200, 400, 401, 429, 503):
        with server.call(status, prompt=False):
            pass
    reasons = ["invalid", "unauthorized", "rate_limited", "unavailable"]
    assert server.lines("id", "refusal") == [("mine", reason) for reason in reasons]


def test_a_client_that_leaves_before_the_engine_has_its_request_is_logged(server):
    with server.call(200, prompt=False) as call:
        call.leave()
    assert server.lines("outcome", "status") == [("cancelled", None)]


def test_a_stream_that_fails_counts_what_it_had_sent(server):
    with server.call(200) as call:
        server.start("a")
        server.emit("a", 1690)
        call.answer(200)
        server.emit("a", 0, FinishReason.ABORT)
    assert server.lines("outcome", "status", "output_length") == [("failed", 200, 1690)]
    assert server.tokens("failed") == [200, 1690]


def test_under_keys_a_request_that_is_part_of_no_call_is_refused(server, monkeypatch):
    monkeypatch.setenv("ASCEND_SERVING_API_KEYS", "a: sk-1")
    with pytest.raises(ValueError, match="no tenant"):
        server.start("a")
    assert not server.processor.request_states


def test_under_vllms_own_scheduler_too_keys_keep_the_caches_apart(server, monkeypatch):
    monkeypatch.setenv("ASCEND_SERVING_API_KEYS", "a: sk-1")
    server._engine.vllm_config.scheduler_config.ascend_serving = None
    salts = []
    for tenant, own in (("a", None), ("a", None), ("a", "s"), ("b", None), (None, cache_salt("a"))):
        with server.call(200, Caller(tenant)):
            salts.append(server.start(str(len(salts)), cache_salt=own).cache_salt)
    assert salts[0] == salts[1] and len({None, *salts}) == 5


def test_a_name_that_a_client_chose_is_no_label_and_spoils_no_line(server):
    before = counted("usage_requests", tenant="*", outcome="completed")
    fields = {"user": "张\n\ud800", "prompt_cache_key": "\ud800" * 999, "service_tier": "flex"}
    with server.call(200, with_body(Caller(), fields, "/v1/completions")):
        server.start("a")
        server.emit("a", 1, FinishReason.STOP)
    ((tenant, session, background),) = server.lines("tenant", "session", "background")
    assert tenant == "张\ufffd?" and int(session, 16) and background
    assert counted("usage_requests", tenant="*", outcome="completed") == before + 1


def test_hashes_are_equal_only_where_the_cache_could_be_shared():
    def shared(**fields):
        pairs = zip(
            prefix_hashes(engine_request()), prefix_hashes(engine_request(**fields)), strict=True
        )
        return [ours == theirs for ours, theirs in pairs]

    changed = copy(PROMPT)
    changed[70] = 5
    image = SimpleNamespace(identifier="cat", mm_position=SimpleNamespace(offset=130))
    assert shared() == [True, True, True]
    assert shared(prompt=changed) == [True, False, False]
    assert shared(mm_features=[image]) == [True, True, False]
    assert shared(cache_salt="s") == [False] * 3
    assert shared(lora_request=SimpleNamespace(lora_name="l")) == [False] * 3


class TestTheFile:
    @staticmethod
    def write(writer, line):
        writer.write(line)
        assert writer.flush(30)

    def test_it_may_be_moved_emptied_or_removed(self, tmp_path):
        writer = LogWriter(path := tmp_path / "log")
        self.write(writer, b"one\n")
        moved = path.rename(tmp_path / "log.1")
        self.write(writer, b"two\n")
        assert (moved.read_text(), path.read_text()) == ("one\n", "two\n")
        os.truncate(path, 0)
        self.write(writer, b"three\n")
        assert path.read_text() == "three\n"
        path.unlink()
        self.write(writer, b"four\n")
        assert path.read_text() == "four\n" and not path.stat().st_mode & 0o007

    def test_a_full_disk_loses_only_the_lines_of_that_time(self, tmp_path):
        writer, dropped = LogWriter(path := tmp_path / "log"), counted("request_log_dropped")
        size = 1 << 30  # the limit also binds the test run's own files
        with path.open("wb") as sparse:
            sparse.seek(size - 1)
            sparse.write(b"\n")
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size + 6, limits[1]))
        try:
            for line in (b"one\n", b"two\n", b"three\n"):
                self.write(writer, line)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        self.write(writer, b"four\n")
        with path.open("rb") as file:
            file.seek(size)
            assert file.read() == b"one\ntw\nfour\n"
        assert counted("request_log_dropped") == dropped + 2

    def test_a_stuck_disk_holds_nobody_and_takes_bounded_memory(self, tmp_path, monkeypatch):
        monkeypatch.setattr(log_writer, "MAX_PENDING_BYTES", 3 << 20)
        os.mkfifo(path := tmp_path / "log")
        reader = os.open(path, os.O_RDWR)
        writer, dropped = LogWriter(path), counted("request_log_dropped")
        for _ in range(5):
            writer.write(b"x" * ((1 << 20) - 1) + b"\n")
        assert counted("request_log_dropped") == dropped + 2 and not writer.flush(0)
        with os.fdopen(reader, "rb") as pipe:
            assert pipe.read(3 << 20).count(b"\n") == 3
        assert writer.flush(30)

    @pytest.mark.parametrize("name", ["", "missing/log", "file/log"])
    def test_a_path_that_cannot_be_written_is_refused_at_launch(self, tmp_path, monkeypatch, name):
        (tmp_path / "file").touch()
        monkeypatch.setenv(VARIABLE, str(tmp_path / name))
        with pytest.raises(LaunchError, match=VARIABLE):
            check_request_log()


def test_every_key_refusal_and_series_is_documented():
    page = (DEPLOY.parent / "docs/operate.md").read_text()
    series = [
        metric.name.removeprefix(PREFIX) + "_total" * (metric.type == "counter")
        for metric in REGISTRY.collect()
        if metric.name.startswith(PREFIX)
    ]
    names = [*LogLine.model_fields, *(refusal.value for refusal in Refusal), *series]
    assert [name for name in names if f"`{name}`" not in page] == []

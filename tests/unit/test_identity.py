"""Who a request is from, and which routes its key opens."""

import asyncio
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import vllm.entrypoints
from PIL import Image
from starlette.routing import Mount, WebSocketRoute
from vllm import PoolingParams, SamplingParams
from vllm.multimodal.parse import MultiModalDataParser
from vllm.multimodal.processing.inputs import ProcessorInputs
from vllm.utils.async_utils import make_async
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.request import Request

from ascend_serving.engine.compat import server as compat
from ascend_serving.engine.compat.symbol import Symbol
from ascend_serving.engine.compat.versions import is_before
from ascend_serving.engine.inputs.terms import Caller, decide
from ascend_serving.engine.protocol import terms_header
from ascend_serving.engine.scheduling.translate import make_job, terms_of
from ascend_serving.scheduler.job import BACKGROUND, Target
from ascend_serving.scheduler.settings import Engine, PolicyName, Settings, Tenant
from ascend_serving.server import routes
from ascend_serving.server.auth.access import with_body
from ascend_serving.server.auth.audience import Audience, audience_of
from ascend_serving.server.call import current
from ascend_serving.server.failures import Failure

pytestmark = pytest.mark.each_vllm

CHAT = "/v1/chat/completions"
ROUTES = {
    Audience.PUBLIC: "GET /health, GET /ping, POST /ping, GET /metrics, GET /health_generate",
    Audience.TENANT: """
        POST /v1/completions, POST /v1/completions/render, POST /v1/chat/completions,
        POST /v1/chat/completions/batch, POST /v1/chat/completions/render, POST /v1/responses,
        GET /v1/responses/{response_id}, POST /v1/responses/{response_id}/cancel,
        POST /v1/messages, POST /v1/messages/count_tokens, POST /inference/v1/generate,
        POST /invocations, POST /generative_scoring, POST /v1/audio/transcriptions,
        POST /v1/audio/translations, WEBSOCKET /v1/realtime, POST /v1/embeddings, POST /v2/embed,
        POST /pooling, POST /classify, POST /score, POST /v1/score, POST /rerank, POST /v1/rerank,
        POST /v2/rerank, POST /tokenize, POST /detokenize, GET /tokenizer_info, GET /v1/models,
        GET /version, GET /load, GET /openapi.json, GET /docs, GET /docs/oauth2-redirect,
        GET /redoc, GET /v1/ascend_serving/status,
        POST /v1/chat/completions/derender, POST /v1/completions/derender,
        POST /v1/messages/render, POST /v1/responses/render, POST /cohere/v2/chat,
        POST /cohere/v2/chat/render, POST /v1/decisions, POST /v1/systemone""",
    Audience.OPERATOR: """
        POST /v1/load_lora_adapter, POST /v1/unload_lora_adapter, POST /adapters,
        DELETE /adapters/{adapter_name}, POST /start_profile, POST /stop_profile,
        GET /server_info, POST /reset_prefix_cache, POST /reset_mm_cache,
        POST /reset_encoder_cache, POST /collective_rpc, POST /sleep, POST /wake_up,
        GET /is_sleeping, POST /pause, POST /resume, GET /is_paused,
        POST /init_weight_transfer_engine, POST /start_weight_update, POST /update_weights,
        POST /finish_weight_update, GET /get_world_size, POST /abort_requests,
        POST /scale_elastic_ep, POST /is_scaling_elastic_ep,
        POST /fault_tolerance/apply, GET /fault_tolerance/status, POST /v1/fault_tolerance/apply,
        GET /v1/fault_tolerance/status, POST /start_draft_weight_update,
        POST /update_weight_version, GET /weight_info, POST /weight_checker,
        POST /shutdown_weight_transfer_engine, POST /inference/v1/abort_requests,
        POST /release_kv_cache_memory, GET /kv_event_sources, POST /checkpoint/prepare,
        POST /checkpoint/restore, GET /checkpoint/status, GET /v1/ascend_serving/steps,
        GET /inference/v1/render_fingerprint""",
}
LISTED = {
    tuple(route.split()): audience for audience, text in ROUTES.items() for route in text.split(",")
}
BUILD_APP = Symbol(
    "vllm.entrypoints.launchers.app:build_app", "vllm.entrypoints.openai.api_server:build_app"
)
SETTINGS = Settings(
    512,
    policy=PolicyName.PRIORITY,
    tenants={
        "a": Tenant(target=Target(2, 0.05, max_ttft=20), max_urgency=1),
        "gold": Tenant(urgency=3, max_urgency=5),
        "night": Tenant(background=True),
    },
)


def audience(method, path, root="", headers=()):
    kind = {"type": "websocket"} if method == "WEBSOCKET" else {"type": "http", "method": method}
    return audience_of({**kind, "path": path, "root_path": root, "headers": list(headers)})


@pytest.fixture
def mounted(monkeypatch):
    """The routes of vLLM's app with every task and every switch on."""
    from ascend_serving.cli.flags import parse_line

    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    flags = ["--tokens-only", "--enable-tokenizer-info-endpoint", "--profiler-config.profiler=cuda"]
    tasks = ("generate", "transcription", "realtime", "embed", "classify", "token_embed")
    model = SimpleNamespace(
        get_pooling_task=lambda tasks: "embed",
        hf_config=SimpleNamespace(num_labels=1),
        enable_sleep_mode=True,
    )
    app = BUILD_APP.get()(parse_line(["model", *flags]), tasks, model)
    app.include_router(routes.router)
    other = {Mount: ["GET"], WebSocketRoute: ["WEBSOCKET"]}
    return {
        (method, route.path)
        for route in app.routes
        for method in getattr(route, "methods", None)
        or next(methods for kind, methods in other.items() if isinstance(route, kind))
        if method != "HEAD"
    }


def test_every_route_that_vllm_mounts_is_listed(mounted):
    """The list has the routes of every version."""
    assert len(mounted) > 60 and mounted <= set(LISTED)


def test_no_switch_mounts_a_route_that_is_not_listed():
    declared = {
        (method.upper(), path)
        for file in Path(vllm.entrypoints.__file__).parent.rglob("*.py")
        for method, path in re.findall(r'@router\.(\w+)\(\s*"(.*?)"', file.read_text())
    }
    assert ("POST", "/pause") in declared and declared <= set(LISTED)


@pytest.mark.parametrize(("root", "prefix"), [("", ""), ("/v", ""), ("/api", "/api")])
def test_each_route_has_its_audience(root, prefix):
    assert {(m, path): audience(m, prefix + path, root) for m, path in LISTED} == LISTED


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "/v1/a_plugins_route"),
        ("DELETE", "/v1/models"),
        ("GET", "/v1/responses/a/b"),
        ("GET", "/metrics/more"),
        ("OPTIONS", "/v1/completions"),
        ("WEBSOCKET", "/health"),
    ],
)
def test_an_unknown_route_is_the_operators(method, path):
    assert audience(method, path) is Audience.OPERATOR


def test_a_browsers_preflight_needs_no_key():
    headers = [(b"origin", b"http://a"), (b"access-control-request-method", b"POST")]
    assert audience("OPTIONS", "/v1/completions", headers=headers) is Audience.PUBLIC


def job_from(who, params, priority=0):
    """The engine's view of a request, after the API process has stamped and sent it."""
    sampling, pooling = (params, None) if isinstance(params, SamplingParams) else (None, params)
    sent = EngineCoreRequest(
        "id", [1], None, sampling, pooling, 0.0, None, None, None, priority=priority
    )
    if who:
        sent.trace_headers = terms_header(decide(who, SETTINGS, params, priority))
    sent.trace_headers = msgspec.msgpack.decode(msgspec.msgpack.encode(sent.trace_headers))
    request = Request.from_engine_core_request(sent, None)
    return make_job(
        request, terms_of(request, SETTINGS), SETTINGS, 0.0, Engine(1, 4096, 4096, 1, int, int)
    )


@pytest.mark.parametrize(
    ("who", "expected"),
    [
        (Caller("a", by_key=True), ("a", 2, 0.09, 1)),
        (Caller("a"), ("b", 0.001, 0.09, 7)),
        (None, ("b", 0.001, 0.09, 7)),
    ],
    ids=["a key", "a header", "in process"],
)
def test_only_a_key_overrules_what_the_request_claims(who, expected):
    claims = SamplingParams(extra_args={"tenant": "b", "ttft_ms": 1, "tpot_ms": 90})
    job = job_from(who, claims, priority=-7)
    assert (job.tenant, job.target.ttft, job.target.tpot, job.urgency) == expected


@pytest.mark.parametrize(
    ("tenant", "tier", "priority", "expected"),
    [
        ("gold", None, 0, (3, False)),
        ("gold", "auto", -1, (1, False)),
        ("gold", "default", -9, (5, False)),
        ("gold", "priority", 0, (5, False)),
        ("gold", "flex", 0, (BACKGROUND, True)),
        ("unlisted", "priority", 0, (0, False)),
        ("night", "priority", 0, (BACKGROUND, True)),
    ],
)
def test_the_tenant_and_the_service_tier_rank_a_request(tenant, tier, priority, expected):
    who = with_body(Caller(tenant, by_key=True), {"service_tier": tier}, CHAT)
    job = job_from(who, SamplingParams(extra_args={"background": False}), priority)
    assert (job.urgency, job.background) == expected


@pytest.mark.parametrize("tier", ["cheap", "", 1, ["flex"]])
def test_an_unknown_service_tier_is_refused(tier):
    with pytest.raises(Failure, match="Give auto, default, flex or priority"):
        with_body(Caller(), {"service_tier": tier}, CHAT)


def test_vllms_session_id_is_a_session():
    params = SamplingParams(extra_args={"session_id": "visit"})
    terms = decide(Caller(session="a prompt_cache_key"), SETTINGS, params, session="visit")
    assert terms.session == "visit"


@pytest.mark.parametrize(
    ("who", "path", "tenant"),
    [
        (Caller(), "/v1/messages", "gold"),
        (Caller(), "/v1/responses", None),
        (Caller("a", by_key=True), "/v1/messages", "a"),
    ],
)
def test_anthropics_user_id_names_the_tenant_as_openais_user_does(who, path, tenant):
    assert with_body(who, {"metadata": {"user_id": "gold"}}, path).tenant == tenant


@pytest.mark.parametrize("count", [0, 253, 256])
def test_no_number_of_claims_displaces_the_tenant(count):
    claims = SamplingParams(extra_args={f"key{i}": i for i in range(count)})
    job = job_from(Caller("a", by_key=True), claims)
    assert (job.tenant, job.target) == ("a", SETTINGS.target_of("a"))


def test_a_pooling_request_has_its_tenant():
    assert job_from(Caller("a", by_key=True), PoolingParams(task="embed")).tenant == "a"


def test_the_id_of_a_picture_is_its_tenants_own():
    import ascend_serving.server.middleware  # noqa: F401

    trackers = sys.modules[compat.RESOLVE_MEDIA.get().__module__]

    def tracker(kind, item):
        made = kind(SimpleNamespace(is_multimodal_model=True))
        made.mm_processor = object()  # only embeddings are shown to it
        made._items_by_modality["image"].append(item)
        return made

    async def picture():
        return None, "logo"

    async def ids_for(who):
        """As the chat routes read it, and as the pooling routes do, in a thread."""
        current.set(SimpleNamespace(caller=who))
        in_thread = make_async(compat.RESOLVE_MEDIA.get())
        _, chat = await tracker(trackers.AsyncMultiModalItemTracker, picture).resolve_items()
        _, pooled = await in_thread(tracker(trackers.MultiModalItemTracker, await picture()))
        assert chat == pooled
        return chat["image"][0]

    a, again, b, operator = (
        asyncio.run(ids_for(Caller(name, by_key=bool(name)))) for name in ("a", "a", "b", None)
    )
    assert a == again and len({a, b, "logo"}) == 3 and operator == "logo"


@pytest.mark.parametrize(("sharing", "entries"), [("tenant", 2), ("all", 1)])
def test_a_picture_with_no_id_is_cached_for_each_tenant_apart(sharing, entries):
    import ascend_serving.server.middleware  # noqa: F401

    settings = SimpleNamespace(ascend_serving=SimpleNamespace(sharing=sharing))
    engine = SimpleNamespace(vllm_config=SimpleNamespace(scheduler_config=settings))
    items = MultiModalDataParser().parse_mm_data({"image": Image.new("RGB", (4, 4))})
    algorithm = [] if is_before("0.30") else ["sha256"]

    async def hash_for(tenant):
        current.set(SimpleNamespace(caller=Caller(tenant, by_key=True), engine=engine))
        hashes = await make_async(ProcessorInputs([1], items).get_mm_hashes)("model", *algorithm)
        return hashes["image"][0]

    assert len({asyncio.run(hash_for(tenant)) for tenant in "aab"}) == entries

"""One HTTP call and the engine requests that it makes. If any of them fails, the whole call does.

vLLM starts a stream's 200 before the engine has seen the request, and each route reports a later
failure in its own way, or not at all. So a failure is noted where the engine's results arrive, and
the call's ending is written here: the true status if nothing has been sent, else an error event.
"""

import math
import threading
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.logger import init_logger
from vllm.v1.engine.exceptions import EngineDeadError

from ascend_serving.engine.compat import server as compat
from ascend_serving.engine.inputs import caller
from ascend_serving.engine.launch.resolved import launch_of
from ascend_serving.engine.scheduling.translate import call_header, claimed_keys, refusal_in
from ascend_serving.scheduler.job import EVERYONE_ELSE
from ascend_serving.server.audience import route_path
from ascend_serving.server.failures import Failure, expected, refused, rejected_by_grammar
from ascend_serving.server.rate_limits import EngineRequest, Meter
from ascend_serving.server.recording import turned_away
from ascend_serving.server.token_buckets import TokenBuckets

logger = init_logger("vllm.ascend_serving")
_STOPPED = (HTTPStatus.SERVICE_UNAVAILABLE, "The engine has stopped or is stopping. Retry later.")
INTERNAL = (HTTPStatus.INTERNAL_SERVER_ERROR, "The request failed. The server's log says why.")


@dataclass
class _Batch:
    """Engine requests that queue together: each prompt's samples, or one step of a beam search."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    size: int = 0
    unsent: list[EngineRequest] = field(default_factory=list)
    is_first: bool = True


@dataclass
class _Call:
    buckets: TokenBuckets | None = None
    is_http: bool = False
    failure: Failure | None = None
    batch: _Batch = field(default_factory=_Batch)
    meter: Meter | None = None  # if its tenant has a rate limit

    def fail(self, failure: Failure) -> Failure:
        """The first failure is the cause, and the one that the client hears of."""
        self.failure = self.failure or failure
        return self.failure


_current: ContextVar[_Call] = ContextVar("call")
# Set once a choice that ends in "abort" is a result that the operator may have asked for.
aborts_are_asked_for = threading.Event()


def _this_call() -> _Call:
    """A WebSocket reports its own errors, and each of its requests stands alone."""
    call = _current.get(None) or _Call()
    return call if call.is_http else _Call(call.buckets)


def fail(failure: Failure) -> Failure:
    """End the call being handled, whatever its route goes on to send."""
    return _this_call().fail(failure)


def failure() -> Failure | None:
    return _this_call().failure


def install() -> None:
    compat.GENERATE.wrap(_generate)
    compat.ENCODE.wrap(_encode)
    compat.CHECK_QUEUE_LIMITS.wrap(_note_refusal)
    compat.GATHER_SAMPLES.wrap(_report_errors_at_once)


def _generate(
    original: Any,
    engine: Any,
    prompt: Any,
    sampling_params: Any,
    request_id: str,
    *args: Any,
    **kwargs: Any,
) -> AsyncIterator[Any]:
    source = original(engine, prompt, sampling_params, request_id, *args, **kwargs)
    request = EngineRequest(prompt, sampling_params)
    return _join_call(source, engine, request, compat.is_beam_step(request_id))


def _encode(
    original: Any, engine: Any, prompt: Any, pooling_params: Any, *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    source = original(engine, prompt, pooling_params, *args, **kwargs)
    return _join_call(source, engine, EngineRequest(prompt, pooling_params))


def _join_call(
    source: AsyncGenerator[Any, None], engine: Any, request: EngineRequest, is_beam: bool = False
) -> AsyncIterator[Any]:
    """A route makes all of its generators before it reads one, so the first knows their number."""
    call = _this_call()
    if call.batch.size and not call.batch.unsent:
        call.batch = _Batch(is_first=False)
    batch = call.batch
    batch.size += getattr(request.params, "n", 1)
    batch.unsent.append(request)

    async def results() -> AsyncIterator[Any]:
        if call.failure:
            raise call.failure
        try:
            together, batch.unsent = batch.unsent, []
            if together and batch.is_first:
                _reserve(call, engine, together)
            # Each step of a beam search sends the prompt again.
            new_prompt = batch.is_first or not is_beam
            with call.meter.counting(request, new_prompt) if call.meter else nullcontext() as count:
                async with aclosing(source):
                    result = await _send(source, batch)
                    while result is not None:
                        _raise_if_failed(result, engine, request.params, batch)
                        if count:
                            count(result)
                        yield result
                        result = await anext(source, None)
        except Exception as error:
            raise call.fail(_as_failure(error)) from None

    return results()


def _reserve(call: _Call, engine: Any, requests: list[EngineRequest]) -> None:
    launch = launch_of(engine.vllm_config)
    if call.buckets and launch and launch.policy and launch.policy.tenants:
        tenant = _tenant(requests[0].params)
        if (limit := launch.policy.tenant(tenant).tokens_per_minute) < math.inf:
            call.meter = Meter(call.buckets, tenant, limit, engine.model_config)
            try:
                call.meter.reserve(requests)
            except Failure:
                turned_away(tenant, sum(r.prompt_tokens(engine.model_config) for r in requests))
                raise


def _tenant(params: Any) -> str:
    who = caller.current.get() or caller.Caller()
    return who.tenant_for(claimed_keys(params)) or EVERYONE_ELSE


async def _send(source: AsyncIterator[Any], batch: _Batch) -> Any:
    """vLLM sends a request to the engine when its first result is asked for."""
    token = caller.extra_headers.set(call_header(batch.id, batch.size))
    try:
        return await anext(source, None)
    finally:
        caller.extra_headers.reset(token)


def _as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, EngineDeadError):
        return Failure(*_STOPPED)
    if known := expected(error):
        return known
    logger.error("A request failed on its way to or from the engine.", exc_info=error)
    return Failure(*INTERNAL)


def _note_refusal(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Routes also ask before they make a request, and vLLM's own 503 has no `Retry-After`."""
    try:
        return original(*args, **kwargs)
    except Exception as error:
        fail(_as_failure(error))
        raise


def _raise_if_failed(result: Any, engine: Any, params: Any, batch: _Batch) -> None:
    if refusal := refusal_in(result):
        launch = launch_of(engine.vllm_config)
        assert launch and launch.policy
        raise refused(refusal, batch.size, _tenant(params), launch.policy)
    for choice in result.outputs if isinstance(result.outputs, list) else ():
        if choice.finish_reason == "error":
            # vLLM sends a token with an error only when the request's grammar has rejected it.
            if choice.token_ids and params.structured_outputs:
                raise rejected_by_grammar(params)
            raise Failure(*INTERNAL)
        # An engine that has been told to stop aborts each new request.
        if choice.finish_reason == "abort" and not aborts_are_asked_for.is_set():
            raise Failure(*_STOPPED)


def _report_errors_at_once(
    original: Any, parent: Any, child: str, choice: Any, *args: Any, **kwargs: Any
) -> Any:
    """Unless it streams, vLLM keeps a failed sample back until the others have been computed."""
    choices, *more = original(parent, child, choice, *args, **kwargs)
    return choices or ([choice] if choice.finish_reason == "error" else []), *more


class _Reply:
    """Holds a response's start back until its first bytes, and passes nothing after a failure."""

    def __init__(self, call: _Call, send: Send) -> None:
        self._call, self._send = call, send
        self._start: Message = {}
        self.started = self.ended = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
        elif self._call.failure is None:
            if not self.started:
                self.started = True
                await self._send(self._start)
            self.ended = not message.get("more_body")
            await self._send(message)

    @property
    def is_open_stream(self) -> bool:
        if not self.started or self.ended:
            return False
        return "event-stream" in Headers(raw=self._start["headers"]).get("content-type", "")


def _with_rate_headers(call: _Call, send: Send) -> Send:
    async def adding(message: Message) -> None:
        if call.meter and message["type"] == "http.response.start":
            MutableHeaders(scope=message).update(call.meter.headers())
        await send(message)

    return adding


async def respond(
    app: ASGIApp, scope: Scope, receive: Receive, send: Send, buckets: TokenBuckets
) -> None:
    call = _Call(buckets, is_http=scope["type"] == "http")
    token = _current.set(call)
    try:
        if call.is_http:
            await _answer(call, app, scope, receive, _with_rate_headers(call, send))
        else:
            await app(scope, receive, send)
    finally:
        _current.reset(token)


async def _answer(call: _Call, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    reply, path = _Reply(call, send), route_path(scope)
    try:
        await app(scope, receive, reply.send)
    except Exception:
        if call.failure is None:
            if reply.started:
                call.fail(Failure(*INTERNAL))
            raise
    finally:
        if call.failure and not reply.started:
            await call.failure.response(path)(scope, receive, send)
        elif call.failure and reply.is_open_stream:
            await send({"type": "http.response.body", "body": call.failure.event(path)})

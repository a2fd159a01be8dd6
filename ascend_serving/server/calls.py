"""One HTTP call and the engine requests that it makes. If any of them fails, the whole call does.

vLLM starts a stream's 200 before the engine has seen the request, and each route reports a later
failure in its own way, or not at all. So a failure is noted where the engine's results arrive, and
the call's ending is written here: the true status if nothing has been sent, else an error event.
"""

import threading
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from starlette.datastructures import Headers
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

logger = init_logger("vllm.ascend_serving")
_STOPPED = (HTTPStatus.SERVICE_UNAVAILABLE, "The engine has stopped or is stopping. Retry later.")
INTERNAL = (HTTPStatus.INTERNAL_SERVER_ERROR, "The request failed. The server's log says why.")


@dataclass
class _Batch:
    """Engine requests that queue together: each prompt's samples, or one step of a beam search."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    size: int = 0
    sent: bool = False


@dataclass
class _Call:
    failure: Failure | None = None
    batch: _Batch = field(default_factory=_Batch)

    def fail(self, failure: Failure) -> Failure:
        """The first failure is the cause, and the one that the client hears of."""
        self.failure = self.failure or failure
        return self.failure


_current: ContextVar[_Call] = ContextVar("call")
# Set once a choice that ends in "abort" is a result that the operator may have asked for.
aborts_are_asked_for = threading.Event()


def _this_call() -> _Call:
    """A WebSocket reports its own errors, and each of its requests stands alone."""
    return _current.get(None) or _Call()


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
    original: Any, engine: Any, prompt: Any, sampling_params: Any, *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    source = original(engine, prompt, sampling_params, *args, **kwargs)
    return _join_call(source, engine, sampling_params)


def _encode(
    original: Any, engine: Any, prompt: Any, pooling_params: Any, *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    source = original(engine, prompt, pooling_params, *args, **kwargs)
    return _join_call(source, engine, pooling_params)


def _join_call(source: AsyncGenerator[Any, None], engine: Any, params: Any) -> AsyncIterator[Any]:
    """A route makes all of its generators before it reads one, so the first knows their number."""
    call = _this_call()
    if call.batch.sent:
        call.batch = _Batch()
    batch = call.batch
    batch.size += getattr(params, "n", 1)

    async def results() -> AsyncIterator[Any]:
        batch.sent = True
        try:
            async with aclosing(source):
                result = await _send(source, batch)
                while result is not None:
                    _raise_if_failed(result, engine, params, batch)
                    yield result
                    result = await anext(source, None)
        except Exception as error:
            raise call.fail(_as_failure(error)) from None

    return results()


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
        launch, who = launch_of(engine.vllm_config), caller.current.get() or caller.Caller()
        assert launch and launch.policy
        tenant = who.tenant_for(claimed_keys(params)) or EVERYONE_ELSE
        raise refused(refusal, batch.size, tenant, launch.policy)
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


async def respond(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] != "http":
        return await app(scope, receive, send)
    call = _Call()
    reply = _Reply(call, send)
    token = _current.set(call)
    try:
        await app(scope, receive, reply.send)
    except Exception:
        if call.failure is None:
            if reply.started:
                call.fail(Failure(*INTERNAL))
            raise
    finally:
        _current.reset(token)
        if call.failure and not reply.started:
            await call.failure.response(route_path(scope))(scope, receive, send)
        elif call.failure and reply.is_open_stream:
            event = call.failure.event(route_path(scope))
            await send({"type": "http.response.body", "body": event})
    return None

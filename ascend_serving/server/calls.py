"""One HTTP call and the engine requests that it makes. If any of them fails, the whole call does.

vLLM starts a stream's 200 before the engine has seen the request, and each route reports a later
failure in its own way, or not at all. So a failure is noted where the engine's results arrive, and
the call's ending is written here: the true status if nothing has been sent, else an error event.
"""

import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.logger import init_logger
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.engine.parallel_sampling import ParentRequest

from ascend_serving.engine.compat import seams
from ascend_serving.engine.inputs import caller
from ascend_serving.engine.launch.resolved import launch_of
from ascend_serving.engine.scheduling.translate import call_header, claimed_keys, refusal_in
from ascend_serving.scheduler.job import EVERYONE_ELSE
from ascend_serving.server.failures import Failure, refused, rejected_by_grammar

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
    # Whether a choice that ends in "abort" is a result that the operator may have asked for.
    aborts_are_asked_for: bool = False
    failure: Failure | None = None
    batch: _Batch = field(default_factory=_Batch)

    def fail(self, failure: Failure) -> Failure:
        """The first failure is the cause, and the one that the client hears of."""
        self.failure = self.failure or failure
        return self.failure


_current: ContextVar[_Call] = ContextVar("call")


def _this_call() -> _Call:
    """A WebSocket reports its own errors, and each of its requests stands alone."""
    return _current.get(None) or _Call()


def fail(failure: Failure) -> Failure:
    """End the call being handled, whatever its route goes on to send."""
    return _this_call().fail(failure)


def failure() -> Failure | None:
    return _this_call().failure


def install() -> None:
    seams.wrap(AsyncLLM, "generate")(_join_call)
    seams.wrap(AsyncLLM, "encode")(_join_call)
    seams.wrap(ParentRequest, "get_outputs")(_report_errors_at_once)


def _join_call(original: Any, engine: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    """A route makes all of its generators before it reads one, so the first knows their number."""
    call = _this_call()
    if call.batch.sent:
        call.batch = _Batch()
    batch = call.batch
    params = kwargs.get("sampling_params") or kwargs.get("pooling_params") or args[1]
    batch.size += getattr(params, "n", 1)

    async def results() -> AsyncIterator[Any]:
        batch.sent = True
        headers = {**(kwargs.pop("trace_headers", None) or {}), **call_header(batch.id, batch.size)}
        try:
            async with aclosing(original(engine, *args, trace_headers=headers, **kwargs)) as source:
                async for result in source:
                    _raise_if_failed(result, engine, params, call, batch)
                    yield result
        except Failure as cause:
            call.fail(cause)
            raise
        except EngineDeadError:
            raise call.fail(Failure(*_STOPPED)) from None
        except ValueError as cause:
            raise call.fail(Failure(HTTPStatus.BAD_REQUEST, str(cause))) from None
        except Exception:
            logger.exception("A request failed on its way to or from the engine.")
            raise call.fail(Failure(*INTERNAL)) from None

    return results()


def _raise_if_failed(result: Any, engine: Any, params: Any, call: _Call, batch: _Batch) -> None:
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
        if choice.finish_reason == "abort" and not call.aborts_are_asked_for:
            raise Failure(*_STOPPED)


def _report_errors_at_once(original: Any, parent: Any, child: str, choice: Any) -> Any:
    """Unless it streams, vLLM keeps a failed sample back until the others have been computed."""
    choices, finished = original(parent, child, choice)
    return choices or ([choice] if choice.finish_reason == "error" else []), finished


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


async def respond(
    app: ASGIApp, scope: Scope, receive: Receive, send: Send, aborts_are_asked_for: bool
) -> None:
    if scope["type"] != "http":
        return await app(scope, receive, send)
    call = _Call(aborts_are_asked_for)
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
            await call.failure.response()(scope, receive, send)
        elif call.failure and reply.is_open_stream:
            await send({"type": "http.response.body", "body": call.failure.event()})
    return None

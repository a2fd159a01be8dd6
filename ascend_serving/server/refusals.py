"""Give a refused request its true HTTP status, streamed or not.

vLLM starts a stream's 200 before the engine has seen the request, and turns any later failure into
an error inside it. So the failure is noted where it is raised, and the response's start is held
back until there is a first chunk or a failure.
"""

from collections.abc import AsyncIterator
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.entrypoints.serve.utils.error_response import create_error_response
from vllm.v1.engine.exceptions import EngineDeadError

from ascend_serving.engine.translate import refusal_in
from ascend_serving.scheduler.admission.overload import Refusal

RETRY_AFTER_SECONDS = 5
_REPLIES = {
    Refusal.QUEUE_FULL: (
        HTTPStatus.TOO_MANY_REQUESTS,
        "The server's queue is full (max_queued_requests or max_queued_tokens). Retry later.",
    ),
    Refusal.TENANT_QUEUE_FULL: (
        HTTPStatus.TOO_MANY_REQUESTS,
        "This tenant's queue is full (max_queued). Retry later.",
    ),
    Refusal.WAITED_TOO_LONG: (
        HTTPStatus.SERVICE_UNAVAILABLE,
        "The request waited past max_wait_ms without starting. Retry later.",
    ),
    Refusal.NEVER_FITS: (
        HTTPStatus.BAD_REQUEST,
        "The request does not fit in this server's KV cache. Shorten the prompt or max_tokens.",
    ),
}
_RETRY = {"Retry-After": str(RETRY_AFTER_SECONDS)}
# Each status's error type, and its headers.
_KINDS = {
    HTTPStatus.TOO_MANY_REQUESTS: ("RateLimitError", _RETRY),
    HTTPStatus.SERVICE_UNAVAILABLE: ("ServiceUnavailableError", _RETRY),
    HTTPStatus.UNAUTHORIZED: ("AuthenticationError", {"WWW-Authenticate": "Bearer"}),
}


@dataclass
class _Outcome:
    reply: JSONResponse | None = None
    started: bool = False


_outcome: ContextVar[_Outcome] = ContextVar("outcome")


def error(status: HTTPStatus, message: str) -> JSONResponse:
    kind, headers = _KINDS.get(status, ("BadRequestError", {}))
    return JSONResponse(create_error_response(message, kind, status).model_dump(), status, headers)


def _note(status: HTTPStatus, message: str) -> None:
    if outcome := _outcome.get(None):
        outcome.reply = error(status, message)


async def watch_results(original: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    """Wraps `AsyncLLM.generate` and `AsyncLLM.encode`."""
    async with aclosing(original(*args, **kwargs)) as results:
        while True:
            try:
                result = await anext(results)
            except StopAsyncIteration:
                return
            except ValueError as cause:
                _note(HTTPStatus.BAD_REQUEST, str(cause))
                raise
            except EngineDeadError:
                _note(HTTPStatus.SERVICE_UNAVAILABLE, "The engine has stopped. Retry later.")
                raise
            if refusal := refusal_in(result):
                _note(*_REPLIES[refusal])
            yield result


async def respond(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    outcome = _Outcome()
    held: Message | None = None

    async def hold_start(message: Message) -> None:
        nonlocal held
        if message["type"] == "http.response.start":
            held = message
        elif outcome.started or outcome.reply is None:
            if held and not outcome.started:
                outcome.started = True
                await send(held)
            await send(message)

    token = _outcome.set(outcome)
    try:
        await app(scope, receive, hold_start)
    except Exception:
        if outcome.started or outcome.reply is None:
            raise
    finally:
        _outcome.reset(token)
    if outcome.reply and not outcome.started:
        await outcome.reply(scope, receive, send)

"""The Responses API: a stored response is its tenant's own, and one that fails says so."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any

from openai.types.responses import ResponseFailedEvent
from vllm.entrypoints.openai.responses.protocol import ResponsesResponse

from ascend_serving.engine.compat import server as compat
from ascend_serving.engine.log import logger
from ascend_serving.server.call import current, key_holder
from ascend_serving.server.failures import INTERNAL, Failure

# From each stored response's id to the tenant whose key made it, or None for the operator's.
# vLLM never removes a stored response, so nothing is removed here.
_owners: dict[str, str | None] = {}
_ERROR_CODES = {
    HTTPStatus.BAD_REQUEST: "invalid_prompt",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_exceeded",
}


class _FailedEvent(ResponseFailedEvent):
    response: ResponsesResponse


def install() -> None:
    compat.CREATE_RESPONSE.wrap(_create)
    compat.RETRIEVE_RESPONSE.wrap(_if_own)
    compat.CANCEL_RESPONSE.wrap(_if_own)
    compat.WHOLE_RESPONSE.wrap(_whole)
    compat.STREAM_RESPONSE.wrap(_stream)
    compat.FOLLOW_RESPONSE.wrap(_follow)


def _is_anothers(response_id: str | None) -> bool:
    tenant = key_holder()
    return tenant is not None and response_id in _owners and _owners[response_id] != tenant


def _not_found(serving: Any, response_id: str) -> Any:
    """vLLM's own 404, so that another's id cannot be told from an unknown one."""
    return compat.RESPONSE_NOT_FOUND.get()(serving, response_id)


async def _create(original: Any, serving: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    # The client may choose `request_id`, which becomes the id that the response is stored under.
    for response_id in (request.previous_response_id, request.request_id):
        if _is_anothers(response_id):
            return _not_found(serving, response_id)
    if serving.enable_store and request.store:
        _owners.setdefault(request.request_id, key_holder())
    response = await original(serving, request, *args, **kwargs)
    if request.background and (task := serving.background_tasks.get(request.request_id)):
        current.get().hold_for(task)
    return response


async def _if_own(original: Any, serving: Any, response_id: str, *args: Any, **more: Any) -> Any:
    if _is_anothers(response_id):
        return _not_found(serving, response_id)
    return await original(serving, response_id, *args, **more)


def _note_failure(serving: Any, request: Any, error: Exception) -> None:
    """A background response has no connection to hear of a failure, so it is stored."""
    if current.get().failure is None:
        logger.error("Response %s failed.", request.request_id, exc_info=error)
    failure = current.get().fail(Failure(*INTERNAL))
    if request.background:
        stored = serving.response_store[request.request_id]
        if stored.status != "cancelled":
            code = _ERROR_CODES.get(failure.status_code, "server_error")
            stored.status, stored.error = "failed", {"code": code, "message": str(failure)}


async def _whole(original: Any, serving: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return await original(serving, request, *args, **kwargs)
    except Exception as error:
        if request.stream or not request.background:
            raise
        return _note_failure(serving, request, error)


async def _stream(
    original: Any, serving: Any, request: Any, params: Any, results: Any, *args: Any, **more: Any
) -> AsyncIterator[Any]:
    sent = 0
    try:
        if not request.background:
            # vLLM's first events come before it asks the engine, and would commit us to a 200.
            results = _starting_with(await anext(results), results)
        async for event in original(serving, request, params, results, *args, **more):
            yield event
            sent += 1
    except Exception as error:
        _note_failure(serving, request, error)
        if request.background:
            stored = serving.response_store[request.request_id]
            yield _FailedEvent(type="response.failed", sequence_number=sent, response=stored)


async def _starting_with(first: Any, rest: AsyncIterator[Any]) -> AsyncIterator[Any]:
    yield first
    async for item in rest:
        yield item


async def _follow(
    original: Any, serving: Any, response_id: str, starting_after: int | None = None
) -> AsyncIterator[Any]:
    """A background response's events until its task ends. vLLM waits for it to succeed."""
    if response_id not in serving.event_store:
        message = "Only a response created with background and stream can be streamed again."
        current.get().fail(Failure(HTTPStatus.BAD_REQUEST, message))
        return
    events, changed = serving.event_store[response_id]
    task: asyncio.Task[None] | None = serving.background_tasks.get(response_id)
    for index in itertools.count(0 if starting_after is None else max(0, starting_after + 1)):
        while index >= len(events):
            if task is None or task.done():
                return
            changed.clear()
            await changed.wait()
        yield events[index]

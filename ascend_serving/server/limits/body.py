"""Read a request's body within limits, and hand it on."""

from http import HTTPStatus
from typing import Any

from pydantic_core import from_json
from starlette.requests import Request
from starlette.types import Message, Receive, Scope

from ascend_serving.server.failures import Failure

MAX_BYTES = 64 << 20
MAX_DEPTH = 200  # the parser's own limit


async def read_body(scope: Scope, receive: Receive) -> tuple[dict[str, Any], Receive]:
    """The body's fields, if it is JSON, and a `receive` that yields the body again."""
    request = Request(scope, receive)
    too_large = Failure(
        HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"The body is over {MAX_BYTES >> 20} MiB. Send less."
    )
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise too_large
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BYTES:
            raise too_large
    unread: list[Message] = [{"type": "http.request", "body": bytes(data)}]

    async def again() -> Message:
        return unread.pop() if unread else await receive()

    if not data or "json" not in request.headers.get("content-type", "json").lower():
        return {}, again
    try:
        fields = from_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        fault = f"is nested over {MAX_DEPTH} deep" if "recursion" in str(error) else "is not JSON"
        raise Failure(HTTPStatus.BAD_REQUEST, f"The body {fault}: {error}.") from None
    if not isinstance(fields, dict):  # vLLM's validators would answer 500
        raise Failure(HTTPStatus.BAD_REQUEST, "The body must be one JSON object, in braces.")
    return fields, again

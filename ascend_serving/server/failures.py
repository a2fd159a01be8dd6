"""Why a call fails, in the two forms that clients read: a response, or a stream's last event."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi.responses import JSONResponse
from vllm.v1.engine.exceptions import EngineGenerateError

from ascend_serving.engine.compat import server as compat
from ascend_serving.scheduler.admission.overload import Refusal
from ascend_serving.scheduler.settings import Settings

RETRY_AFTER_SECONDS = 5
_RETRY = {"Retry-After": str(RETRY_AFTER_SECONDS)}
_COHERE = "/cohere/v2/chat"
_TOKEN_BANS = ("min_tokens", "allowed_token_ids", "bad_words")
# Each status's error type, and its headers.
_KINDS = {
    HTTPStatus.UNAUTHORIZED: ("AuthenticationError", {"WWW-Authenticate": "Bearer"}),
    HTTPStatus.FORBIDDEN: ("PermissionDeniedError", {}),
    HTTPStatus.NOT_FOUND: ("NotFoundError", {}),
    HTTPStatus.TOO_MANY_REQUESTS: ("RateLimitError", _RETRY),
    HTTPStatus.INTERNAL_SERVER_ERROR: ("InternalServerError", {}),
    HTTPStatus.SERVICE_UNAVAILABLE: ("ServiceUnavailableError", _RETRY),
}
_REFUSALS = {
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


GenerationError: Any = compat.GENERATION_ERROR.get()


class Failure(GenerationError):
    """vLLM's routes take a `GenerationError` as expected, and end without logging a traceback."""

    def __init__(
        self, status: HTTPStatus, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status_code = status
        self._kind, usual = _KINDS.get(status, ("BadRequestError", {}))
        self._headers = {**usual, **(headers or {})}

    def _body(self) -> dict[str, Any]:
        return compat.ERROR_RESPONSE.get()(str(self), self._kind, self.status_code).model_dump()

    def response(self, path: str) -> JSONResponse:
        body = self._body()
        if path == _COHERE:
            body = {"message": body["error"]["message"]}
        return JSONResponse(body, self.status_code, self._headers)

    def event(self, path: str) -> bytes:
        """OpenAI's clients raise on the `error` field, and Anthropic's on the event's name."""
        body = self._body()
        message = body["error"]["message"]
        if path == _COHERE:
            end = {"type": "message-end", "delta": {"error": message, "finish_reason": "ERROR"}}
            return f"data: {json.dumps(end)}\n\ndata: [DONE]\n\n".encode()
        data = {"type": "error", "message": message, **body}
        return f"event: error\ndata: {json.dumps(data)}\n\n".encode()


def expected(error: BaseException) -> Failure | None:
    """vLLM's own verdict on an exception, such as a bad value. None for a fault of its own."""
    # From 0.30, vLLM wraps a plain ValueError like any other fault.
    if isinstance(error, EngineGenerateError) and isinstance(error.__cause__, ValueError):
        error = error.__cause__
    info = compat.ERROR_RESPONSE.get()(error).error
    if info.code == HTTPStatus.INTERNAL_SERVER_ERROR:
        return None
    return Failure(HTTPStatus(info.code), info.message)


def refused(refusal: Refusal, choices: int, tenant: str, settings: Settings) -> Failure:
    if refusal is not Refusal.TOO_MANY_CHOICES:
        return Failure(*_REFUSALS[refusal])
    most, limit = min(
        (settings.tenant(tenant).max_queued, "this tenant's max_queued"),
        (settings.queue.requests, "the server's max_queued_requests"),
    )
    return Failure(
        HTTPStatus.BAD_REQUEST,
        f"The request asks for {choices} choices (its prompts times n), but {limit} is "
        f"{most:.0f}. Split it into smaller requests.",
    )


def rejected_by_grammar(params: Any) -> Failure:
    """Whether a grammar and the other settings leave a token is known only as the answer grows."""
    if rivals := " or ".join(name for name in _TOKEN_BANS if getattr(params, name)):
        message = (
            f"The structured output cannot go on: {rivals} forbids every token that its grammar "
            f"allows next, or its end. Remove {rivals}, or change the grammar."
        )
    else:
        message = (
            "The structured output's grammar does not compile, or allows no next token. "
            "Correct its schema, regex or grammar."
        )
    return Failure(HTTPStatus.BAD_REQUEST, message)

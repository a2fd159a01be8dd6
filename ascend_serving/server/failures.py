"""Why a call fails, in the two forms that clients read: a response, or a stream's last event."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NamedTuple

from fastapi.responses import JSONResponse
from vllm.v1.engine.exceptions import EngineDeadError, EngineGenerateError

from ascend_serving.engine.compat import server as compat
from ascend_serving.engine.log import logger
from ascend_serving.scheduler.admission.overload import Refusal
from ascend_serving.scheduler.job import EVERYONE_ELSE
from ascend_serving.scheduler.settings import Settings

STOPPED = (HTTPStatus.SERVICE_UNAVAILABLE, "The engine has stopped or is stopping. Retry later.")
INTERNAL = (HTTPStatus.INTERNAL_SERVER_ERROR, "The request failed. The server's log says why.")
ANTHROPIC = ("/v1/messages", "/v1/messages/count_tokens", "/v1/messages/render")
_COHERE = "/cohere/v2/chat"
_TOKEN_BANS = ("min_tokens", "allowed_token_ids", "bad_words")


class _Kind(NamedTuple):
    openai_type: str
    anthropic_type: str
    refusal: str | None  # the reason in the log, where the scheduler gave none
    headers: Mapping[str, str] = {}


_RETRY, _BEARER = {"Retry-After": "5"}, {"WWW-Authenticate": "Bearer"}
_KINDS = {
    400: _Kind("BadRequestError", "invalid_request_error", "invalid"),
    401: _Kind("AuthenticationError", "authentication_error", "unauthorized", _BEARER),
    403: _Kind("PermissionDeniedError", "permission_error", "unauthorized"),
    404: _Kind("NotFoundError", "not_found_error", "invalid"),
    413: _Kind("BadRequestError", "request_too_large", "invalid"),
    429: _Kind("RateLimitError", "rate_limit_error", "rate_limited", _RETRY),
    500: _Kind("InternalServerError", "api_error", None),
    503: _Kind("ServiceUnavailableError", "overloaded_error", "unavailable", _RETRY),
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

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status_code = HTTPStatus(status)
        self._kind = _kind_of(status)
        self._headers = {**self._kind.headers, **(headers or {})}
        self.refusal = self._kind.refusal

    def _body(self, path: str) -> dict[str, Any]:
        make = compat.ERROR_RESPONSE.get()  # which also takes addresses out of the message
        body = make(str(self), self._kind.openai_type, self.status_code).model_dump()
        if path not in ANTHROPIC:
            return body
        error = {"type": self._kind.anthropic_type, "message": body["error"]["message"]}
        return {"type": "error", "error": error}

    def response(self, path: str) -> JSONResponse:
        body = self._body(path)
        if path == _COHERE:
            body = {"message": body["error"]["message"]}
        return JSONResponse(body, self.status_code, self._headers)

    def event(self, path: str) -> bytes:
        """OpenAI's clients raise on the `error` field, and Anthropic's on the event's name."""
        body = self._body(path)
        message = body["error"]["message"]
        if path == _COHERE:
            end = {"type": "message-end", "delta": {"error": message, "finish_reason": "ERROR"}}
            return f"data: {json.dumps(end)}\n\ndata: [DONE]\n\n".encode()
        data = body if path in ANTHROPIC else {"type": "error", "message": message, **body}
        return f"event: error\ndata: {json.dumps(data)}\n\n".encode()


def _kind_of(status: int) -> _Kind:
    return _KINDS.get(status) or _KINDS[status // 100 * 100]


def refusal_for(status: int) -> str | None:
    return _kind_of(status).refusal


def from_response(status: int, body: bytes) -> Failure:
    """An error that vLLM has written out, in whichever API's form."""
    try:
        return Failure(status, json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return Failure(status, HTTPStatus(status).phrase)


def from_event(event: bytes) -> Failure | None:
    """A route may fail by itself in mid-stream, as when a tool call does not parse."""
    if not event.startswith((b'data: {"error":', b"event: error\n")):
        return None
    error = json.loads(event.partition(b"data: ")[2].splitlines()[0]).get("error", {})
    return Failure(error.get("code") or INTERNAL[0], error.get("message", INTERNAL[1]))


def as_failure(error: BaseException) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, EngineDeadError):
        return Failure(*STOPPED)
    # From 0.30, vLLM wraps a plain ValueError like any other fault.
    if isinstance(error, EngineGenerateError) and isinstance(error.__cause__, ValueError):
        error = error.__cause__
    verdict = compat.ERROR_RESPONSE.get()(error).error
    if verdict.code != HTTPStatus.INTERNAL_SERVER_ERROR:
        return Failure(verdict.code, verdict.message)
    logger.error("A request failed on its way to or from the engine.", exc_info=error)
    return Failure(*INTERNAL)


def refused(refusal: Refusal, choices: int, tenant: str | None, settings: Settings) -> Failure:
    failure = Failure(*_REFUSALS.get(refusal) or _too_many(choices, tenant, settings))
    failure.refusal = refusal.value
    return failure


def _too_many(choices: int, tenant: str | None, settings: Settings) -> tuple[HTTPStatus, str]:
    most, limit = min(
        (settings.tenant(tenant or EVERYONE_ELSE).max_queued, "this tenant's max_queued"),
        (settings.queue.requests, "the server's max_queued_requests"),
    )
    return (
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

"""All that travels between an API process and an engine, beyond what vLLM itself sends.

What belongs to one request rides in its `trace_headers`. No client can write there: vLLM copies
only `traceparent` and `tracestate` from HTTP. The rest is in methods that we add to the engine,
which it runs between two steps.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import torch
from vllm.v1.engine import EngineCoreOutput, FinishReason

from ascend_serving.scheduler.admission.overload import Refusal
from ascend_serving.scheduler.order.quota import Places

_TERMS, _CALL, _WAITED_FOR = "ascend-terms", "ascend-call", "ascend-waited-for"
_REFUSALS = {f"ascend_serving:{refusal.value}": refusal for refusal in Refusal}

# The engine's methods: (arguments) -> answer.
STATUS = "ascend_serving_status"  # (tenant or None, part of a request's id) -> figures
STEPS = "ascend_serving_steps"  # () -> the latest steps' sizes and times
RECONFIGURE = "ascend_serving_reconfigure"  # (Settings)
OPEN_ACCOUNTS = "ascend_serving_open_accounts"  # (the tenants that have keys)
END_REQUESTS = "ascend_serving_end_requests"  # (ids, completed) -> {id: tokens computed}
SHARE_LIMITS = "ascend_serving_share_limits"  # (ranks, Orders) -> Load
LIST_QUEUE = "ascend_serving_list_queue"  # () -> [QueuedRequest]


class Terms(msgspec.Struct, frozen=True, omit_defaults=True):
    """Whose a request is and how it is to be served, as decided once from what it claimed."""

    tenant: str | None = None
    session: str | None = None
    urgency: int = 0  # higher goes first
    background: bool = False
    ttft_ms: float | None = None  # in place of its tenant's
    tpot_ms: float | None = None


class Orders(NamedTuple):
    places: Mapping[str, int] = {}  # for each contested tenant, the further places of this rank
    recalled: Sequence[str] = ()  # the requests whose places more urgent ones need
    refusals: Mapping[str, str] = {}  # by request


class Load(NamedTuple):
    places: Mapping[str, Places]  # of the tenants that have a `max_running`
    queued: int
    queued_tokens: int
    queued_by_tenant: Mapping[str, int]  # of those that have a `max_queued`


class QueuedRequest(NamedTuple):
    id: str
    tenant: str
    call: str | None
    urgency: float
    promoted: bool
    tokens: int
    waited: float  # ranks on different machines share no clock


def terms_header(terms: Terms) -> dict[str, str]:
    return {_TERMS: msgspec.json.encode(terms).decode()}


def read_terms(request: Any) -> Terms | None:
    """None for a request that came through no server."""
    text = (request.trace_headers or {}).get(_TERMS)
    return None if text is None else msgspec.json.decode(text, type=Terms)


def call_header(call: str, size: int) -> dict[str, str]:
    """For each of `size` requests that queue, or are refused, together."""
    return {_CALL: f"{call}/{size}"}


def read_call(request: Any) -> tuple[str | None, int]:
    call, _, size = (request.trace_headers or {}).get(_CALL, "/1").partition("/")
    return call or None, int(size)


def note_wait(output: EngineCoreOutput, reason: str) -> None:
    output.trace_headers = {**(output.trace_headers or {}), _WAITED_FOR: reason}


def waited_for(output: EngineCoreOutput) -> str | None:
    return (output.trace_headers or {}).get(_WAITED_FOR)


def refusal_output(request: Any, refusal: Refusal) -> EngineCoreOutput:
    return EngineCoreOutput(
        request.request_id,
        new_token_ids=[],
        # Without this, vLLM would take a pooling request's output for text.
        pooling_output=torch.empty(0) if request.pooling_params else None,
        finish_reason=FinishReason.ERROR,
        stop_reason=f"ascend_serving:{refusal.value}",
    )


def refusal_in(output: EngineCoreOutput) -> Refusal | None:
    is_error = output.finish_reason is FinishReason.ERROR
    return _REFUSALS.get(str(output.stop_reason)) if is_error else None

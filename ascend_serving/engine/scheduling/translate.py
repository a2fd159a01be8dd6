"""vLLM's objects as the policy's plain data."""

import json
from dataclasses import replace
from typing import Any

import torch
from vllm.v1.engine import EngineCoreOutput, FinishReason

from ascend_serving.config.schema import RequestKeys, read_request_keys
from ascend_serving.scheduler.admission.overload import Refusal
from ascend_serving.scheduler.job import BACKGROUND, EVERYONE_ELSE, Job
from ascend_serving.scheduler.settings import Engine, PolicyName, Settings

# What the server decides travels in a request's `trace_headers`. No client can write there: vLLM
# copies only `traceparent` and `tracestate` from HTTP.
_KEYS_HEADER, _CALL_HEADER = "ascend-keys", "ascend-call"
_REFUSAL_PREFIX = "ascend_serving:"
_REFUSALS = list(Refusal)


def keys_header(keys: RequestKeys) -> dict[str, str]:
    return {_KEYS_HEADER: json.dumps(keys.model_dump(exclude_none=True))}


def call_header(call: str, size: int) -> dict[str, str]:
    return {_CALL_HEADER: f"{call}/{size}"}


def claimed_keys(params: Any) -> RequestKeys:
    """What a request's sampling or pooling parameters say of it."""
    extras = getattr(params, "extra_args", None) or getattr(params, "extra_kwargs", None)
    return read_request_keys(extras or {})


def keys_of(request: Any) -> RequestKeys:
    """The keys that the server decided, or in process those that the request claims."""
    if decided := (request.trace_headers or {}).get(_KEYS_HEADER):
        return RequestKeys.model_construct(**json.loads(decided))
    try:
        return claimed_keys(request.sampling_params or request.pooling_params)
    except ValueError:  # a caller went around the input processor; the engine must live
        return RequestKeys()


def make_job(
    request: Any, keys: RequestKeys, settings: Settings, arrival: float, engine: Engine
) -> Job:
    # vLLM turns an omitted max_tokens into the rest of the context.
    limited = request.num_prompt_tokens + request.max_tokens < engine.max_length
    tenant = keys.tenant or EVERYONE_ELSE
    default = settings.target_of(tenant)
    headers = request.trace_headers or {}
    urgency = settings.urgency_of(tenant, request.priority)
    if _KEYS_HEADER in headers:  # the server has applied the tenant's priority, and its limit
        urgency = request.priority if settings.higher_first else -request.priority
    if keys.background or settings.tenant(tenant).background:
        urgency = BACKGROUND
    elif settings.policy is not PolicyName.PRIORITY:
        urgency = 0
    call, _, call_size = headers.get(_CALL_HEADER, "/1").partition("/")
    transfer = request.kv_transfer_params
    remote = isinstance(transfer, dict) and bool(transfer.get("do_remote_prefill"))
    return Job(
        id=request.request_id,
        arrival=arrival,
        prefill=request.num_tokens,
        max_tokens=request.max_tokens if limited else None,
        target=replace(
            default,
            ttft=keys.ttft_ms / 1000 if keys.ttft_ms else default.ttft,
            tpot=keys.tpot_ms / 1000 if keys.tpot_ms else default.tpot,
        ),
        fallback=default,
        lora=request.lora_request.lora_int_id if request.lora_request else None,
        tenant=tenant,
        urgency=urgency,
        remote=engine.decode_node and remote,
        call=call or None,
        call_size=int(call_size),
    )


def refusal_output(request: Any, refusal: Refusal) -> EngineCoreOutput:
    """Carry a refusal to the API process.

    A pooling result has no `stop_reason`, so there the shape of an empty tensor says it.
    """
    pooled = torch.empty(0, _REFUSALS.index(refusal) + 1) if request.pooling_params else None
    return EngineCoreOutput(
        request.request_id,
        new_token_ids=[],
        pooling_output=pooled,
        finish_reason=FinishReason.ERROR,
        stop_reason=_REFUSAL_PREFIX + refusal.value,
    )


def refusal_in(result: Any) -> Refusal | None:
    """The refusal that ended a request, if one did."""
    if not isinstance(result.outputs, list):
        rows, *columns = result.outputs.data.shape or (1,)
        is_refusal = not rows and len(columns) == 1 and 0 < columns[0] <= len(_REFUSALS)
        return _REFUSALS[columns[0] - 1] if is_refusal else None
    for output in result.outputs:
        reason = output.stop_reason
        if output.finish_reason == "error" and str(reason).startswith(_REFUSAL_PREFIX):
            return Refusal(reason.removeprefix(_REFUSAL_PREFIX))
    return None

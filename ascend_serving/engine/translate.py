"""vLLM's objects as the policy's plain data."""

from typing import Any

import torch
from vllm.v1.engine import EngineCoreOutput, FinishReason

from ascend_serving.config.schema import RequestKeys, read_request_keys
from ascend_serving.scheduler.admission.overload import Refusal
from ascend_serving.scheduler.job import EVERYONE_ELSE, Job, Target
from ascend_serving.scheduler.settings import PolicyName, Settings

_REFUSAL_PREFIX = "ascend_serving:"
_REFUSALS = list(Refusal)


def extras_field(request: Any) -> tuple[Any, str]:
    """The parameters of a request, and their attribute that holds our keys."""
    if request.sampling_params is not None:
        return request.sampling_params, "extra_args"
    return request.pooling_params, "extra_kwargs"


def keys_of(request: Any) -> RequestKeys:
    try:
        return read_request_keys(getattr(*extras_field(request)) or {})
    except ValueError:  # a caller went around the input processor; the engine must live
        return RequestKeys()


def make_job(
    request: Any, keys: RequestKeys, settings: Settings, arrival: float, max_length: int
) -> Job:
    # vLLM turns an omitted max_tokens into the rest of the context.
    limited = request.num_prompt_tokens + request.max_tokens < max_length
    tenant = keys.tenant or EVERYONE_ELSE
    default = settings.target_of(tenant)
    urgency = request.priority if settings.higher_first else -request.priority
    return Job(
        id=request.request_id,
        arrival=arrival,
        prefill=request.num_tokens,
        max_tokens=request.max_tokens if limited else None,
        target=Target(
            ttft=keys.ttft_ms / 1000 if keys.ttft_ms else default.ttft,
            tpot=keys.tpot_ms / 1000 if keys.tpot_ms else default.tpot,
        ),
        lora=request.lora_request.lora_int_id if request.lora_request else None,
        tenant=tenant,
        urgency=urgency if settings.policy is PolicyName.PRIORITY else 0,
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

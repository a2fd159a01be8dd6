"""vLLM's objects as the policy's plain data."""

import math
from dataclasses import replace
from typing import Any

from ascend_serving.engine.inputs.terms import Caller, decide
from ascend_serving.engine.protocol import Terms, read_call, read_terms
from ascend_serving.scheduler.job import BACKGROUND, EVERYONE_ELSE, Job
from ascend_serving.scheduler.settings import Engine, PolicyName, Settings


def terms_of(request: Any, settings: Settings) -> Terms:
    """The terms that the server decided. With no server, the request's own claims count."""
    params = request.sampling_params or request.pooling_params
    return read_terms(request) or decide(Caller(), settings, params, request.priority)


def make_job(request: Any, terms: Terms, settings: Settings, arrival: float, engine: Engine) -> Job:
    # vLLM turns an omitted max_tokens into the rest of the context.
    limited = request.num_prompt_tokens + request.max_tokens < engine.max_length
    tenant = terms.tenant or EVERYONE_ELSE
    default = settings.target_of(tenant)
    urgency = terms.urgency if settings.policy is PolicyName.PRIORITY else 0
    call, call_size = read_call(request)
    transfer = request.kv_transfer_params
    remote = isinstance(transfer, dict) and bool(transfer.get("do_remote_prefill"))
    return Job(
        id=request.request_id,
        arrival=arrival,
        prefill=request.num_tokens,
        max_tokens=request.max_tokens if limited else None,
        target=replace(
            default,
            ttft=terms.ttft_ms / 1000 if terms.ttft_ms else default.ttft,
            tpot=terms.tpot_ms / 1000 if terms.tpot_ms else default.tpot,
        ),
        fallback=default,
        lora=request.lora_request.lora_int_id if request.lora_request else None,
        tenant=tenant,
        urgency=BACKGROUND if terms.background else urgency,
        remote=engine.decode_node and remote,
        fetch_by=arrival + engine.fetch_within if remote else math.inf,
        call=call,
        call_size=call_size,
    )

"""Our routes. They are under /v1, so that vLLM's API key guards them."""

import asyncio
import json
from collections.abc import Awaitable
from http import HTTPStatus
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, HTTPException, Query, Request

from ascend_serving.config.launch.classes import slo_of
from ascend_serving.config.schema import SCHEDULER
from ascend_serving.config.sources.emulation import emulated_device
from ascend_serving.config.sources.request_log import request_log_path
from ascend_serving.engine.compat.recording import call_every_engine, within
from ascend_serving.engine.launch.resolved import policy_of, summary_of
from ascend_serving.engine.protocol import STATUS, STEPS
from ascend_serving.scheduler.job import EVERYONE_ELSE, NO_TARGET
from ascend_serving.scheduler.settings import Settings
from ascend_serving.server.call import key_holder

STATUS_VERSION = 1
_ANSWER_WITHIN = 30.0
T = TypeVar("T")

router = APIRouter(prefix="/v1/ascend_serving")


async def _answer(call: Awaitable[T]) -> T:
    try:
        return await within(_ANSWER_WITHIN, call)
    except asyncio.TimeoutError:
        raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, "The engine is silent.") from None


@router.get("/status")
async def status(
    request: Request, request_id: Annotated[str, Query(max_length=256)] = ""
) -> dict[str, Any]:
    """Why requests wait, and which limit binds. A tenant's key shows only that tenant's rows."""
    client = request.app.state.engine_client
    engines = []
    if policy := policy_of(client.vllm_config):
        engines = await _answer(call_every_engine(client, STATUS, key_holder(), request_id))
    elif not emulated_device():
        raise HTTPException(404, "This needs our scheduler. Enable ascend_scheduler_config.")
    launch = summary_of(client.vllm_config)
    targets = _targets(policy, key_holder()) if policy else {}
    return {"version": STATUS_VERSION, "launch": launch, "targets": targets, "engines": engines}


def _targets(policy: Settings, holder: str | None) -> dict[str, Any]:
    """As launch keys. Every request of a key's holder is that tenant's, whatever it names."""
    tenants = policy.tenants if holder is None else {EVERYONE_ELSE: policy.tenant(holder)}
    return {
        "slo": slo_of(policy.target),
        "tenants": {
            name: {"slo": slo_of(each.target or NO_TARGET), "background": each.background}
            for name, each in tenants.items()
        },
    }


@router.get("/steps")
async def steps(request: Request) -> dict[str, Any]:
    """The sizes and times of the latest steps, which a step-cost profile is fitted to."""
    client = request.app.state.engine_client
    if not (policy_of(client.vllm_config) or request_log_path()):
        raise HTTPException(
            404, "Steps are timed only with our scheduler, or with ASCEND_SERVING_REQUEST_LOG set."
        )
    steps = await _answer(client.engine_core.call_utility_async(STEPS))
    served = {
        "requests": list(request.app.state.books.answers),
        "flags": _flags(client.vllm_config),
    }
    return steps | served | {"emulated": emulated_device()}


def _flags(config: Any) -> list[str]:
    """Those that a simulation of this server needs."""
    scheduler, policy = config.scheduler_config, policy_of(config)
    flags = [
        f"--max-num-seqs={scheduler.max_num_seqs}",
        f"--max-num-batched-tokens={scheduler.max_num_batched_tokens}",
        f"--{'' if config.cache_config.enable_prefix_caching else 'no-'}enable-prefix-caching",
    ]
    if not policy:
        return flags
    slo = slo_of(policy.target)
    keys = {"enabled": True, "chunked_prefill_enabled": policy.chunking, "constraints": "engine"}
    keys |= {"chunk_size": policy.step_tokens if policy.chunking else None, "slo": slo}
    return [*flags, "--additional-config", json.dumps({SCHEDULER: keys})]

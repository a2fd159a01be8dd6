"""Our routes. They are under /v1, so that vLLM's API key guards them."""

import asyncio
from collections.abc import Awaitable
from http import HTTPStatus
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, HTTPException, Query, Request

from ascend_serving.config.emulation import emulated_device
from ascend_serving.config.request_log import request_log_path
from ascend_serving.engine.inputs import caller
from ascend_serving.engine.launch.resolved import launch_of, summary_of
from ascend_serving.engine.scheduling.status import read_status, read_steps

STATUS_VERSION = 1
_ANSWER_WITHIN = 30.0
T = TypeVar("T")

router = APIRouter(prefix="/v1/ascend_serving")


def runs_our_scheduler(engine_client: Any) -> bool:
    launch = launch_of(engine_client.vllm_config)
    return launch is not None and launch.policy is not None


async def within(seconds: float, call: Awaitable[T]) -> T:
    # Shielded: vLLM's client fails if it gets the answer to a cancelled call.
    return await asyncio.wait_for(asyncio.shield(call), seconds)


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
    if runs_our_scheduler(client):
        engines = await _answer(read_status(client, caller.key_holder(), request_id))
    elif not emulated_device():
        raise HTTPException(404, "This needs our scheduler. Enable ascend_scheduler_config.")
    return {"version": STATUS_VERSION, "launch": summary_of(client.vllm_config), "engines": engines}


@router.get("/steps")
async def steps(request: Request) -> dict[str, Any]:
    """The sizes and times of the latest steps, which a step-cost profile is fitted to."""
    client = request.app.state.engine_client
    if not (runs_our_scheduler(client) or request_log_path()):
        raise HTTPException(
            404, "Steps are timed only with our scheduler, or with ASCEND_SERVING_REQUEST_LOG set."
        )
    return await _answer(read_steps(client)) | {"emulated": emulated_device()}

"""The one ASGI middleware that we add to vLLM's app, where the line has a key of ours."""

import asyncio
import contextlib
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from prometheus_client import REGISTRY
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.v1.engine.async_llm import AsyncLLM

from ascend_serving.engine import seams
from ascend_serving.engine.carrier import summary_of
from ascend_serving.engine.status import read_status
from ascend_serving.server import refusals
from ascend_serving.server.metrics import EngineMetrics

# Under /v1, so that vLLM's API key guards it.
STEPS_ROUTE = "/v1/ascend_serving/steps"
# The engine answers between steps. Past this, a scrape gets the figures from before.
_STATUS_TIMEOUT = 1.0

seams.wrap(AsyncLLM, "generate")(refusals.watch_generation)
_metrics = EngineMetrics()
REGISTRY.register(_metrics)


class Middleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._attached = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            self._attach(scope["app"])
            if scope["method"] == "POST":
                return await refusals.respond(self._app, scope, receive, send)
            if scope["path"].rstrip("/").endswith("/metrics"):
                await _refresh_metrics(scope["app"].state.engine_client)
        return await self._app(scope, receive, send)

    def _attach(self, app: FastAPI) -> None:
        if not self._attached:
            self._attached = True
            _metrics.summary = summary_of(app.state.engine_client.vllm_config)
            app.add_api_route(STEPS_ROUTE, _recent_steps)


def _is_ours() -> bool:
    return _metrics.summary["scheduler"] == "ascend"


async def _refresh_metrics(engine_client: Any) -> None:
    if _is_ours() and not engine_client.errored:
        with contextlib.suppress(asyncio.TimeoutError):
            # Shielded: vLLM's client fails if it gets the answer to a cancelled call.
            call = asyncio.shield(read_status(engine_client))
            _metrics.status = await asyncio.wait_for(call, _STATUS_TIMEOUT)


async def _recent_steps(request: Request) -> dict[str, Any]:
    """The sizes and times of the latest steps, which a step-cost profile is fitted to."""
    if not _is_ours():
        raise HTTPException(404, "Only our scheduler times steps. Enable ascend_scheduler_config.")
    return await asyncio.shield(read_status(request.app.state.engine_client, with_steps=True))

"""The one ASGI middleware that we add to vLLM's app."""

import asyncio
import contextlib
from http import HTTPStatus

from fastapi import FastAPI
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose
from vllm import envs

from ascend_serving.config.api_keys import has_tenant_keys
from ascend_serving.engine.compat.recording import engine_callers, is_first_api_process
from ascend_serving.engine.inputs import caller
from ascend_serving.engine.launch.resolved import launch_of, summary_of
from ascend_serving.engine.scheduling.reconfigure import open_accounts
from ascend_serving.engine.scheduling.status import read_status
from ascend_serving.server import calls, completions, media, responses, routes, translations
from ascend_serving.server.access import Access, with_body
from ascend_serving.server.audience import Audience, audience_of, route_path
from ascend_serving.server.body import read_body
from ascend_serving.server.drain import Drain
from ascend_serving.server.failures import Failure
from ascend_serving.server.health import Health
from ascend_serving.server.metrics import EngineMetrics, reloaded
from ascend_serving.server.rank_limits import keep_limits
from ascend_serving.server.recording import Recorder, identify
from ascend_serving.server.reload import files_of
from ascend_serving.server.token_buckets import TokenBuckets
from ascend_serving.server.watcher import Watcher

# The engine answers between steps. Past this, a scrape gets the figures from before.
_SCRAPE_WAIT = 3.0

calls.install()
responses.install()
translations.install()
completions.install()
media.install()


def _refusal(failure: Failure, scope: Scope) -> ASGIApp:
    return failure.response(route_path(scope)) if scope["type"] == "http" else WebSocketClose()


class Middleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            try:
                await self._start(scope["app"])
            except Exception as error:  # uvicorn would take it for an app with no lifespan
                return await send({"type": "lifespan.startup.failed", "message": str(error)})
            return await self._app(scope, receive, send)
        if (audience := audience_of(scope)) is Audience.PUBLIC:
            return await (await self._open_route(route_path(scope)))(scope, receive, send)
        with self._recorder.watching(scope, send, audience) as send:
            if self._drain.has_begun:
                stopping = Failure(
                    HTTPStatus.SERVICE_UNAVAILABLE, "The server is stopping. Retry later."
                )
                return await _refusal(stopping, scope)(scope, receive, send)
            with self._drain.waiting_for_call():
                return await self._guarded(scope, receive, send, audience)

    async def _start(self, app: FastAPI) -> None:
        client = self._client = app.state.engine_client
        self._access = Access([k for k in app.state.args.api_key or [envs.VLLM_API_KEY] if k])
        if has_tenant_keys():
            caller.require_on(client.input_processor)
        if envs.VLLM_SERVER_DEV_MODE:  # /pause aborts the requests of every API process
            calls.aborts_are_asked_for.set()
        api_processes = self._api_processes = app.state.args.api_server_count or 1
        self._drain = Drain(client, app.state.server, api_processes)
        self._buckets = TokenBuckets.of_this_server(api_processes)
        self._recorder = Recorder(client, app.state.args)
        self._health = Health(client)
        config = client.vllm_config
        self._metrics = EngineMetrics(summary_of(config) if launch_of(config) else {})
        self._metrics.register()
        app.include_router(routes.router)
        self._watcher = Watcher(list(files_of(client, self._access, self._metrics)), reloaded)
        if routes.runs_our_scheduler(client):
            await open_accounts(client, self._access.tenants)
            if len(engine_callers(client)) > 1 and is_first_api_process(client):
                self._keeping_limits = asyncio.create_task(keep_limits(client, self._drain))
            await self._wait_for_pins()

    async def _wait_for_pins(self) -> None:
        while not self._health.fault():
            with contextlib.suppress(asyncio.TimeoutError):
                statuses = await routes.within(_SCRAPE_WAIT, read_status(self._client))
                if all(status["pins_ready"] for status in statuses):
                    return
            await asyncio.sleep(0.1)

    async def _open_route(self, path: str) -> ASGIApp:
        if path in ("/health", "/health_generate", "/ping"):
            if fault := "the server is stopping" if self._drain.has_begun else self._health.fault():
                body = {"health": "false", "reason": fault}
                return JSONResponse(body, HTTPStatus.SERVICE_UNAVAILABLE)
            if path != "/health_generate":  # vLLM goes on to run the model
                return JSONResponse({"health": "true"})
        if (
            path == "/metrics"
            and routes.runs_our_scheduler(self._client)
            and not (self._client.errored or self._drain.has_begun)
        ):
            await self._refresh_metrics()
        return self._app

    async def _refresh_metrics(self) -> None:
        try:
            self._metrics.statuses = await routes.within(_SCRAPE_WAIT, read_status(self._client))
        except asyncio.TimeoutError:
            # Another process may have given later figures, and a counter that falls reads as reset.
            if self._api_processes > 1:
                self._metrics.statuses = []

    async def _guarded(
        self, scope: Scope, receive: Receive, send: Send, audience: Audience
    ) -> None:
        try:
            who = self._access.admit(Headers(scope=scope), audience)
            identify(who)
            scope["headers"] = self._access.for_vllm(scope["headers"])
            if scope.get("method", "GET") not in ("GET", "HEAD"):
                body, receive = await read_body(scope, receive)
                who = with_body(who, body)
                identify(who)
                del body  # or it would live as long as the request
        except ClientDisconnect:
            return None
        except Failure as failure:
            return await _refusal(failure, scope)(scope, receive, send)
        if route_path(scope).endswith("/abort_requests"):
            calls.aborts_are_asked_for.set()
        token = caller.current.set(who)
        try:
            return await calls.respond(self._app, scope, receive, send, self._buckets)
        finally:
            caller.current.reset(token)

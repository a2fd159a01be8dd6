"""The one ASGI middleware that we add to vLLM's app. Every call passes through it."""

import asyncio
import contextlib
from functools import partial
from http import HTTPStatus

from fastapi import FastAPI
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm import envs

from ascend_serving.engine.compat.recording import (
    call_every_engine,
    engine_callers,
    is_first_api_process,
    within,
)
from ascend_serving.engine.launch.resolved import launch_of, policy_of
from ascend_serving.engine.protocol import OPEN_ACCOUNTS, STATUS
from ascend_serving.server import joining, routes, tap
from ascend_serving.server.accounting.books import Books
from ascend_serving.server.accounting.metrics import EngineMetrics, app_of_totals
from ascend_serving.server.apis import completions, responses, translations
from ascend_serving.server.auth import media
from ascend_serving.server.auth.access import Access, with_body
from ascend_serving.server.auth.audience import Audience, audience_of, route_path
from ascend_serving.server.call import Call, current
from ascend_serving.server.failures import Failure
from ascend_serving.server.lifecycle.drain import Drain
from ascend_serving.server.lifecycle.health import Health
from ascend_serving.server.lifecycle.reload import Reloader
from ascend_serving.server.limits.body import read_body
from ascend_serving.server.limits.ranks import keep_limits
from ascend_serving.server.limits.token_buckets import TokenBuckets
from ascend_serving.server.reply import Reply
from ascend_serving.server.routing import route_by_history

# The engine answers between steps. Past this, a scrape gets the figures from before.
_SCRAPE_WAIT = 3.0

for module in (joining, tap, responses, translations, completions, media):
    module.install()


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
            return await (await self._open_route(scope))(scope, receive, send)
        call = Call(
            self._client,
            self._buckets,
            self._books.enter,
            id=Headers(scope=scope).get("x-request-id"),
            asks_for_work=audience is Audience.TENANT and scope.get("method") == "POST",
            is_socket=scope["type"] == "websocket",
        )
        token = current.set(call)
        try:
            with self._drain.waiting_for_call():
                await Reply(call, scope, receive, send).by(partial(self._guarded, call, audience))
        finally:
            current.reset(token)

    async def _start(self, app: FastAPI) -> None:
        client = self._client = app.state.engine_client
        self._access = Access([k for k in app.state.args.api_key or [envs.VLLM_API_KEY] if k])
        api_processes = self._api_processes = app.state.args.api_server_count or 1
        self._drain = Drain(client, app.state.server, api_processes)
        self._buckets = TokenBuckets.of_this_server(api_processes)
        self._books = app.state.books = Books(client.vllm_config, self._access.tenants)
        self._health = Health(client)
        self._metrics = EngineMetrics(client.vllm_config)
        self._metrics.register()
        self._totals = app_of_totals()
        app.include_router(routes.router)
        self._reloader = Reloader(client, self._access)
        if (launch := launch_of(client.vllm_config)) and launch.policy:
            await call_every_engine(client, OPEN_ACCOUNTS, self._access.tenants)
            if len(engine_callers(client)) > 1 and launch.cache:
                route_by_history(api_processes)
            if len(engine_callers(client)) > 1 and is_first_api_process(client):
                self._keeping_limits = asyncio.create_task(keep_limits(client, self._drain))
            while not (self._health.fault() or await self._pins_are_ready()):
                await asyncio.sleep(0.1)

    async def _pins_are_ready(self) -> bool:
        await self._read_statuses()
        return {status["pins_ready"] for status in self._metrics.statuses} == {True}

    async def _open_route(self, scope: Scope) -> ASGIApp:
        path = route_path(scope)
        if path in ("/health", "/health_generate", "/ping"):
            if fault := "the server is stopping" if self._drain.has_begun else self._health.fault():
                body = {"health": "false", "reason": fault}
                return JSONResponse(body, HTTPStatus.SERVICE_UNAVAILABLE)
            if path != "/health_generate":  # vLLM goes on to run the model
                return JSONResponse({"health": "true"})
        if path == "/metrics":
            is_up = not (self._client.errored or self._drain.has_begun)
            if is_up and policy_of(self._client.vllm_config):
                await self._read_statuses()
            if not self._access.opens_metrics(Headers(scope=scope)):
                return self._totals
        return self._app

    async def _read_statuses(self) -> None:
        try:
            reading = call_every_engine(self._client, STATUS, None, "")
            self._metrics.statuses = await within(_SCRAPE_WAIT, reading)
        except asyncio.TimeoutError:
            # Another process may have given later figures, and a counter that falls reads as reset.
            if self._api_processes > 1:
                self._metrics.statuses = []

    async def _guarded(
        self, call: Call, audience: Audience, scope: Scope, receive: Receive, send: Send
    ) -> None:
        admit = partial(self._access.admit, Headers(scope=scope), audience)
        call.caller = admit()
        if self._drain.has_begun:
            raise Failure(HTTPStatus.SERVICE_UNAVAILABLE, "The server is stopping. Retry later.")
        scope["headers"] = self._access.for_vllm(scope["headers"])
        if scope.get("method", "GET") not in ("GET", "HEAD"):
            body, receive = await read_body(scope, receive)
            call.caller = with_body(call.caller, body, route_path(scope))
            del body  # or it would live as long as the request

        async def until_revoked() -> Message:
            message = await receive()
            with contextlib.suppress(Failure):
                admit()
                return message
            return {"type": "websocket.disconnect", "code": 1008}

        await self._app(scope, until_revoked if call.is_socket else receive, send)

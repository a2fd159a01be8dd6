"""Send a trace to an OpenAI-compatible server."""

import asyncio
import contextlib
import functools
import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from ascend_serving.config.schema import SCHEDULER
from ascend_serving.config.sources.request_log import VARIABLE as LOG_VARIABLE
from ascend_serving.errors import UserError
from ascend_serving.scheduler.job import EVERYONE_ELSE
from ascend_serving.traces.clients import Clients
from ascend_serving.traces.run import Outcome, Record, Run

_SCRAPE_EVERY = 2.0
_CONTROL_TIMEOUT = aiohttp.ClientTimeout(total=30)
_REJECTIONS = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_OUR_ROUTES = "/v1/ascend_serving"
_FIELDS = {"tenant": "user", "session": "prompt_cache_key", "priority": "priority"}
_NETWORK_ERRORS = (aiohttp.ClientError, asyncio.TimeoutError, ValueError)


class NotOurScheduler(UserError):
    """The server answers, but has none of our routes."""


@dataclass(frozen=True)
class Server:
    url: str
    model: str | None = None
    api_key: str | None = None

    def route(self, path: str) -> str:
        base = self.url if "://" in self.url else f"http://{self.url}"
        return base.rstrip("/").removesuffix("/completions").removesuffix("/v1") + path

    def session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            # A reused connection may have been closed by the server just as it is picked.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else None,
            timeout=aiohttp.ClientTimeout(total=None),
        )

    async def fetch(self, path: str) -> Any:
        url = self.route(path)
        try:
            async with (
                self.session() as session,
                session.get(url, timeout=_CONTROL_TIMEOUT) as response,
            ):
                status, body = response.status, await response.read()
        except _NETWORK_ERRORS as error:
            raise UserError(
                f"{url} gave no answer ({str(error) or 'timed out'}). "
                "Check that the server is up, and check --url."
            ) from None
        if status == HTTPStatus.OK:
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(body)
        if status == HTTPStatus.UNAUTHORIZED:
            raise UserError(f"{url} does not accept the key (401). Check --api-key.")
        if status == HTTPStatus.FORBIDDEN:
            raise UserError(f"{url} needs the operator's key (403). Give that with --api-key.")
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise UserError(f"{url} failed with HTTP {status}. See the server's log.")
        if status in (HTTPStatus.OK, HTTPStatus.NOT_FOUND) and path.startswith(_OUR_ROUTES):
            or_log = f"or with {LOG_VARIABLE} set, " if path.endswith("/steps") else ""
            raise NotOurScheduler(
                f"{self.route('')} answers, but this server does not run our scheduler. Start it "
                f'with "ascend_scheduler_config": {{"enabled": true}}, {or_log}or give the --url '
                "of a replica that does."
            )
        raise UserError(f"{url} answered HTTP {status}, not with what we asked for. Check --url.")

    async def context(self) -> float:
        """The most tokens of a request, where the server says."""
        with contextlib.suppress(LookupError, TypeError):
            models = (await self.fetch("/v1/models"))["data"]
            return int(
                next((m for m in models if m["id"] == self.model), models[0])["max_model_len"]
            )
        return math.inf

    async def targets(self) -> dict[str, Any]:
        """Each `slo` in force, as launch keys, where the server says."""
        with contextlib.suppress(UserError, LookupError, TypeError):
            return {SCHEDULER: (await self.fetch(f"{_OUR_ROUTES}/status"))["targets"]}
        return {}

    async def why_tenants_are_unseen(self) -> str | None:
        """Why the server will not take a request's `user` for its tenant, if it will not."""
        try:
            (engine, *_) = (await self.fetch(f"{_OUR_ROUTES}/status"))["engines"]
            # The status shows a tenant's key only that tenant's row, and others every row.
            is_operator = EVERYONE_ELSE in engine["tenants"]
        except NotOurScheduler:
            return "this server does not run our scheduler"
        except (UserError, LookupError, TypeError, ValueError):
            return None  # the replay itself reports a server that is down
        if is_operator:
            return None
        return "--api-key is a tenant's key, so every request counts as that tenant's"


async def replay(
    clients: Clients,
    server: Server,
    seed: int = 0,
    timeout: float = 600,
    on_finished: Callable[[], None] = lambda: None,
) -> Run:
    """A request still unfinished after `timeout` seconds is cancelled."""
    async with server.session() as session:
        model = server.model or await _first_model(server)
        scraper = _Scraper(server, session)
        await scraper.scrape(0.0)
        start = time.perf_counter()

        def clock() -> float:
            return time.perf_counter() - start

        async def send(number: int) -> None:
            trace, record = clients.trace, clients.records[number]
            body = {
                "model": model,
                "prompt": record.prompt(trace, seed),
                "max_tokens": record.answer_tokens,
                "temperature": 0,
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
            body |= {
                field: value
                for name, field in _FIELDS.items()
                if (value := trace.label(name, record.row))
            }
            if record.background:
                body["service_tier"] = "flex"
            request = _stream(session, server.route("/v1/completions"), body, record, clock)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(request, timeout)
            clients.ended(number, clock())
            on_finished()

        pending: set[asyncio.Task[None]] = set()
        has_ended = asyncio.Event()
        watching = asyncio.create_task(scraper.watch(clock))
        while pending or clients.due < math.inf:
            # A request is timed from when it was due, so a slow client cannot flatter a server.
            if (wait := clients.due - clock()) <= 0:
                pending.add(task := asyncio.create_task(send(clients.send())))
                task.add_done_callback(pending.discard)
                task.add_done_callback(lambda _: has_ended.set())
                await asyncio.sleep(0)
                continue
            has_ended.clear()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(has_ended.wait(), wait if wait < math.inf else None)
        duration = clock()
        watching.cancel()
        await scraper.scrape(duration)
    engine = "emulated" if "emulated" in scraper.switches else "real"
    return clients.result(
        duration,
        label=scraper.switches.get("scheduler", model),
        source=f"{engine} engine at {server.route('')}",
        switches=scraper.switches,
        kv_usage=scraper.kv_usage,
        preemptions=scraper.preemptions,
        cache=scraper.cache,
    )


async def _first_model(server: Server) -> str:
    models = await server.fetch("/v1/models")
    try:
        return str(models["data"][0]["id"])
    except (LookupError, TypeError):
        raise UserError("The server lists no model. Name one with --model.") from None


async def _stream(
    session: aiohttp.ClientSession,
    url: str,
    body: dict[str, Any],
    record: Record,
    clock: Callable[[], float],
) -> None:
    finished = False
    try:
        async with session.post(url, json=body) as response:
            if response.status != HTTPStatus.OK:
                record.error = f"HTTP {response.status}: {(await response.text())[:200]}"
                record.outcome = (
                    Outcome.REJECTED if response.status in _REJECTIONS else Outcome.ERROR
                )
                return
            async for line in response.content:
                if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                    continue
                event = json.loads(data)
                if event.get("error"):
                    raise ValueError(event["error"])
                for choice in event.get("choices") or ():
                    # Some servers close with a chunk that holds only the reason.
                    if choice.get("text") or len(record.token_times) < body["max_tokens"]:
                        record.token_times.append(clock())
                    finished |= choice.get("finish_reason") in ("stop", "length")
                if usage := event.get("usage"):
                    record.output_tokens = int(usage["completion_tokens"])
                    details = usage.get("prompt_tokens_details") or {}
                    record.cached_tokens = int(details.get("cached_tokens") or 0)
        if not finished:
            raise ValueError("the stream ended before the answer did")
    except (aiohttp.ClientError, ValueError, LookupError, AttributeError, TypeError) as error:
        record.outcome, record.error = Outcome.ERROR, f"{type(error).__name__}: {error}"[:200]
        return
    record.output_tokens = record.output_tokens or len(record.token_times)
    record.outcome = Outcome.COMPLETED


class _Scraper:
    """KV pressure and the switches in force, where the server has vLLM's /metrics."""

    def __init__(self, server: Server, session: aiohttp.ClientSession) -> None:
        self.switches: dict[str, Any] = {}
        self.kv_usage: list[tuple[float, float]] = []
        self.preemptions: int | None = None
        self.cache: dict[str, float] = {}
        self._url = server.route("/metrics")
        self._session = session
        self._before: dict[str, float] = {}

    async def watch(self, clock: Callable[[], float]) -> None:
        while True:
            await asyncio.sleep(_SCRAPE_EVERY)
            await self.scrape(clock())

    async def scrape(self, now: float) -> None:
        with contextlib.suppress(*_NETWORK_ERRORS):
            async with self._session.get(self._url, timeout=_CONTROL_TIMEOUT) as response:
                response.raise_for_status()
                self._read(await response.text(), now)

    def _read(self, text: str, now: float) -> None:
        all_lines = text.splitlines()

        @functools.cache
        def samples(name: str) -> list[Any]:
            # Parsing only these lines keeps the client off the server's cores.
            lines = "\n".join(line for line in all_lines if line.startswith(name))
            return [s for family in text_string_to_metric_families(lines) for s in family.samples]

        def total(name: str) -> float:
            return sum(sample.value for sample in samples(name))

        def gained(name: str) -> float:
            return total(name) - self._before.setdefault(name, total(name))

        if usage := samples("vllm:kv_cache_usage_perc"):
            self.kv_usage.append((now, max(sample.value for sample in usage)))
        if samples("vllm:num_preemptions_total"):
            self.preemptions = int(gained("vllm:num_preemptions_total"))
        hits, queries = (gained(f"vllm:prefix_cache_{kind}_total") for kind in ("hits", "queries"))
        evicted = gained("ascend_serving:evicted_tokens_total")
        if queries:
            self.cache["hit_rate"] = hits / queries
        if queries and samples("ascend_serving:pinned_tokens"):
            self.cache["evicted_tokens"] = evicted
            for name in ("pinned_tokens", "retained_tokens"):
                self.cache[name] = total(f"ascend_serving:{name}")
        for sample in samples("vllm:cache_config_info"):
            self.switches |= {
                "scheduler": "vllm",
                "prefix_caching": sample.labels.get("enable_prefix_caching"),
                "block_size": sample.labels.get("block_size"),
                "kv_blocks": sample.labels.get("num_gpu_blocks"),
            }
        for sample in samples("ascend_serving:launch_info"):
            self.switches |= sample.labels

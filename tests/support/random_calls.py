"""Calls of every kind, drawn from a seed, and what their clients saw."""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass, field

import httpx

TOO_LONG = "1 " * 3000
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


@dataclass
class Sent:
    id: str
    tenant: str
    path: str
    body: dict
    starts_after: float
    hangs_up_after: float | None
    status: int | None = None
    is_whole: bool = False
    events: list = field(default_factory=list)

    @property
    def has_failed(self):
        return any(event.get("error") for event in self.events)

    @property
    def usage(self):
        """Prompt and output tokens, from whichever API's `usage`. None if it had none."""
        seen = {}
        for event in self.events:
            parts = event, event.get("response"), event.get("message")
            seen |= next((p["usage"] for p in parts if isinstance(p, dict) and p.get("usage")), {})
        if not (seen and self.is_whole) or self.has_failed:
            return None
        if "prompt_tokens" in seen:
            return seen["prompt_tokens"], seen["completion_tokens"]
        # Anthropic counts these apart from the input.
        cached = sum(seen.get(f"cache_{kind}_input_tokens") or 0 for kind in ("read", "creation"))
        return seen["input_tokens"] + cached, seen["output_tokens"]

    async def send(self, client, key):
        await asyncio.sleep(self.starts_after)
        entered = asyncio.Event()

        async def trace(event, _):
            if event.endswith("send_request_body.complete"):
                entered.set()

        headers = {"x-api-key": key, "x-request-id": self.id}
        options = {"json": self.body, "headers": headers, "extensions": {"trace": trace}}
        reading = asyncio.create_task(self._read(client.stream("POST", self.path, **options)))
        await entered.wait()
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(reading, self.hangs_up_after)

    async def _read(self, request):
        async with request as reply:
            self.status = reply.status_code
            async for line in reply.aiter_lines():
                if (data := line.removeprefix("data: ")).startswith("{"):
                    self.events.append(json.loads(data))
            self.is_whole = True


def draw_call(rng, number, tenants):
    def sometimes(chance, value, otherwise=None):
        return value if rng.random() < chance else otherwise

    def text():
        shared = rng.choice(["", "The same start. " * 20])
        return sometimes(0.03, TOO_LONG, shared + "word " * rng.randint(1, 400))

    def said():
        return [{"role": "user", "content": text()}]

    id_, tokens, n = f"call{number:04}x", rng.choice([1, 5, 30, 90]), rng.choice([1, 1, 2, 5])
    stream, stop = rng.random() < 0.5, sometimes(0.3, [rng.choice(["filler", "an emul", "."])])
    options = {"max_tokens": tokens, "n": n, "stop": stop, "stream": stream}
    options["stream_options"] = sometimes(0.7 * stream, {"include_usage": True})
    beams = options | {"use_beam_search": True, "max_tokens": 3, "n": rng.randint(1, 3)}
    path, body = rng.choice([
        (COMPLETIONS, options | {"prompt": text()}),
        (COMPLETIONS, options | {"prompt": [text() for _ in range(rng.randint(2, 5))]}),
        (COMPLETIONS, beams | {"prompt": sometimes(0.3, [text(), text()], text())}),
        (CHAT, options | {"messages": said()}),
        (CHAT, beams | {"messages": said()}),
        (f"{CHAT}/batch", {"messages": [said(), said()], "max_tokens": tokens}),
        ("/invocations", options | {"prompt": text()}),
        ("/v1/responses", {
            "input": text(), "max_output_tokens": tokens, "stream": stream, "request_id": id_,
        }),
        ("/v1/messages", {
            "messages": said(), "max_tokens": tokens, "stream": stream, "stop_sequences": stop,
        }),
    ])  # fmt: skip
    body |= {"model": "m"} | sometimes(0.2, {"service_tier": "flex"}, {})
    body |= sometimes(0.03, {"temperature": -1}, {})
    hang_up = sometimes(0.3, rng.choice([0.001, 0.05, 0.2, 0.6]))
    return Sent(id_, rng.choice(tenants), path, body, rng.uniform(0, 4), hang_up)


async def send_all(url, calls, keys):
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=url, timeout=120, limits=limits) as client:
        await asyncio.gather(*(call.send(client, keys[call.tenant]) for call in calls))

"""Open-loop traffic from clients that also disconnect and read slowly. Every ending is counted."""

import asyncio
import json
import random
import time
from collections import Counter

import aiohttp

from ascend_serving.traces.trace import Trace

DISCONNECTING, SLOW = 0.1, 0.05
PATIENCE = 300
PROPER = ("whole", "disconnected", "429", "503")


async def soak(url: str, trace: Trace) -> Counter[str]:
    """How many requests ended in each way."""
    rng, started = random.Random(0), time.monotonic()
    async with aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=PATIENCE),
    ) as session:
        tasks = []
        for index, arrival in enumerate(trace.arrivals):
            await asyncio.sleep(started + arrival - time.monotonic())
            body = {
                "prompt": trace.prompt_tokens(index, 0),
                "max_tokens": int(trace.outputs[index]),
                "user": rng.choice(["a", "a", "b", f"visitor {index}"]),
                "prompt_cache_key": str(index % 50),
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
            draw = rng.random()
            leaves_after = rng.expovariate(1 / 3) if draw < DISCONNECTING else None
            pause = 0.5 * (draw > 1 - SLOW)
            tasks.append(asyncio.create_task(_client(session, body, leaves_after, pause)))
        return Counter(await asyncio.gather(*tasks))


async def _client(
    session: aiohttp.ClientSession, body: dict, leaves_after: float | None, pause: float
) -> str:
    try:
        return await asyncio.wait_for(_ask(session, body, pause), leaves_after)
    except asyncio.TimeoutError:
        return "hung" if leaves_after is None else "disconnected"
    except aiohttp.ClientError as error:
        return type(error).__name__


async def _ask(session: aiohttp.ClientSession, body: dict, pause: float) -> str:
    async with session.post("/v1/completions", json=body) as response:
        if not response.ok:
            proper = "Retry-After" in response.headers and "error" in await response.json()
            return str(response.status) if proper else f"bare {response.status}"
        events = []
        async for line in response.content:
            if line.strip():
                events.append(line.removeprefix(b"data:").strip())
                await asyncio.sleep(pause)
    if events[-1:] != [b"[DONE]"]:
        return "cut short"
    usage = json.loads(events[-2]).get("usage") or {}
    return "whole" if usage.get("completion_tokens") == body["max_tokens"] else "incomplete"

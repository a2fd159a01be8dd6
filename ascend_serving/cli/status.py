"""`ascend-serving status`: why requests wait, and which limit binds now."""

import argparse
import asyncio
import json
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ascend_serving.cli.replay import add_server_options
from ascend_serving.errors import UserError

_WATCH_EVERY = 1.0
MEANINGS = {
    "seats": "every seat is taken; raise --max-num-seqs or max_running_requests",
    "lora_slots": "every LoRA slot is in use; raise --max-loras",
    "kv_now": "the KV cache is full; give it more memory, or add a replica",
    "kv_future": "the free KV cache is kept for running answers; lower new_token_ratio",
    "sessions": "its session would evict others that are in use; set cache.host_gib",
    "batch_time": "one more request would make each step slower than tpot_ms; add a decode node",
    "prefill_requests": "a step holds prefill_max_requests prompts; raise it",
    "step_tokens": "each step is full; raise chunk_size, or add a replica",
    "step_time": "a longer step would miss the target; loosen the slo, or add a replica",
    "late": "it has missed its TTFT, and yields to those that can meet theirs; lower max_ttft_ms",
    "tenant_quota": "its tenant is at max_running; raise that",
    "shared_prefix": "another request is computing its prefix",
    "held": "prompts wait a moment, to share a step's fixed cost or for the decodes to get ahead",
    "encoder_cache": "other requests' images fill the encoder's cache; raise chunk_size",
    "input": "it waits for its grammar, its KV from elsewhere, or more input",
    "paused": "the operator has paused the engine",
    "background": "it is background work, and gets only what the others leave",
}


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ascend-serving status",
        description="Show why requests wait on a running server, and which limit binds now.",
    )
    add_server_options(parser, default_url="http://127.0.0.1:8000")
    parser.add_argument("--request", default="", metavar="ID", help="list only ids that hold ID")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--watch", action="store_true", help="refresh every second")
    output.add_argument("--json", action="store_true", help="print the server's JSON")
    options = parser.parse_args(argv)

    from ascend_serving.traces.replay import Server

    def fetch() -> Any:
        path = "/v1/ascend_serving/status?" + urlencode({"request_id": options.request})
        status = asyncio.run(Server(options.url, api_key=options.api_key).fetch(path))
        if not isinstance(status, dict) or "engines" not in status:
            raise UserError(f"{options.url} is not an ascend-serving server. Check --url.")
        return status

    def fetch_request() -> Any:
        status = fetch()
        if options.request and not any(engine["requests"] for engine in status["engines"]):
            raise UserError(
                f"There is no such request: none that waits has {options.request!r} in its id. It "
                "has started or ended, or it is another tenant's."
            )
        return status

    if options.json:
        print(json.dumps(fetch(), indent=2))
    elif options.watch:
        with Live(render(fetch_request()), auto_refresh=False) as live:
            while True:
                time.sleep(_WATCH_EVERY)
                live.update(render(fetch()), refresh=True)
    else:
        Console().print(render(fetch_request()))
    return 0


def render(status: dict[str, Any]) -> Group:
    notes = []
    if name := (status.get("launch") or {}).get("emulated"):
        notes.append(
            f"Emulated: no weights are loaded, and each step takes the time of the profile {name}."
        )
    if not status["engines"]:
        notes.append("It runs vLLM's scheduler, so there is no more to show.")
    if len(ranks := status["engines"]) > 1:
        notes.append(
            f"All {len(ranks)} ranks: {sum(rank['running'] for rank in ranks)} running, "
            f"{sum(sum(rank['waiting'].values()) for rank in ranks)} waiting, "
            f"{sum(sum(rank['rejected'].values()) for rank in ranks)} rejected."
        )
    engines = (part for pair in enumerate(status["engines"]) for part in _engine(*pair))
    return Group(*map(_text, notes), *engines)


def _engine(index: int, engine: dict[str, Any]) -> Iterator[RenderableType]:
    waiting = {reason: count for reason, count in engine["waiting"].items() if count}
    yield Text(
        f"Engine {index}: {engine['running']} running, {sum(waiting.values())} waiting, "
        f"{sum(engine['rejected'].values())} rejected, KV cache {engine['kv_usage']:.0%} full.\n"
        f"Steps take {engine['step_actual_s'] * 1e3:.0f} ms (predicted "
        f"{engine['step_predicted_s'] * 1e3:.0f}), "
        f"with chunks of {engine['chunk_tokens']:.0f} tokens."
    )
    if engine.get("overloaded"):
        yield Text(
            "Overloaded: more arrives than the device can compute, so waits may pass max_ttft_ms. "
            "Add a replica, or shed with max_wait_ms."
        )
    if fit := engine.get("sessions_fit"):
        short = engine["sessions_short_tokens"]
        yield Text(
            f"About {fit:,.0f} sessions fit in the KV cache, and {waiting.get('sessions', 0)} wait"
            + f" for {short:,} more tokens of it" * bool(short)
            + f". More memory would have saved {engine['recomputed_s']:,.0f} s of prefill so far."
        )
    limit = engine["limit"]
    yield _text(f"Limit now: {limit}: {MEANINGS.get(limit, '')}." if limit else "No limit binds.")
    yield from _table(
        ("waiting", "reason", "meaning"),
        [(count, reason, MEANINGS.get(reason, "")) for reason, count in waiting.items()],
    )
    yield from _table(
        ("request", "tenant", "prompt tokens", "waited s", "reason"),
        [
            (r["id"], r["tenant"], r["prompt_tokens"], f"{r['waited_s']:.1f}", r["reason"])
            for r in engine["requests"]
        ],
    )
    yield from _table(
        ("tenant", "met", "missed", "device s", "cache hits"),
        [
            (
                name,
                t["met"],
                t["missed"],
                f"{t['device_seconds']:.1f}",
                f"{t['cached_tokens'] / t['prompt_tokens']:.0%}",
            )
            for name, t in engine["tenants"].items()
            if t["prompt_tokens"]
        ],
    )


def _table(columns: tuple[str, ...], rows: list[tuple[Any, ...]]) -> Iterator[Table]:
    if rows:
        table = Table(*columns)
        for row in rows:
            table.add_row(*map(_text, row))
        yield table


def _text(value: Any) -> Text:
    """Clients choose ids and tenant names, so neither markup nor escape codes may take effect."""
    return Text("".join(c if c.isprintable() else "?" for c in str(value)))

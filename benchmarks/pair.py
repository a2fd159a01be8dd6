"""Does a real prefill node hand its KV to a real decode node, with our scheduler on both?

    python -m benchmarks.pair [--connector ExampleConnector|NixlConnector]

Both serve the test model on the CPU, on loopback. NixlConnector needs `pip install nixl`. Exits 1
unless the decode node fetches every prompt, and writes the greedy text that one node writes alone.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx

from benchmarks.real_server import COMMAND, free_port, service
from tests.support.deployments import SLO
from tests.support.models import real_model
from tests.support.serving import metric, wait_for

CONNECTORS = ("ExampleConnector", "NixlConnector")
BLOCK_SIZE = 32
PROMPTS = [
    f"The {animal} lives in {place}. " + "It rains all day. " * days + f"The {animal} lives in"
    for animal, place, days in [
        ("fox", "Lisbon", 10),
        ("owl", "Nairobi", 25),
        ("bear", "Oslo", 40),
        ("crab", "Lima", 60),
    ]
]
TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}


def node(role: str, connector: str, folder: Path) -> Any:
    transfer = {"kv_connector": connector, "kv_role": role, "kv_buffer_device": "cpu"}
    transfer["kv_connector_extra_config"] = {"shared_storage_path": str(folder)}
    line = [*COMMAND, "serve", real_model(), "--host", "127.0.0.1", "--dtype", "float32"]
    line += ["--max-model-len", 1024, "--kv-cache-memory-bytes", "128M"]
    line += ["--block-size", BLOCK_SIZE, "--no-enable-prefix-caching"]
    line += ["--kv-transfer-config", json.dumps(transfer), "--additional-config", json.dumps(SLO)]
    return service(
        lambda port: [*line, "--port", port],
        folder / f"{role}.log",
        VLLM_NIXL_SIDE_CHANNEL_HOST="127.0.0.1",
        VLLM_NIXL_SIDE_CHANNEL_PORT=str(free_port()),
        UCX_NET_DEVICES="lo",
    )


def complete(url: str, prompt: str, tokens: int = 16, handover: Any = None) -> Any:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0}
    body["kv_transfer_params"] = handover
    return httpx.post(f"{url}/v1/completions", json=body, timeout=120).raise_for_status().json()


def hands_over(connector: str) -> bool:
    folder = Path(tempfile.mkdtemp())
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        prefill, decode = pool.map(
            lambda role: stack.enter_context(node(role, connector, folder)).url,
            ("kv_producer", "kv_consumer"),
        )

        def through_both(prompt: str) -> Any:
            handover = complete(prefill, prompt, 1, TO_PREFILL).get("kv_transfer_params")
            return complete(decode, prompt, handover=handover)

        alone = [complete(prefill, prompt)["choices"][0]["text"] for prompt in PROMPTS]
        answers = list(pool.map(through_both, PROMPTS))
        fetched = metric(decode, "vllm:external_prefix_cache_hits_total")
        # The prefill node holds a prompt's blocks until it hears that they were read.
        wait_for(lambda: metric(prefill, "vllm:kv_cache_usage_perc") == 0, seconds=20)

    texts = [answer["choices"][0]["text"] for answer in answers]
    same = sum(ours == theirs for ours, theirs in zip(texts, alone, strict=True))
    tokens = sum(answer["usage"]["prompt_tokens"] for answer in answers)
    print(f"{connector}: the decode node fetched {fetched:.0f} of {tokens} prompt tokens.")
    print(f"{same} of {len(PROMPTS)} answers are those of one node alone, such as {texts[0]!r}.")
    return same == len(PROMPTS) and fetched >= tokens - len(PROMPTS) * BLOCK_SIZE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--connector", choices=CONNECTORS, help="default: each in turn")
    chosen = parser.parse_args().connector
    results = [hands_over(connector) for connector in ([chosen] if chosen else CONNECTORS)]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())

"""Does `replay` against an emulated server agree with `simulate`?

    python -m benchmarks.emulation [--profile P] [--rate R] [--requests N]

Exits 1 if a median TTFT or TPOT differs by over 10%. The server and the client need a core each.

A replayed TTFT is longer, since the simulation leaves out the client and the HTTP server.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.real_server import COMMAND, command, service
from tests.support.models import real_model, write_config

TOLERANCE = 0.10
OURS = {"enabled": True, "chunked_prefill_enabled": True, "constraints": "engine"}
OURS |= {"slo": {"ttft_ms": 2000, "tpot_ms": 50}}
SCHEDULERS = {
    "vllm": [],
    "ours": ["--additional-config", json.dumps({"ascend_scheduler_config": OURS})],
}


def replay_emulated(model: Path, profile: Any, flags: list[Any], traffic: list[Any]) -> Any:
    """`model` is a folder with only a config, and the log goes there."""
    line = [*COMMAND, "serve", model, "--tokenizer", real_model(), "--emulate", profile, *flags]
    with service(lambda port: [*line, "--host", "127.0.0.1", "--port", port], model / "log") as up:
        return command("replay", *traffic, "--url", up.url, "--json")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--profile", default="8b-910b")
    parser.add_argument("--rate", default="3")
    parser.add_argument("--requests", default="120")
    options = parser.parse_args()
    traffic = ["synthetic", "--rate", options.rate, "--requests", options.requests]
    model = Path(write_config(Path(tempfile.mkdtemp()), vocab_size=49152))
    worst = 0.0
    for scheduler, flags in SCHEDULERS.items():
        replayed = replay_emulated(model, options.profile, flags, traffic)
        simulated = command("simulate", *traffic, "--profile", options.profile, "--json", *flags)
        if replayed["completed"] < replayed["requests"]:
            sys.exit(f"Some requests failed: {replayed['error_messages']}")
        for name in ("ttft_ms", "tpot_ms"):
            real, virtual = replayed[name]["p50"], simulated[name]["p50"]
            worst = max(worst, abs(real / virtual - 1))
            print(
                f"{scheduler:5} median {name}: replayed {real:.1f}, simulated {virtual:.1f}, "
                f"{real / virtual - 1:+.1%}"
            )
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())

"""Start the real server on loopback for a benchmark, and run our commands against it."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from tests.support.models import REAL_MODEL, real_model

MODEL = REAL_MODEL
COMMAND = [sys.executable, "-m", "ascend_serving"]
START_LIMIT = 300
os.environ.update(ASCEND_SERVING_DEVICE="cpu", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")


@dataclass(frozen=True)
class Service:
    url: str
    process: psutil.Process

    @property
    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    @property
    def resident_gib(self) -> float:
        return sum(member.memory_info().rss for member in self.family) / 2**30


def command(*words: Any) -> Any:
    done = subprocess.run([*COMMAND, *map(str, words)], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout) if "--json" in words else None


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def service(
    line: Callable[[int], list[Any]], log: Path, probe: str = "/health", **variables: str
) -> Iterator[Service]:
    """`line` gives the command for a port."""
    port, started = free_port(), time.monotonic()
    url, words = f"http://127.0.0.1:{port}", list(map(str, line(port)))
    with (
        log.open("w") as file,
        subprocess.Popen(words, stdout=file, stderr=file, env=os.environ | variables) as process,
    ):
        try:
            while not is_up(url + probe):
                if process.poll() is not None or time.monotonic() - started > START_LIMIT:
                    sys.exit(f"{log.stem} did not start. See {log}.")
                time.sleep(0.25)
            print(f"  {log.stem} is ready after {time.monotonic() - started:.0f} s", flush=True)
            yield Service(url, psutil.Process(process.pid))
        finally:
            process.terminate()


def server(
    flags: list[str], log: Path, **variables: str
) -> contextlib.AbstractContextManager[Service]:
    line = [*COMMAND, "serve", real_model(), "--served-model-name", MODEL]
    line += ["--host", "127.0.0.1", *flags]
    return service(lambda port: [*line, "--port", port], log, **variables)


def is_up(url: str) -> bool:
    try:
        with urllib.request.urlopen(url, timeout=5):
            return True
    except OSError:
        return False

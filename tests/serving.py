"""Start a real server on loopback, and stop it."""

import contextlib
import signal
import socket
import subprocess
import time

import httpx


@contextlib.contextmanager
def serving(command, log, **options):
    with started(command, log, **options) as (url, _):
        yield url


@contextlib.contextmanager
def started(command, log, **options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    line = [*command, "--host", "127.0.0.1", "--port", str(port), "--kv-cache-memory-bytes", "256M"]
    with (
        log.open("w") as file,
        subprocess.Popen(line, stdout=file, stderr=file, **options) as server,
    ):

        def ready():
            assert server.poll() is None, log.read_text()[-4000:]
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"{url}/health").is_success

        try:
            wait_for(ready, seconds=300)
            yield url, server
        finally:
            server.send_signal(signal.SIGINT)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)


def metric(url, name):
    lines = httpx.get(f"{url}/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

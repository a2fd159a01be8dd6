"""Start a real server on loopback, and stop it."""

import contextlib
import signal
import socket
import subprocess
import time

import httpx

from tests.support.models import real_model, write_config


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


def write_tiny_model(folder):
    """Random weights behind the real model's tokenizer: every route works, and a step is quick."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(real_model())
    tokenizer.save_pretrained(folder)
    write_config(folder, "Llama", vocab_size=len(tokenizer), hidden_size=64, num_hidden_layers=1)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    return str(folder)

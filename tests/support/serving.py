"""Start a real server on loopback, and stop it."""

import contextlib
import signal
import socket
import subprocess
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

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


def vllm_has(flag):
    """Whether `vllm serve` takes this flag, found without the cost of building its parser."""
    package = Path(find_spec("vllm").origin).parent
    files = [package / "engine/arg_utils.py", *package.glob("entrypoints/*/cli_args.py")]
    return any(f"    {flag}:" in file.read_text() for file in files)


def mount(folder, **files):
    """Put files in a folder as Kubernetes does: in a new place, then by swapping one link."""
    place = Path(tempfile.mkdtemp(dir=folder, prefix="..", suffix="_data"))
    for name, text in files.items():
        (place / f"{name}.yaml").write_text(text)
    (folder / "..new").symlink_to(place.name)
    (folder / "..new").replace(folder / "..data")
    for link in (folder / f"{name}.yaml" for name in files):
        if not link.is_symlink():
            link.symlink_to(f"..data/{link.name}")


def scrape(url, key="operator"):
    return httpx.get(f"{url}/metrics", headers={"x-api-key": key}, timeout=120).text


def metric(url, name, key="operator"):
    lines = scrape(url, key).splitlines()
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

"""Each way to launch, and each way to install, as real processes."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import httpx
import pytest

from tests.support.launch_lines import CHUNKING, S, line
from tests.support.models import REAL_MODEL
from tests.support.serving import serving

pytestmark = pytest.mark.slow

BIN = Path(sys.executable).parent
WAYS = {
    "serve": [BIN / "ascend-serving", "serve"],
    "check": [BIN / "ascend-serving", "check"],
    "vllm serve": [BIN / "vllm", "serve"],
    "api_server": [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model"],
}


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def assert_serves_through_our_scheduler(url):
    body = {"prompt": "1, 2, 3, 4,", "max_tokens": 2, "temperature": 0}
    assert (
        "5"
        in httpx.post(f"{url}/v1/completions", json=body, timeout=60).json()["choices"][0]["text"]
    )
    assert httpx.get(f"{url}/v1/ascend_serving/steps").json()["steps"]


@pytest.mark.parametrize("way", WAYS)
def test_a_refusal_exits_2_with_no_traceback(way, qwen):
    loopback = "--host 127.0.0.1 --port 0 --enable-prefix-caching"
    done = run(*WAYS[way], qwen, *line({S: CHUNKING}, 4096, 5000, loopback))
    assert done.returncode == 2
    assert "4864 or 5120" in done.stderr and "Prefix caching" in done.stderr
    assert "Traceback" not in done.stdout + done.stderr


def test_too_small_a_cache_names_the_flags_with_no_traceback():
    flags = "--host 127.0.0.1 --port 0 --kv-cache-memory-bytes 5M"
    done = run(*WAYS["serve"], REAL_MODEL, *line("@demo", 512), *flags.split())
    log = done.stdout + done.stderr
    assert done.returncode == 1
    assert "maximum model length is" in log and "raise --kv-cache-memory-bytes" in log
    assert "Traceback" not in log


def test_check_prints_only_json(qwen):
    done = run(*WAYS["check"], qwen, "--device", "npu", "--json", *line("@demo", 4000))
    assert (done.returncode, json.loads(done.stdout)["max_num_batched_tokens"]) == (0, 4096)


def test_doctor():
    done = run(BIN / "ascend-serving", "doctor", "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["problems"], len(found["ops"])) == (0, [], 4)
    assert all(op["self_check"] == "passed" and op["vendor_us"] > 0 for op in found["ops"].values())


def install(source, folder):
    """Into its own environment, which borrows this one's dependencies but not its checkout."""
    run(sys.executable, "-m", "venv", "--without-pip", folder, check=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "ascend_serving" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    run(
        BIN / "uv",
        "pip",
        "install",
        "--no-deps",
        "--python",
        folder / "bin/python",
        source,
        check=True,
    )
    assert (packages / "ascend_serving/configs/profiles/8b-910b.yaml").is_file()
    return folder / "bin/python"


@pytest.fixture
def checkout(pytestconfig, tmp_path):
    """A copy, since a build leaves files behind."""
    skipped = shutil.ignore_patterns(".*", "build", "results", "*.egg-info", "__pycache__")
    return shutil.copytree(
        pytestconfig.rootpath, tmp_path / "source", symlinks=True, ignore=skipped
    )


def test_the_wheel_serves_through_vllm_serve(checkout, tmp_path):
    run(BIN / "uv", "build", "--out-dir", tmp_path, checkout, check=True)
    python = install(next(tmp_path.glob("*.whl")), tmp_path / "env")
    command = [python, BIN / "vllm", "serve", REAL_MODEL, *line("@demo", 512)]
    with serving(command, tmp_path / "log", cwd=tmp_path) as url:
        assert_serves_through_our_scheduler(url)


def test_a_git_url_serves_through_the_api_server_module(checkout, tmp_path):
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *words, check=True)
    python = install(f"git+file://{checkout}", tmp_path / "env")
    command = [python, *WAYS["api_server"][1:], REAL_MODEL, *line("@demo", 512)]
    with serving(command, tmp_path / "log", cwd=tmp_path) as url:
        assert_serves_through_our_scheduler(url)

"""Each way to launch, and each way to install, as real processes."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import httpx
import pytest

from tests.support.launch_lines import CHUNKING, S, line
from tests.support.models import real_model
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


@pytest.mark.parametrize("way", ["serve", "vllm serve", "api_server"])
def test_a_refusal_exits_2_with_no_traceback(way, qwen):
    loopback = "--host 127.0.0.1 --port 0 --enable-prefix-caching"
    done = run(*WAYS[way], qwen, *line({S: CHUNKING}, 4096, 5000, loopback))
    assert done.returncode == 2
    assert "4864 or 5120" in done.stderr and "Prefix caching" in done.stderr
    assert "Traceback" not in done.stdout + done.stderr


def test_check_prints_only_json(qwen):
    done = run(*WAYS["check"], qwen, "--device", "npu", "--json", *line("@demo", 4000))
    assert (done.returncode, json.loads(done.stdout)["max_num_batched_tokens"]) == (0, 4096)


@pytest.mark.each_vllm
def test_doctor():
    done = run(BIN / "ascend-serving", "doctor", "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["problems"], len(found["ops"])) == (0, [], 4)
    assert found["vllm_check"]["passed"] and "cpu" in found["vllm_check"]["changed"]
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


@pytest.fixture(scope="module")
def checkout(pytestconfig, tmp_path_factory):
    """A copy, since a build leaves files behind."""
    skipped = shutil.ignore_patterns(".*", "build", "results", "*.egg-info", "__pycache__")
    folder = tmp_path_factory.mktemp("checkout") / "source"
    return shutil.copytree(pytestconfig.rootpath, folder, symlinks=True, ignore=skipped)


@pytest.fixture(scope="module")
def wheel(checkout):
    run(BIN / "uv", "build", "--out-dir", checkout.parent, checkout, check=True)
    return next(checkout.parent.glob("*.whl"))


@pytest.mark.each_vllm
def test_installing_leaves_vllm_and_torch_in_place(wheel):
    done = run(BIN / "uv", "pip", "install", "--dry-run", "--python", sys.executable, wheel)
    assert set(re.findall(r"^ [-+] ([\w-]+)", done.stderr, re.MULTILINE)) == {"ascend-serving"}


def test_the_wheel_serves_through_vllm_serve(wheel, tmp_path):
    python = install(wheel, tmp_path / "env")
    command = [python, BIN / "vllm", "serve", real_model(), *line("@demo", 512)]
    with serving(command, tmp_path / "log", cwd=tmp_path) as url:
        assert_serves_through_our_scheduler(url)


def test_from_a_git_url_too_small_a_cache_names_the_flags_with_no_traceback(checkout, tmp_path):
    """That message is the engine's, so the plugin has loaded in both processes."""
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *words, check=True)
    python = install(f"git+file://{checkout}", tmp_path / "env")
    flags = "--host 127.0.0.1 --port 0 --kv-cache-memory-bytes 5M"
    command = [python, "-m", "ascend_serving", "serve", real_model()]
    done = run(*command, *line("@demo", 512, flags=flags), cwd=tmp_path)
    log = done.stdout + done.stderr
    assert done.returncode == 1
    assert "maximum model length is" in log and "raise --kv-cache-memory-bytes" in log
    assert "Traceback" not in log

"""The containers' entry script: its launch line, and its life as a real process."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import openai
import psutil
import pytest

from ascend_serving.container import command as container_command
from ascend_serving.container.command import find_model, serve_line
from ascend_serving.engine.compat.versions import TESTED
from ascend_serving.errors import UserError
from tests.support.clients import http
from tests.support.models import real_model
from tests.support.serving import started, wait_for

ENTRY = str(Path(__file__).parents[2] / "scripts/entrypoint")
CONFIG = json.dumps(
    {"ascend_scheduler_config": {"enabled": True, "policy": "wfq", "tenants": {'it\'s "a" $b': {}}}}
)


def value(words, flag):
    return words[words.index(flag) + 1]


def test_flags_beat_variables_and_json_stays_whole(qwen):
    variables = {
        "MODEL_PATH": qwen,
        "ADDITIONAL_CONFIG": CONFIG,
        "PORT": "1",
        "SERVE_ARGS": "-x 'a b'",
    }
    words = serve_line(["--port=2"], variables).words
    assert (words[0], value(words, "--additional-config"), value(words, "-x")) == (
        qwen,
        CONFIG,
        "a b",
    )
    assert [word for word in words if "--port" in word] == ["--port=2"]
    assert value(serve_line([qwen], {}).words, "--port") == "8080"


@pytest.mark.parametrize(
    ("flags", "variables", "size"),
    [
        ("", {}, "8"),
        ("", {"ASCEND_RT_VISIBLE_DEVICES": "2,3"}, "2"),
        ("", {"ASCEND_SERVING_DEVICE": "cpu"}, "1"),
        ("", {"TENSOR_PARALLEL_SIZE": "1"}, "1"),
        ("--tensor-parallel-size 3", {}, "3"),
        ("-dp 2 -dpa head -dpp 9 -cc.mode=0 -O3", {}, "4"),
        ("-pp 2 -pcp 2", {}, "2"),
        ("-dp 4 --data-parallel-size-local 2", {}, "4"),
        ("-dp=4 -dpl=1 -dpr 3 --headless", {}, "8"),
        ("-dp 16 --data_parallel_rank 0", {"ASCEND_RT_VISIBLE_DEVICES": "4,5"}, "2"),
        ("--nnodes 2 -pp 2", {}, "8"),
        ("-n 2 -r 1", {}, "16"),
        ("--nnodes 4 -dp 2 -dpl 1", {}, "16"),
        ("-dp 4 -dpl 0 --tensor-parallel-size 2", {}, "2"),
    ],
)
def test_the_visible_cards_set_the_parallel_size(flags, variables, size, tmp_path, monkeypatch):
    for name in (*range(8), "_manager"):
        (tmp_path / f"davinci{name}").touch()
    monkeypatch.setattr(container_command, "DEVICE_FILES", tmp_path)
    words = serve_line(["model", *flags.split()], variables).words
    assert value(words, "--tensor-parallel-size") == size


def test_a_config_file_keeps_its_address_and_its_time_to_finish(tmp_path):
    config = tmp_path / "serve.yaml"
    config.write_text("host: 127.0.0.1\nshutdown_timeout: 300\nadditional-config: {a: 1}")
    flags = ["model", "--config", str(config)]
    line = serve_line(flags, {})
    assert (line.words, line.drain) == (["model", "--port", "8080", *flags[1:]], 300)
    assert serve_line([*flags, "--shutdown-timeout", "0"], {}).drain == 0


def test_a_node_with_no_rank_must_be_told_the_tensor_size():
    with pytest.raises(UserError, match="--tensor-parallel-size of the other nodes"):
        serve_line(["model", "-dp", "4", "-dpl", "0"], {})


def test_the_model_is_found_below_the_mount_unless_there_are_several(tmp_path):
    with pytest.raises(UserError, match="no config"):
        find_model(tmp_path)
    for name in ("a", "b"):
        (tmp_path / name / "1").mkdir(parents=True)
        (tmp_path / name / "1/config.json").touch()
    assert find_model(tmp_path / "a") == tmp_path / "a/1"
    with pytest.raises(UserError, match="several models"):
        find_model(tmp_path)


def test_canns_scripts_load_as_in_the_vendors_image_and_see_none_of_our_flags(tmp_path):
    folders = ("ascend-toolkit", "cann-9.1.0/share/info/ascendnpu-ir/bin", "nnal/atb")
    for folder in folders:
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "set_env.sh").write_text(f'export LOADED="$LOADED""{folder}($*) "')
    (tmp_path / "python3").write_text('#!/bin/sh\necho "$LOADED$*"')
    (tmp_path / "python3").chmod(0o755)
    variables = {"ASCEND_ROOT": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    printed = subprocess.check_output([ENTRY, "--port=2"], env=variables, text=True)
    loaded = "{}() {}() {}(--cxx_abi=1)".format(*folders)
    assert printed == f"{loaded} -m ascend_serving.container --port=2\n"


def test_the_images_start_from_the_newest_tested_version():
    root = Path(__file__).parents[2]
    pins = root.glob("scripts/requirements-npu-*.txt")
    newest = {"cuda": TESTED[-1], "ascend": max(file.stem.split("-")[-1] for file in pins)}
    for device, release in newest.items():
        assert f"\nARG TAG=v{release}." in (root / f"deploy/{device}.Dockerfile").read_text()


@pytest.fixture
def environment(tmp_path):
    (tmp_path / "cann/nnal/atb").mkdir(parents=True)
    (tmp_path / "cann/nnal/atb/set_env.sh").write_text('export SERVED_MODEL_NAME="sourced$UNSET"')
    return os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "MODEL_PATH": real_model(),
        "ASCEND_ROOT": str(tmp_path / "cann"),
        "NPU_STATUS_FILE_PATH": str(tmp_path / "npu.yaml"),
        "ASCEND_SERVING_HANG_SECONDS": "3",
        "ADDITIONAL_CONFIG": CONFIG,
        "MAX_MODEL_LEN": "512",
        "LINGER_SECONDS": "2",
        "SERVE_ARGS": "--shutdown-timeout 200",
    }


def stream(url, tokens):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=60)
    return client.completions.create(
        model="sourced",
        prompt="One",
        max_tokens=tokens,
        stream=True,
        extra_body={"ignore_eos": True},
    )


def engine_of(family):
    return next(member for member in family if "EngineCor" in member.name())


def assert_gone(family):
    wait_for(lambda: not any(m.is_running() and m.status() != "zombie" for m in family), seconds=5)


@pytest.mark.slow
def test_health_tells_the_truth_and_sigterm_drains(environment, tmp_path):
    with started([ENTRY, "--emulate", "8b-910b"], tmp_path / "log", env=environment) as (
        url,
        entry,
    ):
        family = psutil.Process(entry.pid).children(recursive=True)
        assert http.get(f"{url}/health").json() == {"health": "true"}
        status = http.get(f"{url}/v1/ascend_serving/status").json()
        assert 'it\'s "a" $b' in status["engines"][0]["tenants"]

        card = {"name": "davinci0", "health": False, "errLevel": "L3"}
        (tmp_path / "npu.yaml").write_text(
            json.dumps({"resources": [{"type": "NPU", "status": [card]}]})
        )
        faulty = http.get(f"{url}/health")
        assert (faulty.status_code, "davinci0" in faulty.text) == (503, True)
        (tmp_path / "npu.yaml").unlink()

        engine_of(family).suspend()
        wait_for(lambda: http.get(f"{url}/health").status_code == 503)
        engine_of(family).resume()
        wait_for(lambda: http.get(f"{url}/health").is_success)

        entry.send_signal(signal.SIGTERM)
        time.sleep(1)
        parts = list(stream(url, 200))  # starts after the signal, and outlasts the lingering
        assert parts[-1].choices[0].finish_reason == "length"
        assert entry.wait(60) == 0
    assert "draining in-flight requests" in (tmp_path / "log").read_text()
    assert_gone(family)


@pytest.mark.slow
def test_a_refused_line_stops_the_container_before_it_loads(environment):
    flags = ["--host", "127.0.0.1", "--port", "0", "--max-num-batched-tokens", "256"]
    done = subprocess.run(
        [ENTRY, *flags], env=environment, capture_output=True, text=True, timeout=200
    )
    assert (done.returncode, "could never run" in done.stderr) == (2, True)
    assert "Loading" not in done.stdout and "Traceback" not in done.stderr

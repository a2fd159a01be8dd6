"""What a reload takes from a launch file, and when a file counts as changed."""

import asyncio
import os
import signal

import msgspec
import pytest

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.launch import resolve
from ascend_serving.config.launch_file import FromFile
from ascend_serving.config.launch_line import LaunchLine, Model
from ascend_serving.config.reload import plan_reload, read_again
from ascend_serving.ops.device import Device
from ascend_serving.scheduler.settings import Settings
from ascend_serving.server import watcher
from tests.support.launch_lines import CHUNKING, S, T
from tests.support.serving import mount

SLO = {"ttft_ms": 2000, "tpot_ms": 50}
START = CHUNKING | {"constraints": "engine", "slo": SLO, "tenants": {"a": {}}}


def reload(config, start=None):
    line = LaunchLine(Model("m", "Qwen2", 4096), Device.NPU, start or {S: START}, 2048, 256)
    return resolve(line), plan_reload(line, resolve(line), config)


def test_targets_tenants_and_limits_are_those_of_a_fresh_start_and_reach_the_engine_whole():
    changed = START | {
        "slo": SLO | {"tpot_ms": 80},
        "policy": "wfq",
        "overload": {"max_wait_ms": 5},
        "admission": {"max_running_requests": 3},
        "tenants": {"b": {"weight": 2, "slo": SLO, "background": True, "tokens_per_minute": 9}},
    }
    _, done = reload({T: {S: changed}})
    fresh, _ = reload({S: changed}, start={S: changed})
    assert (done.launch.policy, done.need_restart) == (fresh.policy, [])
    sent = msgspec.msgpack.decode(msgspec.msgpack.encode(msgspec.to_builtins(fresh.policy)))
    assert msgspec.convert(sent, Settings) == fresh.policy


@pytest.mark.parametrize(
    ("keys", "others", "named"),
    [
        ({"chunk_size": 512}, {}, f"{S}.chunk_size"),
        ({"chunked_prefill_enabled": False}, {}, f"{S}.chunked_prefill_enabled"),
        ({"cache": {"eviction": "lru"}}, {}, f"{S}.cache.eviction"),
        ({}, {T: {"enabled": True}}, f"{T}.enabled"),
        ({}, {"enable_cpu_binding": True}, "enable_cpu_binding"),
    ],
)
def test_a_key_that_needs_a_restart_is_named_and_the_others_apply(keys, others, named):
    running, done = reload({S: START | keys | {"slo": SLO | {"tpot_ms": 80}}} | others)
    assert named in done.need_restart and done.launch.policy.target.tpot == 0.08
    assert done.launch.cache == running.cache and done.launch.graph == running.graph
    assert done.launch.policy.step_tokens == running.policy.step_tokens


def test_switching_the_scheduler_off_changes_nothing():
    running, done = reload({})
    assert done.launch == running and f"{S}.enabled" in done.need_restart


def test_a_partitions_shares_need_a_restart():
    start = START | {"cache": {"eviction": "partition"}}
    _, done = reload({S: start | {"tenants": {"a": {}, "b": {}}}}, start={S: start})
    assert done.need_restart == ["the tenants' kv_share"] and "b" in done.launch.policy.tenants


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"slo": {"ttft_ms": 5}}, "tpot_ms is missing"),
        ({"priority_order": "higher_first"}, "priority_order needs a restart"),
    ],
)
def test_a_file_that_cannot_apply_is_refused_whole(keys, cause):
    with pytest.raises(LaunchError, match=cause):
        reload({S: START | keys})


def test_only_new_warnings_are_given():
    start = {S: START | {"num_scheduler_steps": 2}}
    _, done = reload({S: start[S] | {"tenants": {"a": {"weight": 2}}}}, start)
    assert len(done.warnings) == 1 and "weight" in done.warnings[0]


def test_vllms_config_file_holds_our_keys_among_its_flags(tmp_path):
    file = FromFile({}, tmp_path / "vllm.yaml", "additional-config")
    file.path.write_text(f"port: 1\nadditional-config: {{{S}: {{enabled: true}}}}")
    assert read_again(file) == ({S: {"enabled": True}}, {"port": 1})
    file.path.write_text("port: 1")
    with pytest.raises(LaunchError, match="must hold additional-config"):
        read_again(file)


def test_a_file_is_read_once_it_is_whole_and_on_sighup(tmp_path, monkeypatch):
    monkeypatch.setattr(watcher, "POLL_SECONDS", 0.01)
    path, version_of, texts = tmp_path / "keys.yaml", watcher._version_of, []
    unwritten = []

    def look_while_someone_writes(path):
        if unwritten:
            with path.open("a") as file:
                file.write(unwritten.pop(0))
        return version_of(path)

    async def load():
        if not path.exists():
            raise LaunchError("It is gone.")
        texts.append(path.read_text())
        return len(texts) > 1

    async def run():
        reports = asyncio.Queue()
        _running = watcher.Watcher([watcher.Watched(path, load)], reports.put_nowait)
        while not texts:
            await asyncio.sleep(0)
        for change, is_good in (
            (lambda: mount(tmp_path, keys="two"), True),
            (lambda: unwritten.extend(" more"), True),
            (lambda: os.kill(os.getpid(), signal.SIGHUP), True),
            (path.unlink, False),
            (lambda: mount(tmp_path, keys="back"), True),
        ):
            change()
            assert await asyncio.wait_for(reports.get(), 30) is is_good

    monkeypatch.setattr(watcher, "_version_of", look_while_someone_writes)
    mount(tmp_path, keys="one")
    asyncio.run(run())
    assert texts == ["one", "two", "two more", "two more", "back"]

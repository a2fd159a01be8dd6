"""What a reload takes from a launch file, and when a file counts as changed."""

import asyncio
import contextlib
import logging
import os
import signal
import time
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest
import yaml
from starlette.datastructures import Headers

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.launch.line import LaunchLine, Model
from ascend_serving.config.launch.reload import plan_reload, read_again
from ascend_serving.config.launch.resolve import resolve
from ascend_serving.config.sources.files import FromFile, read_additional_config
from ascend_serving.engine.launch.resolved import attach, policy_of
from ascend_serving.ops.device import Device
from ascend_serving.scheduler.settings import Settings
from ascend_serving.server.auth.access import Access
from ascend_serving.server.auth.audience import Audience
from ascend_serving.server.failures import Failure
from ascend_serving.server.lifecycle import watcher
from ascend_serving.server.lifecycle.reload import Reloader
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


def test_vllms_config_file_holds_our_keys_among_its_flags(tmp_path):
    file = FromFile({}, tmp_path / "vllm.yaml", "additional-config")
    text = f"port: 1\nadditional-config: {{{S}: {{enabled: true}}}}"
    assert read_again(file, text.encode()) == ({S: {"enabled": True}}, {"port": 1})
    with pytest.raises(LaunchError, match="must hold additional-config"):
        read_again(file, b"port: 1")


KEYS = "gold: sk-gold-1\nlim: sk-lim-2\n"
LAUNCH = yaml.safe_dump({S: START | {"tenants": {"lim": {"tokens_per_minute": 600}}}})


class Running(logging.Handler):
    """A server's reloader, with its files and its log, and no engine."""

    def __init__(self, folder):
        super().__init__()
        self.keys, self.launch, self._said = folder / "keys.yaml", folder / "launch.yaml", []
        mount(folder, keys=KEYS, launch=LAUNCH)

    def emit(self, record):
        self._said.append(record.getMessage())

    async def __aenter__(self):
        config = read_additional_config(f"@{self.launch}")
        line = LaunchLine(Model("m", "Qwen2", 4096), Device.NPU, config, 2048, 256)
        line = replace(line, key_tenants=("gold", "lim"))
        self._config = SimpleNamespace(scheduler_config=SimpleNamespace())
        attach(self._config, resolve(line), {}, line)
        self._access = Access([])
        client = SimpleNamespace(
            vllm_config=self._config, engine_core=SimpleNamespace(core_engines=[])
        )
        self._reloader = Reloader(client, self._access)
        watcher.logger.addHandler(self)
        os.kill(os.getpid(), signal.SIGHUP)
        for file in (self.keys, self.launch):
            await self.says(f"{file}: nothing changes")
        return self

    async def __aexit__(self, *_):
        watcher.logger.removeHandler(self)

    async def says(self, words):
        deadline = time.monotonic() + 10
        while not (lines := [line for line in self._said if words in line]):
            assert time.monotonic() < deadline, self._said
            await asyncio.sleep(0.01)
        self._said.remove(lines[0])

    def valid(self, *more):
        tenants = []
        for key in ("sk-gold-1", "sk-lim-2", "", *more):
            with contextlib.suppress(Failure):
                tenants += [self._access.admit(Headers({"x-api-key": key}), Audience.TENANT).tenant]
        return tenants

    @property
    def limit(self):
        return policy_of(self._config).tenant("lim").tokens_per_minute


@pytest.fixture
def running(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, watcher.logger.name)
    monkeypatch.setattr(watcher, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(watcher, "PATIENCE_SECONDS", 0.2)
    monkeypatch.setenv("ASCEND_SERVING_API_KEYS_FILE", str(tmp_path / "keys.yaml"))

    def run(scenario):
        async def beside_a_server():
            async with Running(tmp_path) as server:
                await scenario(server)

        asyncio.run(beside_a_server())

    return run


def test_a_file_that_is_still_open_for_writing_is_not_taken(running):
    async def scenario(server):
        with server.keys.open("a") as keys, server.launch.open("w") as launch:
            print("new: sk-n", end="", file=keys, flush=True)
            print(LAUNCH[: LAUNCH.index("  tenants:")], end="", file=launch, flush=True)
            for _ in range(2):
                await server.says("still being written")
            assert (server.valid("sk-n"), server.limit) == (["gold", "lim"], 600)
            print("ew-3", file=keys)
            launch.write(LAUNCH[LAUNCH.index("  tenants:") :].replace("600", "900"))
        await server.says("new gains 1 key")
        await server.says("tenants.lim.tokens_per_minute goes from 600 to 900")
        assert (server.valid("sk-n", "sk-new-3"), server.limit) == (["gold", "lim", "new"], 900)

    running(scenario)


def test_a_file_that_stops_within_a_line_is_not_taken(running):
    async def scenario(server):
        server.keys.write_text(KEYS[:-4])
        server.launch.write_text(LAUNCH[:-2])
        for _ in range(2):
            await server.says("seems cut off")
        assert (server.valid("sk-li"), server.limit) == (["gold"], 600)
        server.keys.write_text(KEYS + "new: sk-")
        await server.says("the key looks cut off")
        assert server.valid("sk-") == ["gold"]
        server.keys.write_text(KEYS.rstrip())
        await server.says("lim gains 1 key")

    running(scenario)


@pytest.mark.parametrize(
    ("data", "left"),
    [
        (b"# gold: sk-gold-1\n# lim: sk-lim-2\n", []),
        (b"", []),
        (b"gold: sk-gold-1\nnonsense\nnew: sk-new-3\n", ["gold"]),
        (b"gold: sk-gold-1\n// old: sk-0, lim: sk-lim-2\n", ["gold"]),
        (b"# caf\xe9\ngold: sk-gold-1\n", ["gold"]),
        ("gold: sk-gold-1\n".encode("utf-16"), []),
        (b"gold: sk-gold-1\n" + b"#" * (1 << 20), []),
    ],
    ids=["commented", "empty", "a bad line", "another comment", "latin-1", "utf-16", "too large"],
)
def test_a_key_is_revoked_whatever_else_is_wrong_with_the_file(running, data, left):
    async def scenario(server):
        server.keys.write_bytes(data)
        await server.says("lim loses 1 key")
        assert server.valid("sk-new-3") == left

    running(scenario)


def test_a_file_that_has_gone_changes_nothing_until_it_is_back(running):
    async def scenario(server):
        server.keys.unlink()
        await server.says("Put it back")
        assert server.valid() == ["gold", "lim"]
        mount(server.keys.parent, keys="gold: sk-gold-1", launch=LAUNCH)
        await server.says("lim loses 1 key")

    running(scenario)


@pytest.mark.parametrize("file", ["keys", "launch"])
def test_a_name_retyped_in_either_file_gets_the_warning_of_a_start(running, file):
    async def scenario(server):
        path = getattr(server, file)
        for _ in range(2):
            path.write_text(path.read_text().replace("lim:", "Lim:"))
            await server.says("letter case counts")
            path.write_text(path.read_text().replace("Lim:", "lim:"))
            await server.says("lim gains" if file == "keys" else "tenants.lim goes from null")

    running(scenario)


def test_the_log_names_a_section_that_has_gone(running):
    async def scenario(server):
        server.launch.write_text(LAUNCH[: LAUNCH.index("  tenants:")])
        await server.says('tenants goes from {"lim": {"tokens_per_minute": 600}} to null')

    running(scenario)

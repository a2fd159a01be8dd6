"""What a reload of the keys file, and of the launch file, does to a running server."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vllm.logger import init_logger

from ascend_serving.config.api_keys import keys_file, read_tenant_keys
from ascend_serving.config.launch_file import FromFile
from ascend_serving.config.reload import changed_keys, plan_reload, read_again
from ascend_serving.engine.launch.resolved import attach, launch_of, line_of, summary_of
from ascend_serving.engine.launch.summary import summarise
from ascend_serving.engine.scheduling.reconfigure import open_accounts, reconfigure_engines
from ascend_serving.server.access import Access
from ascend_serving.server.metrics import EngineMetrics
from ascend_serving.server.recording import start_usage_of
from ascend_serving.server.routes import runs_our_scheduler, within
from ascend_serving.server.watcher import Watched

logger = init_logger("vllm.ascend_serving")
_ENGINE_WAIT = 1.0


def files_of(engine_client: Any, access: Access, metrics: EngineMetrics) -> Iterator[Watched]:
    async def load_keys() -> bool:
        changed = access.replace_tenant_keys(await asyncio.to_thread(read_tenant_keys))
        if changed:
            start_usage_of(access.tenants)
        if changed and runs_our_scheduler(engine_client):
            # A stuck engine must not hold up the next change. It takes the call when it wakes.
            with contextlib.suppress(asyncio.TimeoutError):
                await within(_ENGINE_WAIT, open_accounts(engine_client, access.tenants))
        return changed

    if path := keys_file():
        yield Watched(path, load_keys)
    config = engine_client.vllm_config
    if launch_of(config) and isinstance(file := line_of(config).additional_config, FromFile):
        yield Watched(file.path, _LaunchFile(file, engine_client, access, metrics).load)


class _LaunchFile:
    def __init__(self, file: FromFile, client: Any, access: Access, metrics: EngineMetrics) -> None:
        self._file, self._client, self._access, self._metrics = file, client, access, metrics
        self._first_flags: dict[str, Any] | None = None

    async def load(self) -> bool:
        config = self._client.vllm_config
        line, running = line_of(config), launch_of(config)
        assert running
        keys, flags = await asyncio.to_thread(read_again, self._file)
        if self._first_flags is None:
            self._first_flags = flags
        known = replace(line, key_tenants=self._access.tenants)
        reload = await asyncio.to_thread(plan_reload, known, running, keys)

        launch = reload.launch
        if changed := launch.policy != running.policy:
            assert launch.policy
            start_usage_of(launch.policy.tenants)
            await reconfigure_engines(self._client, launch.policy)
            self._metrics.summary = summary_of(config) | summarise(line, launch)
            attach(config, launch, self._metrics.summary, line)
        for warning in reload.warnings:
            logger.warning("%s", warning)
        if waiting := [*reload.need_restart, *changed_keys(self._first_flags, flags, "--")]:
            logger.warning("These changes need a restart to take effect: %s.", ", ".join(waiting))
        return changed

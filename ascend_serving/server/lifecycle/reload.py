"""What a reload of the keys file, and of the launch file, does to a running server."""

import asyncio
import contextlib
import signal
from dataclasses import replace
from typing import Any

import msgspec

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.launch.reload import (
    Reload,
    changed_keys,
    changes,
    plan_reload,
    read_again,
)
from ascend_serving.config.sources.api_keys import keys_file, read_tenant_keys, salvage_tenant_keys
from ascend_serving.config.sources.files import FromFile
from ascend_serving.engine.compat.recording import call_every_engine, within
from ascend_serving.engine.launch.resolved import attach, launch_of, line_of, policy_of, summary_of
from ascend_serving.engine.launch.summary import summarise
from ascend_serving.engine.log import logger
from ascend_serving.engine.protocol import OPEN_ACCOUNTS, RECONFIGURE
from ascend_serving.server.accounting.metrics import reloaded, start_usage_of
from ascend_serving.server.auth.access import Access
from ascend_serving.server.lifecycle.watcher import Watched

_ENGINE_WAIT = 1.0


class Reloader:
    def __init__(self, engine_client: Any, access: Access) -> None:
        self._client, self._config, self._access = engine_client, engine_client.vllm_config, access
        files = [Watched(path, self._load_keys, self._revoke)] if (path := keys_file()) else []
        if launch := launch_of(self._config):
            self._line = line_of(self._config)
            self._keys = self._line.additional_config
            self._in_force = plan_reload(self._line, launch, self._keys)
            self._first_flags: dict[str, Any] | None = None
            if isinstance(self._keys, FromFile):
                self._file = self._keys
                files.append(Watched(self._file.path, self._load_launch))
        self._files = [file for file in files if file.path.is_file()]  # a pipe is read only once
        # A task for each, so that a stuck engine cannot keep a key from being revoked.
        self._tasks = [asyncio.create_task(file.watch(self._report)) for file in self._files]
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._on_signal)

    def _report(self) -> None:
        reloaded(not any(file.is_bad for file in self._files))

    def _on_signal(self) -> None:
        if not self._files:
            logger.warning("SIGHUP: the server has no launch file or keys file to reload.")
        for file in self._files:
            file.asked.set()

    def _revoke(self, data: bytes) -> list[str]:
        listed = salvage_tenant_keys(data).items()
        return self._access.replace_keys(dict(listed & self._access.tenant_keys.items()))

    async def _load_keys(self, data: bytes) -> list[str]:
        changed = self._access.replace_keys(await asyncio.to_thread(read_tenant_keys, data))
        start_usage_of(self._access.tenants)
        if changed and policy_of(self._config):
            # Neither a stuck engine nor a pin's file may hold up the next change of the keys.
            with contextlib.suppress(Exception):
                opening = call_every_engine(self._client, OPEN_ACCOUNTS, self._access.tenants)
                await within(_ENGINE_WAIT, opening)
            with contextlib.suppress(LaunchError):
                await self._plan(self._keys)
        return changed

    async def _load_launch(self, data: bytes) -> list[str]:
        keys, flags = await asyncio.to_thread(read_again, self._file, data)
        if self._first_flags is None:
            self._first_flags = flags
        before, reload = self._in_force, await self._plan(keys)
        self._keys, launch = keys, reload.launch
        if launch.policy and launch.policy != policy_of(self._config):
            start_usage_of(launch.policy.tenants)
            await call_every_engine(self._client, RECONFIGURE, msgspec.to_builtins(launch.policy))
            summary = summary_of(self._config) | summarise(self._line, launch)
            attach(self._config, launch, summary, self._line)
        if waiting := [*reload.need_restart, *changed_keys(self._first_flags, flags, "--")]:
            logger.warning("These changes need a restart to take effect: %s.", ", ".join(waiting))
        return changes(before.settings, reload.settings)

    async def _plan(self, keys: Any) -> Reload:
        """Either file can give rise to a warning, such as one on the case of a tenant's name."""
        line = replace(self._line, key_tenants=self._access.tenants)
        launch = launch_of(self._config)
        assert launch
        reload = await asyncio.to_thread(plan_reload, line, launch, keys)
        for warning in reload.warnings:
            if warning not in self._in_force.warnings:
                logger.warning("%s", warning)
        self._in_force = reload
        return reload

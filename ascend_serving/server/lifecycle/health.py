"""Whether the server can serve: the engine is alive and answering, and the NPU is sound."""

import asyncio
import os
import time
from pathlib import Path
from typing import Any

import yaml

from ascend_serving.config.sources.environment import seconds_from
from ascend_serving.engine.compat.recording import call_every_engine
from ascend_serving.engine.compat.server import CHEAPEST_ENGINE_CALL

HANG_SECONDS = "ASCEND_SERVING_HANG_SECONDS"
_DEFAULT_HANG_SECONDS = 60.0
_PING_EVERY = 1.0
_RETRY_AFTER = 15.0
_NPU_STATUS_FILE = "/opt/cloud/node/npu_status.yaml"
_HARMLESS_LEVELS = ("", "l0", "l1")


class Health:
    def __init__(self, engine_client: Any) -> None:
        self._client = engine_client
        self._patience = seconds_from(HANG_SECONDS, _DEFAULT_HANG_SECONDS)
        self._answered = time.monotonic()
        self._pinging = asyncio.create_task(self._ping())

    async def _ping(self) -> None:
        """The engine answers between steps, so silence means that a step does not end."""
        while not self._client.errored:
            try:
                await call_every_engine(self._client, CHEAPEST_ENGINE_CALL.name)
            except Exception:  # it has gone, or it drains and logs each call that it refuses
                await asyncio.sleep(_RETRY_AFTER)
            else:
                self._answered = time.monotonic()
                await asyncio.sleep(_PING_EVERY)

    def fault(self) -> str | None:
        if self._client.errored:
            return "the engine has stopped"
        silence = time.monotonic() - self._answered - _PING_EVERY
        if silence > self._patience:
            return f"the engine has not finished a step for {silence:.0f} s"
        return npu_fault(Path(os.environ.get("NPU_STATUS_FILE_PATH") or _NPU_STATUS_FILE))


def npu_fault(path: Path) -> str | None:
    """What ModelArts reports. A file that is absent or half written reports nothing."""
    try:
        resources = yaml.safe_load(path.read_bytes())["resources"]
        for resource in resources:
            if str(resource.get("type")).lower() == "npu":
                for card in resource.get("status") or ():
                    level = str(card.get("errLevel") or "").lower()
                    if card.get("health") is False or level not in _HARMLESS_LEVELS:
                        return f"ModelArts reports the NPU {card.get('name', '')} faulty"
            elif resource.get("errLevelName") not in (None, "", "NotHandle"):
                return f"ModelArts reports a fault in {resource.get('type')}"
    except (OSError, yaml.YAMLError, LookupError, TypeError, AttributeError):
        return None
    return None

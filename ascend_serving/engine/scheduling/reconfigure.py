"""Carry reloaded settings from an API process to the scheduler of every engine."""

from typing import Any

import msgspec

from ascend_serving.engine.compat.recording import add_engine_method, call_every_engine
from ascend_serving.scheduler.settings import Settings

_METHOD = "ascend_serving_reconfigure"


def install() -> None:
    add_engine_method(_METHOD, _reconfigure)


def _reconfigure(core: Any, settings: dict[str, Any]) -> None:
    """The engine runs this between two steps."""
    core.scheduler.reconfigure(msgspec.convert(settings, Settings))


async def reconfigure_engines(engine_client: Any, settings: Settings) -> None:
    await call_every_engine(engine_client, _METHOD, msgspec.to_builtins(settings))

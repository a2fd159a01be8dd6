"""Carry reloaded settings from an API process to the scheduler of every engine."""

from collections.abc import Iterable
from typing import Any

import msgspec

from ascend_serving.engine.compat.recording import add_engine_method, call_every_engine
from ascend_serving.engine.scheduling import rank_limits
from ascend_serving.scheduler.settings import Settings

_METHOD, _KEY_HOLDERS = "ascend_serving_reconfigure", "ascend_serving_key_holders"


def install() -> None:
    add_engine_method(_METHOD, _reconfigure)
    add_engine_method(_KEY_HOLDERS, _open_accounts)
    rank_limits.install()


def _reconfigure(core: Any, settings: dict[str, Any]) -> None:
    """The engine runs this between two steps."""
    core.scheduler.reconfigure(msgspec.convert(settings, Settings))


def _open_accounts(core: Any, tenants: list[str]) -> None:
    """An account outlives its key, since the tenant's last streams go on."""
    ledger = core.scheduler.planner.ledger
    ledger.key_holders = dict.fromkeys([*ledger.key_holders, *tenants])


async def open_accounts(engine_client: Any, key_holders: Iterable[str]) -> None:
    await call_every_engine(engine_client, _KEY_HOLDERS, list(key_holders))


async def reconfigure_engines(engine_client: Any, settings: Settings) -> None:
    await call_every_engine(engine_client, _METHOD, msgspec.to_builtins(settings))

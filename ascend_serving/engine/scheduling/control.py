"""What an API process may have our scheduler do, between two steps."""

from typing import Any

import msgspec

from ascend_serving.engine import protocol
from ascend_serving.engine.compat.recording import add_engine_method
from ascend_serving.engine.scheduling import rank_limits
from ascend_serving.scheduler.settings import Settings


def install() -> None:
    add_engine_method(protocol.RECONFIGURE, _reconfigure)
    add_engine_method(protocol.OPEN_ACCOUNTS, _open_accounts)
    add_engine_method(protocol.END_REQUESTS, _end_requests)
    add_engine_method(protocol.SHARE_LIMITS, rank_limits.share_limits)
    add_engine_method(protocol.LIST_QUEUE, rank_limits.list_queue)


def _reconfigure(core: Any, settings: dict[str, Any]) -> None:
    core.scheduler.reconfigure(msgspec.convert(settings, Settings))


def _open_accounts(core: Any, tenants: list[str]) -> None:
    """An account outlives its key, since the tenant's last streams go on."""
    ledger = core.scheduler.planner.ledger
    ledger.key_holders = dict.fromkeys([*ledger.key_holders, *tenants])


def _end_requests(core: Any, ids: list[str], completed: bool) -> dict[str, int]:
    """vLLM's own abort cannot say that an answer met a stop string, or tell how far it had come."""
    scheduler = core.scheduler
    requests = [scheduler.requests[id_] for id_ in ids if id_ in scheduler.requests]
    computed = {request.request_id: request.num_computed_tokens for request in requests}
    for request in requests if completed else ():
        scheduler.score(request)
    # Not as finished: a connector would then take the KV of a step in flight for final.
    core.abort_requests(list(computed))
    return computed

"""A request's tenant, urgency and target, from who sent it and what it claims."""

import hashlib
import json
import math
from dataclasses import dataclass
from enum import Enum
from typing import Any

from ascend_serving.config.schema import MAX_NAME, RequestKeys, read_request_keys
from ascend_serving.engine.launch.resolved import launch_of, policy_of
from ascend_serving.engine.log import logger
from ascend_serving.engine.protocol import Terms
from ascend_serving.scheduler.job import EVERYONE_ELSE
from ascend_serving.scheduler.settings import OrderName, PolicyName, Settings

_NO_SETTINGS = Settings(step_tokens=0)


class ServiceTier(Enum):
    DEFAULT = "default"
    FLEX = "flex"
    PRIORITY = "priority"


@dataclass(frozen=True)
class Caller:
    """Who sent an HTTP call, by its key, headers and body. With no server, all are defaults."""

    tenant: str | None = None
    by_key: bool = False  # then nothing in the request can overrule it
    session: str | None = None
    tier: ServiceTier = ServiceTier.DEFAULT


def as_name(value: Any) -> str | None:
    """A client's text as the name of a tenant or a session."""
    if not isinstance(value, str) or not value:
        return None
    data = value.encode(errors="replace")  # JSON can spell half a character
    return data.decode() if len(value) <= MAX_NAME else hashlib.sha256(data).hexdigest()


def decide(
    caller: Caller,
    settings: Settings | None,
    params: Any,
    priority: int = 0,
    session: str | None = None,
) -> Terms:
    settings, claimed = settings or _NO_SETTINGS, _claims(params)
    tenant = caller.tenant if caller.by_key else claimed.tenant or caller.tenant
    name = tenant or EVERYONE_ELSE
    listed, target = settings.tenant(name), settings.target_of(name)
    urgency = settings.urgency_of(name, priority)
    ttft_ms, tpot_ms = claimed.ttft_ms, claimed.tpot_ms
    if caller.tier is ServiceTier.PRIORITY and not priority:
        urgency = listed.max_urgency
    if caller.by_key:
        urgency = min(urgency, listed.max_urgency)
        ttft_ms, tpot_ms = _no_tighter(ttft_ms, target.ttft), _no_tighter(tpot_ms, target.tpot)
    return Terms(
        tenant=tenant,
        session=claimed.session or as_name(session) or caller.session,
        urgency=int(urgency),
        background=claimed.background or caller.tier is ServiceTier.FLEX or listed.background,
        ttft_ms=ttft_ms,
        tpot_ms=tpot_ms,
    )


def cache_salt(tenant: str | None, own: str | None = None) -> str:
    """A client's own salt can only narrow what it shares within its tenant."""
    return hashlib.sha256(json.dumps([tenant or EVERYONE_ELSE, own or None]).encode()).hexdigest()


def _claims(params: Any) -> RequestKeys:
    extras = getattr(params, "extra_args", None) or getattr(params, "extra_kwargs", None)
    try:
        return read_request_keys(extras or {})
    except ValueError:  # `validate_params` refuses them, and the engine must live if it did not
        return RequestKeys()


def _no_tighter(asked_ms: float | None, allowed: float) -> float | None:
    return max(asked_ms, allowed * 1000) if asked_ms and allowed < math.inf else None


def validate_params(vllm_config: Any, params: Any) -> None:
    launch = launch_of(vllm_config)
    if launch is None or not getattr(params, "extra_args", None):
        return
    keys = read_request_keys(params.extra_args)
    policy = launch.policy
    effective = policy and {
        "ttft_ms": policy.order is OrderName.DEADLINE,
        "tpot_ms": policy.chunking,
        "tenant": policy.tenants or policy.policy is PolicyName.WFQ or launch.cache,
        "session": launch.cache,
        "background": True,
    }
    for name in keys.model_fields_set:
        if not (effective and effective[name]):
            logger.warning_once("vllm_xargs.%s has no effect with this launch line.", name)


def warn_of_priority(vllm_config: Any, priority: int) -> None:
    policy = policy_of(vllm_config)
    if priority and policy and policy.policy is not PolicyName.PRIORITY:
        logger.warning_once("A request's priority has no effect without the priority policy.")

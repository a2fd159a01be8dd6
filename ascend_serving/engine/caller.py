"""Who sent a request, written onto it where every route and `LLM` pass: the input processor."""

import math
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from vllm.logger import init_logger

from ascend_serving.config.schema import read_request_keys
from ascend_serving.engine.carrier import launch_of
from ascend_serving.engine.translate import extras_field, keys_of
from ascend_serving.scheduler.settings import OrderName, PolicyName, Settings

logger = init_logger("vllm.ascend_serving")


@dataclass(frozen=True)
class Caller:
    tenant: str | None = None
    by_key: bool = False  # then nothing in the request can overrule it
    session: str | None = None


current: ContextVar[Caller | None] = ContextVar("caller", default=None)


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
    }
    for name in keys.model_fields_set:
        if not (effective and effective[name]):
            logger.warning_once("vllm_xargs.%s has no effect with this launch line.", name)


def process_inputs(original: Any, processor: Any, *args: Any, **kwargs: Any) -> Any:
    request = original(processor, *args, **kwargs)
    launch = launch_of(processor.vllm_config)
    if launch and launch.policy:
        if request.priority and launch.policy.policy is not PolicyName.PRIORITY:
            logger.warning_once("A request's priority has no effect without the priority policy.")
        if caller := current.get():
            stamp(request, caller, launch.policy)
    return request


def stamp(request: Any, caller: Caller, settings: Settings) -> None:
    keys = keys_of(request)
    ours: dict[str, Any] = {
        "tenant": keys.tenant or caller.tenant,
        "session": keys.session or caller.session,
    }
    if caller.by_key:
        assert caller.tenant
        target, most = settings.target_of(caller.tenant), settings.tenant(caller.tenant).max_urgency
        ours |= {
            "tenant": caller.tenant,
            "ttft_ms": _no_tighter(keys.ttft_ms, target.ttft),
            "tpot_ms": _no_tighter(keys.tpot_ms, target.tpot),
        }
        sign = 1 if settings.higher_first else -1
        request.priority = sign * int(min(sign * request.priority, most))
    if any(ours.values()):
        params, field = extras_field(request)
        setattr(params, field, (getattr(params, field) or {}) | ours)


def _no_tighter(asked_ms: float | None, allowed: float) -> float | None:
    return max(asked_ms, allowed * 1000) if asked_ms and allowed < math.inf else None

"""Who sent a request, written onto it where every route and `LLM` pass: the input processor."""

import hashlib
import math
from collections.abc import Callable, Mapping
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from enum import Enum
from typing import Any
from weakref import WeakSet

from vllm.logger import init_logger

from ascend_serving.config.schema import MAX_NAME, RequestKeys, read_request_keys
from ascend_serving.engine.compat import server as compat
from ascend_serving.engine.launch.resolved import launch_of
from ascend_serving.engine.scheduling.translate import claimed_keys, keys_header
from ascend_serving.scheduler.job import EVERYONE_ELSE
from ascend_serving.scheduler.settings import OrderName, PolicyName, Settings

logger = init_logger("vllm.ascend_serving")


class ServiceTier(Enum):
    DEFAULT = "default"
    FLEX = "flex"
    PRIORITY = "priority"


@dataclass(frozen=True)
class Caller:
    tenant: str | None = None
    by_key: bool = False  # then nothing in the request can overrule it
    session: str | None = None
    tier: ServiceTier = ServiceTier.DEFAULT

    def tenant_for(self, claimed: RequestKeys) -> str | None:
        return self.tenant if self.by_key else claimed.tenant or self.tenant


current: ContextVar[Caller | None] = ContextVar("caller", default=None)
# More for the stamp. vLLM drops the `trace_headers` that it is given, unless it exports traces.
extra_headers: ContextVar[Mapping[str, str] | None] = ContextVar("extra_headers", default=None)
_guarded: WeakSet[Any] = WeakSet()


def install() -> None:
    compat.INPUT_THREADS.wrap(with_the_caller)


def with_the_caller(make_async: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps vLLM's `make_async`, whose threads would not know the caller."""

    def in_context(run: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        return run(function, *given, **named)

    in_thread = make_async(in_context, *args, **kwargs)
    return lambda *given, **named: in_thread(copy_context().run, *given, **named)


def key_holder() -> str | None:
    """The tenant whose API key came with the request being handled, if a tenant's did."""
    caller = current.get()
    return caller.tenant if caller and caller.by_key else None


def as_name(value: Any) -> str | None:
    """A client's text as the name of a tenant or a session."""
    if not isinstance(value, str) or not value:
        return None
    return value if len(value) <= MAX_NAME else hashlib.sha256(value.encode()).hexdigest()


def require_on(input_processor: Any) -> None:
    """From now on, refuse each request that reaches this input processor with no caller."""
    _guarded.add(input_processor)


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


def process_inputs(original: Any, processor: Any, *args: Any, **kwargs: Any) -> Any:
    caller = current.get()
    if caller is None and processor in _guarded:
        raise ValueError(
            "This request did not pass the check of API keys, so it has no tenant. "
            "Send it to one of the server's routes, with a key."
        )
    request = original(processor, *args, **kwargs)
    launch = launch_of(processor.vllm_config)
    if launch and launch.policy:
        if caller:
            stamp(request, caller, launch.policy)
        if request.priority and launch.policy.policy is not PolicyName.PRIORITY:
            logger.warning_once("A request's priority has no effect without the priority policy.")
    return request


def stamp(request: Any, caller: Caller, settings: Settings) -> None:
    """Decide the request's keys and priority. The engine then reads none of its claims."""
    claimed = claimed_keys(request.params)
    tenant = caller.tenant_for(claimed)
    decided: dict[str, Any] = {
        "tenant": tenant,
        "session": claimed.session or as_name(compat.session_of(request)) or caller.session,
        "background": claimed.background or caller.tier is ServiceTier.FLEX,
    }
    name = tenant or EVERYONE_ELSE
    urgency, most = settings.urgency_of(name, request.priority), settings.tenant(name).max_urgency
    if caller.tier is ServiceTier.PRIORITY and not request.priority:
        urgency = most
    if caller.by_key:
        urgency, target = min(urgency, most), settings.target_of(name)
        decided["ttft_ms"] = _no_tighter(claimed.ttft_ms, target.ttft)
        decided["tpot_ms"] = _no_tighter(claimed.tpot_ms, target.tpot)
    request.priority = int(urgency if settings.higher_first else -urgency)
    request.trace_headers = {
        **(request.trace_headers or {}),
        **(extra_headers.get() or {}),
        **keys_header(claimed.model_copy(update=decided)),
    }


def _no_tighter(asked_ms: float | None, allowed: float) -> float | None:
    return max(asked_ms, allowed * 1000) if asked_ms and allowed < math.inf else None

"""Our keys of `--additional-config`, and of a request's `vllm_xargs`."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ascend_serving.config.errors import LaunchError, nearest
from ascend_serving.scheduler.cache.eviction import Eviction
from ascend_serving.scheduler.job import NO_TARGET
from ascend_serving.scheduler.settings import OrderName, PolicyName

SCHEDULER = "ascend_scheduler_config"
TURBO = "ascend_turbo_graph_config"
TORCHAIR = "torchair_graph_config"
VERSION_KEY = "ascend_serving_version"
FORMAT_VERSION = 1
MAX_NAME = 256
_CHOICES = (
    "constraints",
    "policy",
    "order",
    "priority_order",
    "preemption_mode",
    "new_token_ratio",
    "eviction",
    "sharing",
    "host_gib",
)
_AUTO_OR = {"new_token_ratio": "from 0 to 1", "host_gib": "GiB for each card, such as 64"}


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give a number, not true or false")
    return value


Number = Annotated[float, BeforeValidator(_not_boolean), Field(allow_inf_nan=False)]
Count = Annotated[int, BeforeValidator(_not_boolean), Field(ge=1, le=1 << 40)]
Priority = Annotated[int, BeforeValidator(_not_boolean), Field(gt=-(1 << 63), lt=1 << 63)]
Positive = Annotated[Number, Field(gt=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME, coerce_numbers_to_str=True)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @field_validator(*_CHOICES, mode="before", check_fields=False)
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value


class Slo(Section):
    ttft_ms: Positive
    tpot_ms: Positive
    itl_ms: Positive | None = None
    max_ttft_ms: Positive | None = None
    attainment: Annotated[Share, Field(gt=0)] = NO_TARGET.attainment

    @field_validator("max_ttft_ms")
    @classmethod
    def _no_earlier(cls, value: float | None, info: ValidationInfo) -> float | None:
        if value is not None and value < info.data.get("ttft_ms", 0):
            raise ValueError("it should be at least ttft_ms")
        return value


class AdmissionKeys(Section):
    new_token_ratio: Literal["auto"] | Share = "auto"
    max_running_requests: Count | None = None
    prefill_max_requests: Count | None = None


class OverloadKeys(Section):
    # Never 0: late requests would wait for as long as traffic stays high.
    late_share: Annotated[Share, Field(gt=0)] = 0.1
    max_queued_requests: Count | None = None
    max_queued_tokens: Count | None = None
    max_wait_ms: Positive | None = None


class Tenant(Section):
    weight: Positive = 1
    max_running: Count | None = None
    max_queued: Count | None = None
    kv_share: Share | None = None
    slo: Slo | None = None
    priority: Priority | None = None
    max_priority: Priority | None = None
    background: bool = False
    max_wait_ms: Positive | None = None
    tokens_per_minute: Count | None = None


def _pin_shorthand(value: Any) -> Any:
    if isinstance(value, str):
        return {"text": value}
    is_message = isinstance(value, dict) and "role" in value
    if is_message or isinstance(value, list):
        return {"messages": [value] if is_message else value}
    return value


def _not_a_fraction(value: Any) -> Any:
    if isinstance(value, float):  # 1.10 and 1.1 are one number, but two names
        raise ValueError("put the name in quotes")
    return value


class Pin(Section):
    text: str | None = None  # a system prompt
    messages: list[dict[str, Any]] = []
    tools: list[dict[str, Any]] = []
    file: str | None = None
    tenant: Annotated[Name | None, BeforeValidator(_not_a_fraction)] = None

    _shorthand = model_validator(mode="before")(_pin_shorthand)

    @field_validator("messages")
    @classmethod
    def _have_roles(cls, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Many chat templates silently leave out a message whose role they do not know."""
        if not all(re.fullmatch("[a-z_]+", str(each.get("role"))) for each in messages):
            raise ValueError("give each message a role in lower case, such as system or user")
        return messages


class CacheKeys(Section):
    eviction: Eviction = Eviction.REUSE
    sharing: Literal["tenant", "all"] | None = None
    host_gib: Literal["auto"] | Annotated[Number, Field(ge=0, le=1 << 20)] | None = None
    session_ttl_s: Positive = 1200
    pinned: Annotated[list[Pin], Field(max_length=256)] = []
    # Under a half, so that the largest pin can be computed in what the pins leave.
    max_pinned_share: Annotated[Positive, Field(le=0.45)] = 0.25


class ChunkingSwitch(Section):
    enabled: bool | None = None
    chunked_prefill_enabled: bool | None = None


class SchedulerKeys(ChunkingSwitch):
    enable_chunked_prefill: bool | None = None
    constraints: Literal["modelarts", "engine"] = "modelarts"
    chunk_size: Count | None = None
    slo: Slo | None = None
    policy: PolicyName | None = None
    order: OrderName | None = None
    priority_order: Literal["lower_first", "higher_first"] = "lower_first"
    preemption_mode: Literal["recompute", "swap"] = "recompute"
    preemption_threshold: Annotated[Number, Field(ge=0)] = 1
    admission: AdmissionKeys = AdmissionKeys()
    overload: OverloadKeys = OverloadKeys()
    tenants: Annotated[dict[Name, Tenant], Field(max_length=1024)] = {}
    cache: CacheKeys = CacheKeys()

    @field_validator("preemption_mode", mode="before")
    @classmethod
    def _null_recomputes(cls, value: Any) -> Any:
        """Old lines carry vLLM's former default, null."""
        return "recompute" if value is None else value


class TurboKeys(ChunkingSwitch):
    graph_batch_sizes: list[Count] = []
    ascend_scheduler_config: SchedulerKeys | None = None


class TorchairKeys(Section):
    enabled: bool | None = None
    graph_batch_sizes: list[Count] = []


class OurKeys(Section):
    ascend_serving_version: Count = FORMAT_VERSION
    ascend_scheduler_config: SchedulerKeys | None = None
    ascend_turbo_graph_config: TurboKeys | None = None
    torchair_graph_config: TorchairKeys | None = None


class RequestKeys(Section):
    tenant: Name | None = None
    session: Name | None = None
    ttft_ms: Positive | None = None
    tpot_ms: Positive | None = None
    background: bool = False


SectionT = TypeVar("SectionT", bound=Section)
# How alike two names are, from 0 to 1. A slip of a letter or two in a section's name is a typo.
NEAR_MISS, _TYPO = 0.8, 0.9
MAX_REQUEST_KEYS = 256


def is_ours(key: Any) -> bool:
    """Whether a top-level key is ours. Typos count, so that they are refused and not ignored."""
    return _resembles(key, OurKeys, _TYPO)


def _resembles(key: Any, model: type[Section], likeness: float) -> bool:
    name = str(key).replace("-", "_")
    return key in model.model_fields or bool(nearest(name, model.model_fields, likeness))


def read_our_keys(config: Mapping[str, Any]) -> OurKeys:
    version = config.get(VERSION_KEY)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise LaunchError(
            f"{VERSION_KEY} is {version}, but this release reads up to {FORMAT_VERSION}. "
            "Upgrade ascend-serving."
        )
    return _validate(OurKeys, config, _TYPO)


def read_request_keys(extra_args: Mapping[str, Any]) -> RequestKeys:
    if len(extra_args) > MAX_REQUEST_KEYS:
        raise ValueError(f"vllm_xargs has over {MAX_REQUEST_KEYS} keys. Remove some.")
    ours = {key: value for key, value in extra_args.items() if key != "session_id"}  # it is vLLM's
    try:
        return _validate(RequestKeys, ours, NEAR_MISS)
    except LaunchError as error:
        raise ValueError("Invalid vllm_xargs: " + " ".join(error.problems)) from None


def read_pin(data: Any, origin: str) -> Pin:
    try:
        return Pin.model_validate(data)
    except ValidationError as error:
        raise LaunchError(*(f"In {origin}, {fault}" for fault in _explain(Pin, error))) from None


def _validate(model: type[SectionT], data: Mapping[str, Any], likeness: float) -> SectionT:
    ours = {key: value for key, value in data.items() if _resembles(key, model, likeness)}
    try:
        return model.model_validate(ours)
    except ValidationError as error:
        raise LaunchError(*dict.fromkeys(_explain(model, error))) from None


def _explain(model: type[Section], error: ValidationError) -> Iterator[str]:
    for detail in error.errors():
        path = [str(part) for part in detail["loc"]]
        where = ".".join(path) or "the content"
        if detail["type"] == "extra_forbidden":
            known = _section_at(model, path[:-1]).model_fields
            match = nearest(path[-1], known)
            fix = f"Did you mean {match}?" if match else f"The keys are {', '.join(known)}."
            yield f"{where} is not a known key. {fix}"
        elif detail["type"] == "missing":
            yield f"{where} is missing. Add it."
        else:
            wanted = (
                detail["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            )
            if detail["type"] == "model_type":
                wanted = "it should be an object with keys"
            if len(path) > 1 and path[-2] in _AUTO_OR:  # pydantic reports each side of the union
                where, wanted = ".".join(path[:-1]), f'it should be "auto" or {_AUTO_OR[path[-2]]}'
            yield f"{where} is {str(detail['input'])[:60]!r}: {wanted}."


def _section_at(model: type[Section], path: list[str]) -> type[Section]:
    for part in path:
        if field := model.model_fields.get(part):  # otherwise a tenant's name, or a place in a list
            options: tuple[Any, ...] = (field.annotation, *get_args(field.annotation))
            model = next(o for o in options if hasattr(o, "model_fields"))
    return model

"""The `cache` keys: the eviction settings, and the pinned prompts as tokens."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.launch.line import LaunchLine
from ascend_serving.config.schema import SCHEDULER, Pin, SchedulerKeys, read_pin
from ascend_serving.config.sources.files import read_data, read_text
from ascend_serving.scheduler.cache.eviction import CacheSettings, Eviction
from ascend_serving.scheduler.job import EVERYONE_ELSE
from ascend_serving.scheduler.settings import Tenant


@dataclass(frozen=True)
class Pinned:
    tokens: tuple[int, ...]
    tenant: str | None = None  # the only tenant that may hit it; None for everyone


@dataclass(frozen=True)
class CachePlan:
    settings: CacheSettings
    pins: tuple[Pinned, ...]
    max_pinned_share: float


def cache_problems(line: LaunchLine, keys: SchedulerKeys, documented: bool) -> Iterator[str]:
    asked = ", ".join(f"cache.{key}" for key in sorted(keys.cache.model_fields_set - {"sharing"}))
    if asked and documented:
        yield (
            f"{asked} needs prefix caching, which the documented rules exclude with chunked "
            'prefill. Set "constraints": "engine" if your stack supports it, or turn chunking off.'
        )
    elif asked and not line.caches_prefixes(line.prefix_caching):
        yield f"{asked} needs prefix caching, which is off. Use --enable-prefix-caching."
    if sum(tenant.kv_share or 0 for tenant in keys.tenants.values()) > 1 + 1e-9:
        yield f"The kv_share values in {SCHEDULER}.tenants add up to more than 1. Lower them."
    if keys.cache.pinned and line.data_parallel and line.model.mixture_of_experts:
        yield (
            "cache.pinned cannot work with data parallelism on a mixture-of-experts model, whose "
            "engines must step together. Run separate replicas, or remove the pins."
        )


def sharing_of(line: LaunchLine, keys: SchedulerKeys) -> str:
    apart = line.key_tenants or keys.cache.eviction is Eviction.PARTITION
    return keys.cache.sharing or ("tenant" if apart else "all")


def plan_cache(line: LaunchLine, keys: SchedulerKeys, tenants: Mapping[str, Tenant]) -> CachePlan:
    cache = keys.cache
    partitioned = cache.eviction is Eviction.PARTITION
    settings = CacheSettings(
        eviction=cache.eviction,
        session_ttl=cache.session_ttl_s,
        weights={name: tenant.weight for name, tenant in tenants.items()},
        shares=_shares(keys, tenants) if partitioned else {},
    )
    pins = []
    for number, pin in enumerate(cache.pinned if line.model.render else ()):
        owner = pin.tenant if sharing_of(line, keys) == "tenant" else None
        pins.append(Pinned(_tokens(line, pin, f"cache.pinned.{number}"), owner))
    return CachePlan(settings, tuple(dict.fromkeys(pins)), cache.max_pinned_share)


def _shares(keys: SchedulerKeys, tenants: Mapping[str, Tenant]) -> dict[str, float]:
    """Tenants with no kv_share split what is left equally."""
    given = {name: t.kv_share for name, t in keys.tenants.items() if t.kv_share is not None}
    others = {*tenants, EVERYONE_ELSE} - set(given)
    return given | {name: (1 - sum(given.values())) / len(others) for name in others}


def _tokens(line: LaunchLine, pin: Pin, where: str) -> tuple[int, ...]:
    if pin.file is not None:
        loaded = _read_file(Path(pin.file))
        if loaded.file or any(getattr(pin, key) for key in loaded.model_fields_set):
            raise LaunchError(f"{where} and its file give the same key. Keep it in one of them.")
        pin = pin.model_copy(update=loaded.model_dump(exclude_unset=True))
    if not (pin.text or pin.messages or pin.tools):
        raise LaunchError(f"{where} is empty. Give it text, messages, tools or a file.")
    assert line.model.render
    try:
        tokens = line.model.render(pin)
    except ValueError as error:
        raise LaunchError(f"{where} cannot be rendered: {error}") from None
    if len(tokens) + 2 > line.model.max_length:
        raise LaunchError(
            f"{where} has {len(tokens)} tokens, which leaves no room in --max-model-len "
            f"{line.model.max_length}. Shorten it."
        )
    return tuple(tokens)


def _read_file(path: Path) -> Pin:
    fix = "Check the file in cache.pinned."
    if path.suffix.lower() in (".json", ".yaml", ".yml"):
        data = read_data(path, fix)
        tools = isinstance(data, list) and all(
            isinstance(d, dict) and "function" in d for d in data
        )
        return read_pin({"tools": data} if tools else data, str(path))
    return Pin(text=re.sub("\r\n?", "\n", read_text(path, fix)).rstrip("\n"))

"""What a running server can take from a changed launch file, and what must wait for a restart."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.launch.line import LaunchLine
from ascend_serving.config.launch.resolve import Launch, resolve
from ascend_serving.config.launch.scheduler_choice import choose_scheduler
from ascend_serving.config.modelarts.retired import without_retired
from ascend_serving.config.schema import (
    SCHEDULER,
    TURBO,
    VERSION_KEY,
    SchedulerKeys,
    read_our_keys,
)
from ascend_serving.config.sources.files import FromFile, read_data
from ascend_serving.scheduler.cache.eviction import Eviction
from ascend_serving.scheduler.settings import NEED_RESTART

RELOADED = ("slo", "policy", "order", "preemption_threshold", "admission", "overload", "tenants")


@dataclass(frozen=True)
class Reload:
    launch: Launch
    need_restart: list[str]  # the keys whose old values stay in force
    warnings: list[str]
    settings: dict[str, Any]  # those of the file that apply


def read_again(file: FromFile, data: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
    """The value of `--additional-config`, and the other flags if the file is a `--config`."""
    config, flags = read_data(file.path, "Put the launch file back.", data), {}
    if file.key and isinstance(config, dict):
        config, flags = config.pop(file.key, None), config
    if not isinstance(config, dict):
        raise LaunchError(f"{file.path} must hold {file.key or SCHEDULER}, as an object with keys.")
    return config, flags


def plan_reload(line: LaunchLine, running: Launch, config: Mapping[str, Any]) -> Reload:
    """`line` is the one that the server started with. Raises for whatever a start would refuse."""
    new_line = replace(line, additional_config=config)
    wanted = resolve(new_line)
    need_restart = list(_fixed_keys(line, new_line))
    if running.policy is None or wanted.policy is None:
        if running.policy != wanted.policy:
            need_restart.append(f"{SCHEDULER}.enabled")
        return Reload(running, list(dict.fromkeys(need_restart)), wanted.warnings, {})
    if wanted.policy.higher_first != running.policy.higher_first:
        raise LaunchError(
            f"{SCHEDULER}.priority_order needs a restart, and the tenants' priorities would mean "
            "their opposite without it. Restart, or change it back."
        )
    if wanted.policy.step_tokens != running.policy.step_tokens:
        need_restart.append(f"{SCHEDULER}.chunk_size")
    need_restart += _cache_shares(running, wanted)
    kept = {name: getattr(running.policy, name) for name in NEED_RESTART}
    launch = replace(running, policy=replace(wanted.policy, **kept))
    settings = _keys_of(new_line).model_dump(mode="json", include=set(RELOADED), exclude_unset=True)
    return Reload(launch, list(dict.fromkeys(need_restart)), wanted.warnings, settings)


def changed_keys(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    return (key for key, _, _ in _differences(old, new, prefix))


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} goes from {json.dumps(before)} to {json.dumps(after)}"
        for key, before, after in _differences(old, new)
    ]


def _differences(
    old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    for key in {**old, **new}:
        before, after = old.get(key), new.get(key)
        if isinstance(before, Mapping) and isinstance(after, Mapping):
            yield from _differences(before, after, f"{prefix}{key}.")
        elif before != after:
            yield f"{prefix}{key}", before, after


def _keys_of(line: LaunchLine) -> SchedulerKeys:
    return choose_scheduler(line, read_our_keys(without_retired(line.additional_config))).keys


def _fixed_keys(old: LaunchLine, new: LaunchLine) -> Iterator[str]:
    def fixed(line: LaunchLine) -> dict[str, Any]:
        config = without_retired(line.additional_config)
        return config | {
            VERSION_KEY: None,
            SCHEDULER: _keys_of(line).model_dump(exclude=set(RELOADED)),
            TURBO: {**(config.get(TURBO) or {}), SCHEDULER: None},
        }

    return changed_keys(fixed(old), fixed(new))


def _cache_shares(running: Launch, wanted: Launch) -> Iterator[str]:
    if running.cache and wanted.cache:
        old, new = running.cache.settings, wanted.cache.settings
        if old.eviction is new.eviction is Eviction.WEIGHTED and old.weights != new.weights:
            yield "the tenants' weight in the cache"
        if old.eviction is new.eviction and old.shares != new.shares:
            yield "the tenants' kv_share"

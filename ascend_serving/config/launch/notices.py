"""Warnings: every key or flag that is accepted and then does less than it says is named."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from ascend_serving.config.errors import nearest
from ascend_serving.config.launch.cache import sharing_of
from ascend_serving.config.launch.classes import WEIGHTS, has_slo, policy_name
from ascend_serving.config.launch.line import DRAFT_TABLE, LaunchLine
from ascend_serving.config.launch.scheduler_choice import SchedulerChoice
from ascend_serving.config.modelarts import ascend_keys
from ascend_serving.config.modelarts.retired import OVERLAPS, TOP_LEVEL, retired_notices
from ascend_serving.config.schema import (
    NEAR_MISS,
    SCHEDULER,
    TORCHAIR,
    TURBO,
    OurKeys,
    SchedulerKeys,
    Section,
    is_ours,
)
from ascend_serving.ops.device import Device
from ascend_serving.scheduler.cache.eviction import Eviction
from ascend_serving.scheduler.settings import OrderName, PolicyName


def stray_keys(config: Mapping[str, Any]) -> Iterator[str]:
    """Keys that were probably meant for us. They alone do not switch us on."""
    yield from retired_notices(config)
    for key in config:
        if is_ours(key) or key in TOP_LEVEL or key == ascend_keys.SECTION:
            continue
        if key in SchedulerKeys.model_fields:
            yield f"{key} has no effect at the top level. Move it inside {SCHEDULER}."
        elif match := nearest(str(key), OurKeys.model_fields, NEAR_MISS):
            yield f"{key} is not our key, and is passed on as it is. Did you mean {match}?"


def notices(line: LaunchLine, config: OurKeys, choice: SchedulerChoice) -> Iterator[str]:
    if "--num-scheduler-steps" in line.old_flags:
        yield f"--num-scheduler-steps has no effect: {OVERLAPS}."
    if WEIGHTS in line.old_flags and not (choice.ours and _weighs(line, choice.keys)):
        yield f"{WEIGHTS} has no effect without --scheduling-policy wfq."
    if line.device is Device.NPU and line.kv_cache_dtype.startswith("fp8"):
        yield "An fp8 KV cache crashes on the Ascend 910B. Use a C8 checkpoint there instead."
    yield from stray_keys(line.additional_config)
    yield from _graph_keys(config)
    for path in ascend_keys.removed_keys(line.additional_config):
        if path in line.rejected_keys:
            yield f"{'.'.join(path)} has no effect, and is left out: vllm-ascend has removed it."
    if choice.ours:
        yield from _deployment(line)
        yield from _scheduler_keys(choice)
        yield from _class_keys(line, choice.keys)
        yield from _tenant_names(line, choice.keys)
        yield from _scheduler_flags(line, choice)
        return
    if config.ascend_scheduler_config and choice.keys.enabled is None:
        yield (
            f"{SCHEDULER} alone no longer selects a scheduler, so vLLM's runs. For ours, write "
            f'"{SCHEDULER}": {{"enabled": true}}.'
        )
    effective = {"enabled", *["cache"] * (choice.keys.cache.model_fields_set == {"sharing"})}
    unused = [f"{SCHEDULER}.{key}" for key in sorted(choice.keys.model_fields_set - effective)]
    if (turbo := config.ascend_turbo_graph_config) and turbo.chunked_prefill_enabled is not None:
        unused.append(f"{TURBO}.chunked_prefill_enabled")
    for key in unused:
        yield f'{key} has no effect: our scheduler is off. It needs "enabled": true in {SCHEDULER}.'


def _deployment(line: LaunchLine) -> Iterator[str]:
    key = ascend_keys.selecting_key(line.additional_config, ascend_keys.RECOMPUTE)
    if key and line.kv_role == "kv_producer":
        yield f"{key} has no effect on a prefill node: vllm-ascend ignores it there."


def _changed(section: Section, key: str) -> bool:
    return getattr(section, key) != type(section).model_fields[key].default


def _graph_keys(config: OurKeys) -> Iterator[str]:
    turbo, torchair = config.ascend_turbo_graph_config, config.torchair_graph_config
    for name, section in ((TURBO, turbo), (TORCHAIR, torchair)):
        if section and section.graph_batch_sizes and not section.enabled:
            yield f'{name}.graph_batch_sizes has no effect without "enabled": true beside it.'


def _scheduler_keys(choice: SchedulerChoice) -> Iterator[str]:
    keys: SchedulerKeys = choice.keys
    for number, pin in enumerate(keys.cache.pinned):
        if pin.text and os.path.isfile(pin.text):  # noqa: PTH113 (Path raises on a long text)
            yield (
                f"cache.pinned.{number} pins the words {pin.text!r}, not the file of that name. "
                f'For the file, write {{"file": "{pin.text}"}}.'
            )
    if not choice.chunking:
        fix = 'with chunking off. Set "chunked_prefill_enabled": true.'
        if keys.chunk_size:
            yield f"{SCHEDULER}.chunk_size has no effect {fix}"
        if has_slo(keys):
            yield f"{SCHEDULER}.slo orders prompts, but tpot_ms and itl_ms have no effect {fix}"
    by_deadline = keys.order is OrderName.DEADLINE or (keys.order is None and has_slo(keys))
    if _changed(keys.overload, "late_share") and not by_deadline:
        yield f'{SCHEDULER}.overload.late_share has no effect without "order": "deadline".'


def _weighs(line: LaunchLine, keys: SchedulerKeys) -> bool:
    return policy_name(line, keys) is PolicyName.WFQ or keys.cache.eviction is Eviction.WEIGHTED


def _class_keys(line: LaunchLine, keys: SchedulerKeys) -> Iterator[str]:
    def of_tenants(key: str) -> bool:
        return any(_changed(tenant, key) for tenant in keys.tenants.values())

    needs_priority = policy_name(line, keys) is not PolicyName.PRIORITY and '"policy": "priority"'
    needs_weights = not _weighs(line, keys) and '"policy": "wfq"'
    needs_partition = keys.cache.eviction is not Eviction.PARTITION and '"eviction": "partition"'
    needs_apart = sharing_of(line, keys) != "tenant" and '"sharing": "tenant"'
    for key, given, needed in (
        ("priority_order", _changed(keys, "priority_order"), needs_priority),
        ("preemption_threshold", _changed(keys, "preemption_threshold"), needs_priority),
        ("max_priority in tenants", of_tenants("max_priority"), needs_priority),
        ("priority in tenants", of_tenants("priority"), needs_priority),
        ("weight in tenants", of_tenants("weight"), needs_weights),
        ("kv_share in tenants", of_tenants("kv_share"), needs_partition),
        ("tenant in cache.pinned", any(pin.tenant for pin in keys.cache.pinned), needs_apart),
        ("cache.pinned", keys.cache.pinned, not line.model.render and "a tokenizer"),
    ):
        if given and needed:
            yield f"{key} has no effect without {needed}."


def _tenant_names(line: LaunchLine, keys: SchedulerKeys) -> Iterator[str]:
    listed = {name.casefold(): name for name in keys.tenants}
    for name in (*line.key_tenants, *(pin.tenant for pin in keys.cache.pinned if pin.tenant)):
        if name not in keys.tenants and (match := listed.get(name.casefold())):
            yield f"The tenant {name} does not get the settings of {match}: letter case counts."


def _scheduler_flags(line: LaunchLine, choice: SchedulerChoice) -> Iterator[str]:
    if line.chunked_prefill_flag is not None and line.chunked_prefill_flag != choice.chunking:
        flag = f"--{'' if line.chunked_prefill_flag else 'no-'}enable-chunked-prefill"
        yield (
            f"{flag} has no effect on our scheduler, whose chunking stays "
            f"{'on' if choice.chunking else 'off'}. Use chunked_prefill_enabled in {SCHEDULER}."
        )
    if line.has_unsafe_draft_table:
        yield (
            f"{DRAFT_TABLE} has no effect on our scheduler with this model: its state layers need "
            "drafts of one length."
        )
    for flag in line.scheduler_flags:
        yield f"{flag} has no effect on our scheduler. Use slo, chunk_size and order."
    if choice.documented and not line.model.family.lower().startswith("qwen"):
        yield (
            f"Chunked prefill is documented for the Qwen family, and {line.model.name} is of the "
            f"{line.model.family} family. It starts all the same."
        )

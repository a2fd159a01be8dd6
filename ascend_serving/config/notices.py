"""Warnings: every key or flag that is accepted and then does less than it says is named."""

from collections.abc import Iterator

from ascend_serving.config.classes import WEIGHTS, has_slo, policy_name
from ascend_serving.config.line import Line
from ascend_serving.config.schema import (
    SCHEDULER,
    TORCHAIR,
    TURBO,
    OurKeys,
    SchedulerKeys,
    Section,
)
from ascend_serving.config.toggle import Toggle
from ascend_serving.ops.device import Device
from ascend_serving.scheduler.cache.eviction import Eviction
from ascend_serving.scheduler.settings import OrderName, PolicyName

_OVERLAPS = "vLLM overlaps scheduling with the device instead"
_INERT_KEYS = {
    "max_long_partial_prefills": 'use "order": "shortest" to let short prompts overtake',
    "long_prefill_token_threshold": "use chunk_size to limit a step",
    "enable_pd_transfer": "prefill and decode share one set of seats",
    "decode_max_num_seqs": "use --max-num-seqs",
    "num_scheduler_steps": _OVERLAPS,
}


def notices(line: Line, config: OurKeys, toggle: Toggle) -> Iterator[str]:
    if "--num-scheduler-steps" in line.old_flags:
        yield f"--num-scheduler-steps has no effect: {_OVERLAPS}."
    if WEIGHTS in line.old_flags and not (toggle.ours and _weighs(line, toggle.keys)):
        yield f"{WEIGHTS} has no effect without --scheduling-policy wfq."
    if line.device is Device.NPU and line.kv_cache_dtype.startswith("fp8"):
        yield "An fp8 KV cache crashes on the Ascend 910B. Use a C8 checkpoint there instead."
    for key in line.additional_config:
        if key in SchedulerKeys.model_fields:
            yield f"{key} has no effect at the top level. Move it inside {SCHEDULER}."
    yield from _graph_keys(config)
    if toggle.ours:
        yield from _scheduler_keys(toggle)
        yield from _class_keys(line, toggle.keys)
        yield from _scheduler_flags(line, toggle)
        return
    unused = [f"{SCHEDULER}.{key}" for key in sorted(toggle.keys.model_fields_set - {"enabled"})]
    if (turbo := config.ascend_turbo_graph_config) and turbo.chunked_prefill_enabled is not None:
        unused.append(f"{TURBO}.chunked_prefill_enabled")
    for key in unused:
        yield f'{key} has no effect: our scheduler is off. It needs "enabled": true in {SCHEDULER}.'


def _changed(section: Section, key: str) -> bool:
    return getattr(section, key) != type(section).model_fields[key].default


def _graph_keys(config: OurKeys) -> Iterator[str]:
    turbo, torchair = config.ascend_turbo_graph_config, config.torchair_graph_config
    if torchair:
        for key in sorted(torchair.model_fields_set - {"enabled", "graph_batch_sizes"}):
            yield f"{TORCHAIR}.{key} has no effect: vllm-ascend has removed the TorchAir backend."
    for name, section in ((TURBO, turbo), (TORCHAIR, torchair)):
        if section and section.graph_batch_sizes and not section.enabled:
            yield f'{name}.graph_batch_sizes has no effect without "enabled": true beside it.'


def _scheduler_keys(toggle: Toggle) -> Iterator[str]:
    keys: SchedulerKeys = toggle.keys
    for key, why in _INERT_KEYS.items():
        if _changed(keys, key):
            yield f"{SCHEDULER}.{key} has no effect: {why}."
    if not toggle.chunking:
        fix = 'with chunking off. Set "chunked_prefill_enabled": true.'
        if keys.chunk_size:
            yield f"{SCHEDULER}.chunk_size has no effect {fix}"
        if has_slo(keys):
            yield f"{SCHEDULER}.slo orders prompts, but tpot_ms and itl_ms have no effect {fix}"
    by_deadline = keys.order is OrderName.DEADLINE or (keys.order is None and has_slo(keys))
    if _changed(keys.overload, "late_share") and not by_deadline:
        yield f'{SCHEDULER}.overload.late_share has no effect without "order": "deadline".'


def _weighs(line: Line, keys: SchedulerKeys) -> bool:
    return policy_name(line, keys) is PolicyName.WFQ or keys.cache.eviction is Eviction.WEIGHTED


def _class_keys(line: Line, keys: SchedulerKeys) -> Iterator[str]:
    def of_tenants(key: str) -> bool:
        return any(_changed(tenant, key) for tenant in keys.tenants.values())

    needs_priority = policy_name(line, keys) is not PolicyName.PRIORITY and '"policy": "priority"'
    needs_weights = not _weighs(line, keys) and '"policy": "wfq"'
    needs_partition = keys.cache.eviction is not Eviction.PARTITION and '"eviction": "partition"'
    for key, given, needed in (
        ("priority_order", _changed(keys, "priority_order"), needs_priority),
        ("preemption_threshold", _changed(keys, "preemption_threshold"), needs_priority),
        ("max_priority in tenants", of_tenants("max_priority"), needs_priority),
        ("weight in tenants", of_tenants("weight"), needs_weights),
        ("kv_share in tenants", of_tenants("kv_share"), needs_partition),
        ("tenant in cache.pinned", any(pin.tenant for pin in keys.cache.pinned), needs_partition),
        ("cache.pinned", keys.cache.pinned, not line.model.render and "a tokenizer"),
    ):
        if given and needed:
            yield f"{key} has no effect without {needed}."


def _scheduler_flags(line: Line, toggle: Toggle) -> Iterator[str]:
    if line.chunked_prefill_flag is not None and line.chunked_prefill_flag != toggle.chunking:
        flag = (
            "--enable-chunked-prefill"
            if line.chunked_prefill_flag
            else "--no-enable-chunked-prefill"
        )
        yield (
            f"{flag} has no effect on our scheduler, whose chunking stays "
            f"{'on' if toggle.chunking else 'off'}. Use chunked_prefill_enabled in {SCHEDULER}."
        )
    for flag in line.scheduler_flags:
        yield f"{flag} has no effect on our scheduler. Use chunk_size and order."
    documented = toggle.chunking and toggle.keys.constraints == "modelarts"
    if documented and not line.model.family.lower().startswith("qwen"):
        yield (
            f"Chunked prefill is documented for the Qwen family, and {line.model.name} is of the "
            f"{line.model.family} family. It starts all the same."
        )

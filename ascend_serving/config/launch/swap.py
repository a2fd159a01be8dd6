"""The KV cache's tier in host memory, which swap uses too, through vLLM's offloading connector."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.launch.line import LaunchLine
from ascend_serving.config.schema import SchedulerKeys
from ascend_serving.ops.device import Device

MODE, SPACE = "--preemption-mode", "--swap-space"
_DEFAULT_GIB = 4
# `auto` leaves the rest to the processes, and to the page cache while the weights load.
_AUTO_SHARE, _MOST_AUTO_BYTES = 0.5, 128 << 30
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SIZE = re.compile(r"\s*(\d{1,6}(?:\.\d*)?|\.\d+)\s*(?:([mgt])i?b?)?\s*", re.IGNORECASE)
_UNITS = {"m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


@dataclass(frozen=True)
class Swap:
    host_bytes: int = 0  # for the whole replica; 0 recomputes
    warnings: list[str] = field(default_factory=list)


def plan_swap(line: LaunchLine, keys: SchedulerKeys, prefix_caching: bool) -> Swap:
    mode = str(line.old_flags.get(MODE, keys.preemption_mode)).strip().lower()
    space = line.old_flags.get(SPACE)
    size = _SIZE.fullmatch(str(_DEFAULT_GIB if space is None else space))
    if mode not in ("swap", "recompute"):
        raise LaunchError(f"{MODE} is {mode!r}. Use recompute or swap.")
    if size is None:
        raise LaunchError(f"{SPACE} is {space!r}. Give GiB for each card, such as 16.")
    per_card = int(float(size[1]) * _UNITS[(size[2] or "g").lower()])

    unused = [] if space is None else [f"{SPACE} {space} has no effect: nothing is swapped."]
    asked = f"{MODE} swap" if MODE in line.old_flags else '"preemption_mode": "swap"'
    lost, zero = "preempted requests recompute", SPACE
    if (gib := keys.cache.host_gib) is not None:
        if line.emulates_host or not gib:
            return Swap()
        asked, lost, zero = "cache.host_gib", "evicted prompts are computed again", "it"
        unused = [] if space is None else [f"{SPACE} {space} has no effect: {asked} wins."]
        per_card = _bytes_a_card(line, gib)
    elif mode == "recompute":
        if keys.preemption_mode == "swap":
            unused.append(f'"preemption_mode": "swap" has no effect: {MODE} recompute wins.')
        return Swap(0, unused if per_card else [])
    causes = {
        "the CPU platform keeps its cache in host memory already": line.device is Device.CPU,
        "it needs prefix caching, which is off": not prefix_caching,
        f"the KV cache is quantised ({line.model.kv_quantised_by})": line.model.kv_quantised_by,
        "--kv-transfer-config or --kv-offloading-size selects another connector": line.kv_connector,
        f"{zero} is 0": not per_card,
    }
    if line.device is Device.NPU:
        causes |= _npu_causes(line)
    if why := [cause for cause, applies in causes.items() if applies]:
        return Swap(0, [f"{asked} has no effect, and {lost}: {'; '.join(why)}.", *unused])
    cards = line.tensor_parallel * line.pipeline_parallel
    return Swap(per_card * cards, unused if gib else [])


def _bytes_a_card(line: LaunchLine, gib: float | str) -> int:
    """Several servers may share a host, so `auto` goes by the memory that is still available."""
    if not isinstance(gib, str):
        return int(gib * _UNITS["g"])
    texts = (Path(name).read_text().strip() for name in CONTAINER_LIMITS if Path(name).exists())
    room = min([psutil.virtual_memory().available, *(int(n) for n in texts if n.isdigit())])
    return min(_MOST_AUTO_BYTES, int(_AUTO_SHARE * room / line.cards_on_host))


def _npu_causes(line: LaunchLine) -> dict[str, bool]:
    """vllm-ascend takes a server with our connector for both a prefill and a decode node."""
    return {
        "under pipeline parallelism vllm-ascend would not pass sampled tokens between stages": (
            line.pipeline_parallel > 1
        ),
        "the 310P has no KV connectors": line.is_310p,
        "FlashComm2 refuses a KV connector that loads": line.flashcomm2,
        "it would make the checkpoint's W8A8_MIX layers static": line.model.quantised_by_role,
        "context parallelism with a KV connector needs another cache layout": line.context_parallel,
        "enable_sparse_sfa_c8 would lose its fused attention prologue": bool(
            line.additional_config.get("enable_sparse_sfa_c8")
        ),
    }

"""What we use of vllm-ascend, and what differs between its versions."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ascend_serving.config.modelarts.ascend_keys import KeyPath
from ascend_serving.engine.compat.symbol import Symbol

IS_310P = Symbol("vllm_ascend.device.device_config:is_310p()", "vllm_ascend.utils:is_310p()")
SEQUENCE_PARALLEL = Symbol("vllm_ascend.utils:enable_sp(vllm_config)")
FLASHCOMM2 = Symbol("vllm_ascend.utils:flashcomm2_enable()", before="0.30")
# The settings are dataclasses in the versions that reject a key which is not one of the fields.
_SETTINGS = "vllm_ascend.ascend_config:{}.__pydantic_fields__"
TOP_LEVEL_KEYS = Symbol(_SETTINGS.format("AscendConfig"), since="0.35")
SCHEDULER_KEYS = Symbol(_SETTINGS.format("SchedulerConfig"), since="0.35")
COMPILATION_KEYS = Symbol(_SETTINGS.format("AscendCompilationConfig"), since="0.35")


def on_npu() -> bool:
    from vllm.platforms import current_platform

    return current_platform.device_type == "npu"


def is_310p() -> bool:
    return on_npu() and IS_310P.get()()


def asks_for_flashcomm2(config: Mapping[str, Any]) -> bool:
    """Before vllm-ascend has read the line. As there, the key wins over the variable."""
    if on_npu() and not FLASHCOMM2.exists:
        return False
    variable = os.environ.get("VLLM_ASCEND_FLASHCOMM2_PARALLEL_SIZE", "0")
    size = str(config.get("enable_flashcomm2_parallel_size", variable)).strip()
    return size not in ("0", "False")


def shards_layer_inputs(vllm_config: Any) -> bool:
    return SEQUENCE_PARALLEL.get()(vllm_config) or (FLASHCOMM2.exists and FLASHCOMM2.get()())


def rejected(paths: Iterable[KeyPath]) -> tuple[KeyPath, ...]:
    """Those of these keys that would stop the loaded vllm-ascend from starting."""
    if not (on_npu() and TOP_LEVEL_KEYS.exists):
        return ()
    known = {
        # The keys of `scheduler_config` are still read at the top level, where they used to be.
        (): TOP_LEVEL_KEYS.get() | SCHEDULER_KEYS.get(),
        ("scheduler_config",): SCHEDULER_KEYS.get(),
        ("ascend_compilation_config",): COMPILATION_KEYS.get(),
    }
    return tuple(path for path in paths if path[-1] not in known[path[:-1]])


def swap_connector(host_bytes: int) -> Any:
    """The KV transfer settings that keep a copy of the cached blocks in host memory."""
    from vllm.config import KVTransferConfig
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    name = "SimpleCPUOffloadConnector"
    settings = {"cpu_bytes_to_use": host_bytes}
    if on_npu():
        # vLLM's own class copies with CUDA, and vllm-ascend 0.35 no longer replaces it.
        connector = KVConnectorFactory.get_connector_class_by_name(name)
        if not connector.__module__.startswith("vllm_ascend."):
            name, settings = "OffloadingConnector", settings | {"offload_prompt_only": False}
    return KVTransferConfig(
        kv_connector=name, kv_role="kv_both", kv_connector_extra_config=settings
    )


class TimedOps:
    """What `doctor` times. These load kernels, so they stand apart from a launch's check."""

    ROPE = Symbol(
        "vllm_ascend.ops.rotary_embedding:rope_forward_oot"
        "(positions, query, key, cos_sin_cache, head_size, rotary_dim, is_neox_style)"
    )
    PREPARE_TRITON = Symbol("vllm_ascend.ops.triton.triton_utils:init_device_properties_triton()")
    LOAD_CUSTOM_OPS = Symbol("vllm_ascend.utils:enable_custom_op()")


def vendor_op(op: str) -> Callable[..., Any]:
    """The op behind vllm-ascend's layer, since the layer itself needs a running worker."""
    import torch

    if op == "rope":
        TimedOps.PREPARE_TRITON.get()()
        rope = TimedOps.ROPE.get()
        return lambda p, q, k, table, size, neox: rope(p, q, k, table, size, size, neox)
    if op == "add_rms_norm" and TimedOps.LOAD_CUSTOM_OPS.get()():
        fused = torch.ops._C_ascend.npu_add_rms_norm_bias
        return lambda x, residual, weight, eps: fused(x, residual, weight, None, eps)
    return getattr(torch.ops.npu, f"npu_{op}")

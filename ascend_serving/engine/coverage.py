"""Where a launch needs the vendor's layer in place of one of our ops, and why."""

import os
from typing import Any

from ascend_serving.errors import UserError
from ascend_serving.ops.device import Device
from ascend_serving.ops.registry import OPS

SWITCH = "ASCEND_SERVING_OPS"
_NORMS = ("rms_norm", "add_rms_norm")


def switched_off() -> bool:
    value = os.environ.get(SWITCH, "on").strip().lower()
    if value not in ("", "on", "1", "true", "off", "0", "false"):
        raise UserError(f"{SWITCH}={value} is not understood. Use on or off.")
    return value in ("off", "0", "false")


def left_to_vendor(config: Any, device: Device, model: Any) -> dict[str, str]:
    reasons: dict[str, str] = {}

    def leave(ops: tuple[str, ...], why: str, applies: Any) -> None:
        if applies:
            reasons.update(dict.fromkeys(ops, why))

    compiled = bool(config.compilation_config.mode)
    passes = config.compilation_config.pass_config
    leave((*_NORMS, "swiglu"), "it is fused with quantisation", config.quant_config is not None)
    leave(_NORMS, "sequence parallelism rewrites it", compiled and passes.enable_sp)
    if device is Device.CUDA:
        leave(_NORMS, "it is fused with all-reduce", compiled and passes.fuse_allreduce_rms)
        leave(
            ("rms_norm", "rope"),
            "they are fused with each other",
            compiled and passes.enable_qk_norm_rope_fusion,
        )
    if device is Device.NPU:
        from vllm_ascend.utils import enable_sp

        extra = config.additional_config
        fusions = extra.get("ascend_compilation_config", {}) if compiled else {}
        norms_heads = any(hasattr(module, "q_norm") for module in model.modules())
        prefetches = extra.get("weight_prefetch_config", {}).get("enabled")
        leave(("rms_norm", "swiglu"), "it prefetches weights", prefetches)
        leave(("add_rms_norm", "rope"), "FlashComm shards its input", enable_sp(config))
        leave(("add_rms_norm",), "it is fused with all-reduce", fusions.get("fuse_allreduce_rms"))
        leave(
            ("rope",),
            "it is fused with the Q and K norms",
            norms_heads and fusions.get("fuse_qknorm_rope"),
        )
    leave(OPS, "VLLM_BATCH_INVARIANT is set", os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0")
    return reasons

"""Where a launch needs the vendor's layer in place of one of our ops, and why."""

import os
from enum import Enum
from typing import Any

from ascend_serving.engine.compat import ascend
from ascend_serving.engine.compat.worker import SEQUENCE_PARALLEL_PASS
from ascend_serving.errors import UserError
from ascend_serving.ops.device import Device
from ascend_serving.ops.registry import OPS

SWITCH = "ASCEND_SERVING_OPS"
FUSED_BY_INDUCTOR = "Inductor fuses it with its neighbours"
_NORMS = ("rms_norm", "add_rms_norm")


class OpsMode(str, Enum):
    AUTO = "auto"
    ON = "on"
    OFF = "off"


_SPELLINGS = {
    **dict.fromkeys(("", "auto"), OpsMode.AUTO),
    **dict.fromkeys(("on", "1", "true"), OpsMode.ON),
    **dict.fromkeys(("off", "0", "false"), OpsMode.OFF),
}


def ops_mode() -> OpsMode:
    value = os.environ.get(SWITCH, "").strip().lower()
    if value not in _SPELLINGS:
        raise UserError(f"{SWITCH}={value} is not understood. Use auto, on or off.")
    return _SPELLINGS[value]


def left_by_environment() -> dict[str, str]:
    """The part of `left_to_vendor` that holds for any launch."""
    if ops_mode() is OpsMode.OFF:
        return dict.fromkeys(OPS, f"{SWITCH} is off")
    if os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0":
        return dict.fromkeys(OPS, "VLLM_BATCH_INVARIANT is set")
    return {}


def left_to_vendor(config: Any, device: Device, model: Any) -> dict[str, str]:
    reasons: dict[str, str] = {}

    def leave(ops: tuple[str, ...], why: str, applies: Any) -> None:
        if applies:
            reasons.update(dict.fromkeys(ops, why))

    compilation, speculation = config.compilation_config, config.speculative_config
    compiled, passes = bool(compilation.mode), compilation.pass_config
    if ops_mode() is OpsMode.AUTO:
        leave(OPS, FUSED_BY_INDUCTOR, compiled and compilation.backend == "inductor")
        leave(OPS, "nodes that start apart cannot share a race", spans_launches(config))
    leave((*_NORMS, "swiglu"), "it is fused with quantisation", config.quant_config is not None)
    shards_norms = compiled and SEQUENCE_PARALLEL_PASS.read(passes, False)
    leave(_NORMS, "sequence parallelism rewrites it", shards_norms)
    # The draft model shares the target's rope layer, and ignores what that layer returns.
    leave(("rope",), "DFlash needs it in place", speculation and speculation.method == "dflash")
    if device is Device.CUDA:
        leave(_NORMS, "it is fused with all-reduce", compiled and passes.fuse_allreduce_rms)
        leave(
            ("rms_norm", "rope"),
            "they are fused with each other",
            compiled and passes.enable_qk_norm_rope_fusion,
        )
    if device is Device.NPU:
        extra = config.additional_config
        fusions = extra.get("ascend_compilation_config", {}) if compiled else {}
        prefetches = extra.get("weight_prefetch_config", {}).get("enabled")
        shards = ascend.shards_layer_inputs(config)
        leave(("rms_norm", "swiglu"), "it prefetches weights", prefetches)
        leave(("add_rms_norm", "rope"), "FlashComm shards its input", shards)
        leave(("add_rms_norm",), "it is fused with all-reduce", fusions.get("fuse_allreduce_rms"))
        leave(
            ("rms_norm", "rope"),
            "they are fused with each other",
            fusions.get("fuse_qknorm_rope") and _normalises_heads(model),
        )
    return reasons | left_by_environment()


def spans_launches(config: Any) -> bool:
    """Whether a replica spans nodes. One launched without our keys would never join a gather."""
    return config.parallel_config.nnodes_within_dp > 1


def _normalises_heads(model: Any) -> bool:
    """By size, since models have many names for their Q and K norms."""
    layers = list(model.modules())
    heads = {layer.head_size for layer in layers if hasattr(layer, "cos_sin_cache")}
    return any(
        layer.hidden_size in heads for layer in layers if hasattr(layer, "variance_size_override")
    )

"""What our ops patch in vLLM's workers, on every device."""

import hashlib
from collections.abc import Callable
from typing import Any

from ascend_serving.engine.compat.symbol import Symbol

WORKER_WRAPPER = Symbol("vllm.v1.worker.worker_base:WorkerWrapperBase")
COMPILE_KEY = Symbol(
    "vllm.config:VllmConfig.compile_factors(self, ...)",
    "vllm.config:VllmConfig.compute_hash(self, ...)",
)
LAYER_FORWARD = Symbol("vllm.model_executor.custom_op:CustomOp._forward_method")
SEQUENCE_PARALLEL_PASS = Symbol("vllm.config.compilation:PassConfig.enable_sp", before="0.35")
# Norms are told from other layers by this attribute.
NORM_MARK = Symbol("vllm.model_executor.layers.layernorm:RMSNorm.variance_size_override")


def on_load_model(load_model: Callable[..., Any]) -> None:
    """The wrapper has no such method of its own: it passes unknown names on to its worker."""
    if WORKER_WRAPPER.exists:
        WORKER_WRAPPER.get().load_model = load_model


def extended_compile_key(key: str | dict[str, Any], ops: list[str]) -> str | dict[str, Any]:
    """The key is a hash in older versions, and the factors of one in newer."""
    if isinstance(key, dict):
        return key | {"ascend_serving_ops": ops}
    return hashlib.sha256(f"{key}{ops}".encode()).hexdigest()[: len(key)]


def layer_forward(layer: Any) -> Callable[..., Any]:
    """The implementation that a vLLM `CustomOp` layer chose for this platform."""
    return layer._forward_method


def set_layer_forward(layer: Any, forward: Callable[..., Any]) -> None:
    layer._forward_method = forward

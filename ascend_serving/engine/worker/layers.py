"""Put our ops on the serving path, in each worker, once the model is loaded.

The vendor's layer objects stay, with their weights and extra paths, and only their forward changes.
So we register no name that vllm-ascend has taken, and any call that we do not cover goes to them.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ascend_serving.engine.compat.worker import layer_forward, set_layer_forward
from ascend_serving.ops.device import Device
from ascend_serving.ops.race import Heat, race
from ascend_serving.ops.registry import Function, implementation
from ascend_serving.ops.selfcheck import DTYPES, Case

# By exact class: a subclass, such as the 310P's or a multimodal rope, computes something else.
_NORMS = {"RMSNorm", "AscendRMSNorm"}
# In a model that vLLM builds from `transformers`, which adds the residual itself.
_NORMS_WITHOUT_RESIDUAL = {"TPAwareRMSNorm"}
_ACTIVATIONS = {"SiluAndMul", "AscendSiluAndMul"}
_ROPES = {
    "RotaryEmbedding",
    "Llama3RotaryEmbedding",
    "YaRNScalingRotaryEmbedding",
    "AscendRotaryEmbedding",
    "AscendYaRNRotaryEmbedding",
}
# The layer does not know its width.
_SWIGLU_WIDTH = 1376


def cases_in(model: torch.nn.Module, dtype: torch.dtype) -> dict[Case, Any]:
    """Each op and size that the model could use, with one layer that would use it."""
    return {case: layer for layer in model.modules() for case in _cases_of(layer, dtype)}


def install_ops(
    model: torch.nn.Module, dtype: torch.dtype, device: Device, chosen: Collection[Case]
) -> None:
    for layer in model.modules():
        if cases := [case for case in _cases_of(layer, dtype) if case in chosen]:
            set_layer_forward(layer, _forward(layer, cases, device))


def race_in_layer(layer: Any, case: Case, device: Device, on: str) -> list[Heat]:
    """Race the forward that we would install against the one that the layer has."""
    ours, vendor = _forward(layer, [case], device), layer_forward(layer)
    return race(ours, vendor, partial(_layer_inputs, layer, case, on), on)


def _cases_of(layer: Any, dtype: torch.dtype) -> list[Case]:
    kind = type(layer).__name__ if dtype in DTYPES else None
    if kind in _NORMS and _is_plain_norm(layer, dtype):
        return [Case(op, layer.hidden_size, dtype) for op in ("rms_norm", "add_rms_norm")]
    if kind in _NORMS_WITHOUT_RESIDUAL and _is_plain_norm(layer, dtype):
        return [Case("rms_norm", layer.hidden_size, dtype)]
    if kind in _ACTIVATIONS:
        return [Case("swiglu", _SWIGLU_WIDTH, dtype)]
    if kind in _ROPES and layer.cos_sin_cache.dtype == dtype:
        return [Case("rope", layer.head_size, dtype, layer.rotary_dim, layer.is_neox_style)]
    return []


def _is_plain_norm(layer: Any, dtype: torch.dtype) -> bool:
    unbiased = getattr(layer, "bias", None) is None
    whole = layer.variance_size_override is None
    return unbiased and whole and layer.has_weight and layer.weight.dtype == dtype


def _layer_inputs(layer: Any, case: Case, on: str, tokens: int) -> tuple[Any, ...]:
    """The op's inputs, less those that the layer holds itself."""
    inputs = case.inputs(tokens, on)
    if case.op == "rope":
        positions, query, key, *_ = inputs
        return positions % len(layer.cos_sin_cache), query, key
    return inputs if case.op == "swiglu" else inputs[:-2]


def _forward(layer: Any, cases: list[Case], device: Device) -> Function:
    ops = {case.op: implementation(case.op, device) for case in cases}
    if "swiglu" in ops:
        return ops["swiglu"]
    if "rope" in ops:
        return _rope_forward(layer, ops["rope"])
    return _norm_forward(layer, ops.get("rms_norm"), ops.get("add_rms_norm"))


def _norm_forward(layer: Any, norm: Function | None, add_norm: Function | None) -> Function:
    vendor, dtype = layer_forward(layer), layer.weight.dtype

    def forward(x: Tensor, residual: Tensor | None = None) -> Any:
        if x.dtype == dtype:
            if residual is None and norm is not None:
                return norm(x, layer.weight, layer.variance_epsilon)
            if residual is not None and add_norm is not None and residual.dtype == dtype:
                return add_norm(x, residual, layer.weight, layer.variance_epsilon)
        return vendor(x, residual)

    return forward


def _rope_forward(layer: Any, rope: Function) -> Function:
    vendor, dtype = layer_forward(layer), layer.cos_sin_cache.dtype
    size, neox = layer.head_size, layer.is_neox_style

    def forward(
        positions: Tensor, query: Tensor, key: Tensor | None = None, *more: Any, **named: Any
    ) -> Any:
        plain = not more and not named and positions.dim() == 1 and query.dim() == 2
        if plain and key is not None and key.dim() == 2 and query.dtype == dtype:
            return rope(positions, query, key, layer.cos_sin_cache, size, neox)
        return vendor(positions, query, key, *more, **named)

    return forward

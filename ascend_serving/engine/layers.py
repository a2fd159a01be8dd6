"""Put our ops on the serving path, in each worker, once the model is loaded.

The vendor's layer objects stay, with their weights and extra paths, and only their forward changes.
So we register no name that vllm-ascend has taken, and any call that we do not cover goes to them.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.logger import init_logger

from ascend_serving.engine import seams
from ascend_serving.ops.device import Device
from ascend_serving.ops.registry import BACKENDS, Function, implementation
from ascend_serving.ops.selfcheck import DTYPES, Case, self_check

logger = init_logger("vllm.ascend_serving")

# By exact class: a subclass, such as the 310P's or a multimodal rope, computes something else.
_NORMS = {"RMSNorm", "AscendRMSNorm"}
_ACTIVATIONS = {"SiluAndMul", "AscendSiluAndMul"}
_ROPES = {
    "RotaryEmbedding",
    "Llama3RotaryEmbedding",
    "YaRNScalingRotaryEmbedding",
    "AscendRotaryEmbedding",
    "AscendYaRNRotaryEmbedding",
}
_SWIGLU_CHECK_WIDTH = 1376

# Gives the function to use for a case, or None for the vendor's.
Pick = Callable[[Case], Function | None]


def install_ops(
    model: torch.nn.Module, dtype: torch.dtype, device: Device, on: str, excluded: dict[str, str]
) -> dict[str, str]:
    """Check each op on the torch device `on`, and use those that pass. Returns what runs where."""
    placed: dict[str, str] = {}

    @cache
    def pick(case: Case) -> Function | None:
        if case.op in excluded:
            placed[case.op] = f"vendor ({excluded[case.op]})"
            return None
        function = implementation(case.op, device)
        if fault := self_check(case, function, on):
            logger.error(
                "Our %s failed its self-check on %s at width %d in %s: %s. The vendor's layer "
                "takes over. Please report this with the output of `ascend-serving doctor --json`.",
                case.op, on, case.width, case.dtype, fault,
            )  # fmt: skip
            placed[case.op] = "vendor (ours failed its self-check)"
            return None
        placed.setdefault(case.op, BACKENDS[device])
        return function

    for layer in model.modules() if dtype in DTYPES else ():
        kind = type(layer).__name__
        if kind in _NORMS and _is_plain_norm(layer, dtype):
            seams.set_layer_forward(layer, _norm_forward(layer, pick))
        elif kind in _ACTIVATIONS and (swiglu := pick(Case("swiglu", _SWIGLU_CHECK_WIDTH, dtype))):
            seams.set_layer_forward(layer, swiglu)
        elif kind in _ROPES and layer.cos_sin_cache.dtype == dtype:
            seams.set_layer_forward(layer, _rope_forward(layer, pick))
    return placed


def _is_plain_norm(layer: Any, dtype: torch.dtype) -> bool:
    unbiased = getattr(layer, "bias", None) is None
    whole = layer.variance_size_override is None
    return unbiased and whole and layer.has_weight and layer.weight.dtype == dtype


def _norm_forward(layer: Any, pick: Pick) -> Function:
    vendor, dtype = seams.layer_forward(layer), layer.weight.dtype
    norm = pick(Case("rms_norm", layer.hidden_size, dtype))
    add_norm = pick(Case("add_rms_norm", layer.hidden_size, dtype))

    def forward(x: Tensor, residual: Tensor | None = None) -> Any:
        if x.dtype == dtype:
            if residual is None and norm is not None:
                return norm(x, layer.weight, layer.variance_epsilon)
            if residual is not None and add_norm is not None and residual.dtype == dtype:
                return add_norm(x, residual, layer.weight, layer.variance_epsilon)
        return vendor(x, residual)

    return forward


def _rope_forward(layer: Any, pick: Pick) -> Function:
    vendor, dtype = seams.layer_forward(layer), layer.cos_sin_cache.dtype
    size, neox = layer.head_size, layer.is_neox_style
    rope = pick(Case("rope", size, dtype, layer.rotary_dim, neox))
    if rope is None:
        return vendor

    def forward(
        positions: Tensor, query: Tensor, key: Tensor | None = None, *more: Any, **named: Any
    ) -> Any:
        plain = not more and not named and positions.dim() == 1 and query.dim() == 2
        if plain and key is not None and query.dtype == dtype:
            return rope(positions, query, key, layer.cos_sin_cache, size, neox)
        return vendor(positions, query, key, *more, **named)

    return forward

"""Which implementation of each op a device uses."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from . import activation, norm, rotary
from .device import Device

Function = Callable[..., Any]

_IMPLEMENTATIONS: dict[str, tuple[Function, Function, Function]] = {
    "rms_norm": (norm.rms_norm, norm.rms_norm_npu, norm.rms_norm_cuda),
    "add_rms_norm": (norm.add_rms_norm, norm.add_rms_norm_npu, norm.add_rms_norm_cuda),
    "swiglu": (activation.swiglu, activation.swiglu_npu, activation.swiglu_cuda),
    "rope": (rotary.rope, rotary.rope_npu, rotary.rope_cuda),
}
OPS = tuple(_IMPLEMENTATIONS)
BACKENDS = {Device.CPU: "pytorch", Device.NPU: "torch_npu", Device.CUDA: "triton"}

_ROPE = "(Tensor positions, Tensor query, Tensor key, Tensor cos_sin, int head_size, bool neox)"
_library = torch.library.Library("ascend_serving", "FRAGMENT")


def implementation(op: str, device: Device) -> Function:
    """The CPU's is the reference."""
    _load(device)
    return _IMPLEMENTATIONS[op][list(BACKENDS).index(device)]


@cache
def _load(device: Device) -> None:
    """Register as torch ops whatever `torch.compile` could not trace through."""
    if device is Device.NPU:
        import_module("torch_npu")
    elif device is Device.CUDA:
        from . import kernels

        _define(
            "rms_norm(Tensor x, Tensor weight, float eps) -> Tensor",
            kernels.rms_norm,
            lambda x, *_: x.new_empty(x.shape),
        )
        _define(
            "add_rms_norm(Tensor x, Tensor residual, Tensor weight, float eps) -> (Tensor, Tensor)",
            kernels.add_rms_norm,
            lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)),
        )
        _define(
            "swiglu(Tensor x) -> Tensor",
            kernels.swiglu,
            lambda x: x.new_empty((*x.shape[:-1], x.shape[-1] // 2)),
        )
        _define(f"rope{_ROPE} -> (Tensor, Tensor)", kernels.rope, _like_query_and_key)


def _define(schema: str, run: Function, shapes: Function) -> None:
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ascend_serving::{name}", shapes, lib=_library)


def _like_query_and_key(_: Tensor, query: Tensor, key: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape)

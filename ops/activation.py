"""SwiGLU: `silu(gate) * up`, where gate and up are the two halves of the last dimension."""

import torch
from torch import Tensor
from torch.nn import functional


def swiglu(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return functional.silu(x[..., :half]) * x[..., half:]


def swiglu_npu(x: Tensor) -> Tensor:
    if x.numel() == 0:
        return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))
    return torch.ops.npu.npu_swiglu(x)


def swiglu_cuda(x: Tensor) -> Tensor:
    return torch.ops.ascend_serving.swiglu(x)

"""RMS normalisation over the last dimension, alone and after a residual add.

Neither op changes its inputs.
"""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    scaled = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return scaled.to(x.dtype) * weight


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum: the next layer's residual."""
    total = x + residual
    return rms_norm(total, weight, eps), total


def rms_norm_npu(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.numel() == 0:
        return torch.empty_like(x)
    return torch.ops.npu.npu_rms_norm(x, weight, eps)[0]


def add_rms_norm_npu(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    if x.numel() == 0:
        return torch.empty_like(x), torch.empty_like(x)
    normed, _, total = torch.ops.npu.npu_add_rms_norm(x, residual, weight, eps)
    return normed, total


def rms_norm_cuda(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.ops.ascend_serving.rms_norm(x, weight, eps)


def add_rms_norm_cuda(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    return torch.ops.ascend_serving.add_rms_norm(x, residual, weight, eps)

"""RMS normalisation over the last dimension, alone and after a residual add.

Neither op changes its inputs. The references round where vLLM's own PyTorch layers do, so on the
CPU the choice between them never changes a token.
"""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _normalised(x.float(), eps).to(x.dtype) * weight


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum: the next layer's residual."""
    total = x.float() + residual
    return _normalised(total, eps).to(x.dtype) * weight, total.to(x.dtype)


def _normalised(wide: Tensor, eps: float) -> Tensor:
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)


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

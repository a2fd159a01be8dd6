"""SwiGLU: `silu(gate) * up`, where gate and up are the two halves of the last dimension."""

from torch import Tensor
from torch.nn import functional


def swiglu(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return functional.silu(x[..., :half]) * x[..., half:]

"""A linear layer for the CPU, whose result for a row does not depend on the rows beside it."""

from collections.abc import Callable

import torch
from torch import Tensor

# With AMX, oneDNN sums a batch of more rows than this in another order.
_AMX_ROWS = 32


def packed_linear(weight: Tensor) -> Callable[[Tensor, Tensor | None], Tensor]:
    """Stores the weights in oneDNN's layout once, where `linear` would convert them every call."""
    if weight.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return _in_fp32(weight)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
    outputs = len(weight)
    multiply = torch.ops.mkldnn._linear_pointwise.default

    def linear(x: Tensor, bias: Tensor | None) -> Tensor:
        # oneDNN sums a lone row in another order, which in bf16 would change a lone request's text.
        if x.dtype == torch.bfloat16 and x.shape[:-1] == (1,):
            return multiply(torch.cat((x, x)), packed, bias, "none", [], "")[:1]
        return multiply(x, packed, bias, "none", [], "")

    def in_tiles(x: Tensor, bias: Tensor | None) -> Tensor:
        tiles = [linear(rows, bias) for rows in x.reshape(-1, x.shape[-1]).split(_AMX_ROWS)]
        return torch.cat(tiles).reshape(*x.shape[:-1], outputs)

    on_amx = weight.dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()
    return in_tiles if on_amx else linear


def _in_fp32(weight: Tensor) -> Callable[[Tensor, Tensor | None], Tensor]:
    """For a processor on which oneDNN has no bf16, such as one with AVX2 alone."""
    wide = packed_linear(weight.float())
    return lambda x, bias: wide(x.float(), None if bias is None else bias.float()).to(x.dtype)

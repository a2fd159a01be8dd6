"""Rotary position embedding.

`query` and `key` are `[tokens, heads * head_size]`. Row p of `cos_sin` holds the cosines, then the
sines, of position p; if it is narrower than a head, the rest of each head passes through. `neox`
pairs element i with i + half, otherwise neighbours pair up. The inputs are not changed.
"""

import torch
from torch import Tensor


def rope(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin: Tensor, head_size: int, neox: bool
) -> tuple[Tensor, Tensor]:
    width = cos_sin.shape[-1]
    cos, sin = cos_sin.index_select(0, positions).unsqueeze(1).float().chunk(2, dim=-1)
    halves = (slice(0, width // 2), slice(width // 2, width))
    first, second = halves if neox else (slice(0, width, 2), slice(1, width, 2))

    # One pass over both, since at decode sizes the cost is per call.
    both = torch.cat((query, key), dim=-1)
    heads = both.unflatten(-1, (-1, head_size))
    a, b = heads[..., first], heads[..., second]
    heads[..., first], heads[..., second] = a * cos - b * sin, b * cos + a * sin
    return both[:, : query.shape[-1]], both[:, query.shape[-1] :]


def rope_npu(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin: Tensor, head_size: int, neox: bool
) -> tuple[Tensor, Tensor]:
    return torch.ops.ascend_serving.rope_npu(positions, query, key, cos_sin, head_size, neox)


def rope_cuda(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin: Tensor, head_size: int, neox: bool
) -> tuple[Tensor, Tensor]:
    return torch.ops.ascend_serving.rope(positions, query, key, cos_sin, head_size, neox)


def rotate_with_atb(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin: Tensor, head_size: int, neox: bool
) -> tuple[Tensor, Tensor]:
    """The body of `rope_npu`. The NPU's op works in place, on dense and wholly rotary heads."""
    import torch_npu

    width = cos_sin.shape[-1]
    dense = torch.contiguous_format
    results = [x.clone(memory_format=dense) for x in (query, key)]
    if len(positions) and width == head_size:
        torch_npu._npu_rotary_embedding(positions, *results, width, cos_sin, neox)
    elif len(positions):
        parts = [x.unflatten(-1, (-1, head_size))[..., :width] for x in results]
        copies = [part.clone(memory_format=dense).flatten(1) for part in parts]
        torch_npu._npu_rotary_embedding(positions, *copies, width, cos_sin, neox)
        for part, rotated in zip(parts, copies, strict=True):
            part.copy_(rotated.view_as(part))
    return results[0], results[1]

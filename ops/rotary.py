"""Rotary position embedding.

`query` and `key` are `[tokens, heads * head_size]`. Row p of `cos_sin` holds the cosines, then the
sines, of position p; if it is narrower than a head, the rest of each head passes through. `neox`
pairs element i with i + half, otherwise neighbours pair up. The inputs are not changed.
"""

import torch
from torch import Tensor

# `npu_mrope` takes only rows of angles that are a multiple of this many bytes long.
_MROPE_ALIGNMENT = 64


def rope(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin: Tensor, head_size: int, neox: bool
) -> tuple[Tensor, Tensor]:
    width = cos_sin.shape[-1]
    cos, sin = cos_sin.index_select(0, positions).unsqueeze(1).chunk(2, dim=-1)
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
    """Neither op here needs ATB, which the A5 lacks."""
    if len(positions) == 0:
        return torch.empty_like(query), torch.empty_like(key)
    width, mode = cos_sin.shape[-1], "half" if neox else "interleave"
    if width * cos_sin.dtype.itemsize % _MROPE_ALIGNMENT == 0:
        # One launch looks up the angles and turns both tensors. `npu_apply_rotary_pos_emb` would
        # need the angles gathered and widened first, in every layer.
        return torch.ops.npu.npu_mrope(
            positions, query, key, cos_sin, head_size, mrope_section=[0, 0, 0], rotary_mode=mode
        )

    angles = cos_sin.index_select(0, positions)[None, :, None].chunk(2, dim=-1)
    cos, sin = (torch.cat((x, x), dim=-1) if neox else x.repeat_interleave(2, -1) for x in angles)

    def turn(x: Tensor) -> Tensor:
        heads = x.unflatten(-1, (-1, head_size))
        turned = torch.ops.npu.npu_rotary_mul(heads[None, ..., :width], cos, sin, mode)[0]
        return torch.cat((turned, heads[..., width:]), dim=-1).flatten(1)

    return turn(query), turn(key)


def rope_cuda(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin: Tensor, head_size: int, neox: bool
) -> tuple[Tensor, Tensor]:
    return torch.ops.ascend_serving.rope(positions, query, key, cos_sin, head_size, neox)

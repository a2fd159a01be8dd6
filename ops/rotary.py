"""Rotary position embedding.

`query` and `key` are `[tokens, heads * head_size]`. Row p of `cos_sin` holds the cosines, then the
sines, of position p; if it is narrower than a head, the rest of each head passes through. `neox`
pairs element i with i + half, otherwise neighbours pair up. A device may rotate in place, so use
only the returned tensors.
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

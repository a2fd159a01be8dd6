"""Causal attention over a paged KV cache, in PyTorch, for the CPU.

The cache is `[blocks, block_size, kv_heads, 2, head_size]`: a token's key lies beside its value, so
one gather fetches both. Every layer of a step has the same batch, so its layout is worked out once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# Decodes share a call until their padding would cost about as much as another call.
_MAX_PADDING_TOKENS = 256
# Bounds the gathered copy, so that it is still in the processor's cache when it is read.
_MAX_GROUP_TOKENS = 4096
# A prompt attends in tiles, so that its mask does not grow with the square of its length.
_TILE_TOKENS = 256


@dataclass(frozen=True)
class Group:
    """Sequences that attend in one call: several decodes, or one tile of a prompt."""

    rows: Tensor | slice
    blocks: Tensor  # [sequences, blocks]
    mask: Tensor  # added to the scores


def lay_out(
    query_starts: Sequence[int],
    lengths: Sequence[int],
    block_table: Tensor,
    block_size: int,
    dtype: torch.dtype,
    window: int | None = None,
) -> list[Group]:
    """Sequence i has the queries in `query_starts[i:i + 2]`: the last of its `lengths[i]`."""

    def blocks(members: list[int], length: int) -> Tensor:
        return block_table[members, : -(-length // block_size)]

    def mask(positions: Tensor, length: int) -> Tensor:
        distance = positions.unsqueeze(-1) - torch.arange(length)
        hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
        return torch.zeros(hidden.shape, dtype=_working(dtype)).masked_fill_(hidden, -torch.inf)

    groups, decodes = [], []
    for i, length in enumerate(lengths):
        start, end = query_starts[i : i + 2]
        if end - start == 1:
            decodes.append(i)
        elif end > start:
            # An earlier tile's mask is a corner of the last tile's, so they share its memory.
            last = mask(torch.arange(length - min(_TILE_TOKENS, end - start), length), length)
            for stop in range(end, start, -_TILE_TOKENS):
                first, later = max(start, stop - _TILE_TOKENS), end - stop
                corner = last[first - stop :, later:]
                groups.append(Group(slice(first, stop), blocks([i], length - later), corner))
    for members in _by_length(decodes, lengths):
        rows, longest = torch.tensor([query_starts[i] for i in members]), lengths[members[0]]
        positions = torch.tensor([lengths[i] - 1 for i in members]).view(-1, 1, 1)
        groups.append(Group(rows, blocks(members, longest), mask(positions, longest)))
    return groups


def _working(dtype: torch.dtype) -> torch.dtype:
    """The precision of the sums, whose order depends on how a prompt is cut into steps.

    Even in fp32 that order now and then changes how a result rounds to 16 bits. Later layers
    magnify the change until a token differs. In fp64 it is too small to reach the rounding.
    """
    return torch.float64 if dtype.itemsize == 2 else dtype


def _by_length(sequences: list[int], lengths: Sequence[int]) -> Iterator[list[int]]:
    """Runs of similar length, each with its longest first."""
    run: list[int] = []
    padding = 0
    for i in sorted(sequences, key=lambda i: -lengths[i]):
        longest = lengths[run[0] if run else i]
        padding += longest - lengths[i]
        if run and (padding > _MAX_PADDING_TOKENS or longest * len(run) >= _MAX_GROUP_TOKENS):
            yield run
            run, padding = [], 0
        run.append(i)
    if run:
        yield run


def write_kv(cache: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> None:
    cache.flatten(0, 1).index_copy_(0, slots, torch.stack((key, value), dim=2))


def paged_attention(
    query: Tensor, cache: Tensor, groups: Sequence[Group], scale: float, out: Tensor
) -> None:
    """Fill `out`. It and `query` are `[tokens, heads, head_size]`."""
    kv_heads, _, head_size = cache.shape[-3:]
    for group in groups:
        sequences, length, working = len(group.blocks), group.mask.shape[-1], group.mask.dtype
        gathered = cache.index_select(0, group.blocks.view(-1))
        gathered = gathered.view(sequences, -1, kv_heads, 2, head_size)[:, :length].to(working)
        key, value = gathered.permute(3, 0, 2, 1, 4)
        queries = query[group.rows].to(working)
        if isinstance(group.rows, slice):
            queries = queries.transpose(0, 1).unsqueeze(0)
            result = scaled_dot_product_attention(
                queries, key, value, group.mask, scale=scale, enable_gqa=True
            )
            out[group.rows] = result[0].transpose(0, 1)
        else:
            # Heads that share a KV head pose as its queries, so that it is read once.
            queries = queries.view(sequences, kv_heads, -1, head_size)
            result = scaled_dot_product_attention(queries, key, value, group.mask, scale=scale)
            out.index_copy_(0, group.rows, result.reshape(sequences, -1, head_size).to(out.dtype))

"""Causal attention over a paged KV cache, in PyTorch, for the CPU.

The cache is `[blocks, block_size, 2, kv_heads, head_size]`: a token's key lies beside its value, so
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


@dataclass(frozen=True)
class Group:
    """Sequences that attend in one call: several decodes, or one prompt chunk."""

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

    def group(rows: Tensor | slice, members: list[int], positions: Tensor) -> Group:
        blocks = block_table[members, : -(-lengths[members[0]] // block_size)]
        distance = positions.unsqueeze(-1) - torch.arange(blocks.shape[1] * block_size)
        hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
        mask = torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return Group(rows, blocks, mask)

    groups, decodes = [], []
    for i, length in enumerate(lengths):
        start, end = query_starts[i : i + 2]
        if end - start == 1:
            decodes.append(i)
        elif end > start:
            groups.append(group(slice(start, end), [i], torch.arange(length - end + start, length)))
    for members in _by_length(decodes, lengths):
        rows = torch.tensor([query_starts[i] for i in members])
        last = torch.tensor([lengths[i] - 1 for i in members])
        groups.append(group(rows, members, last.view(-1, 1, 1)))
    return groups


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
    cache.flatten(0, 1).index_copy_(0, slots, torch.stack((key, value), dim=1))


def paged_attention(
    query: Tensor, cache: Tensor, groups: Sequence[Group], scale: float, out: Tensor
) -> None:
    """Fill `out`. It and `query` are `[tokens, heads, head_size]`."""
    kv_heads, head_size = cache.shape[-2:]
    for group in groups:
        sequences = group.blocks.shape[0]
        gathered = cache.index_select(0, group.blocks.view(-1))
        key, value = gathered.view(sequences, -1, 2, kv_heads, head_size).permute(2, 0, 3, 1, 4)
        if isinstance(group.rows, slice):
            queries = query[group.rows].transpose(0, 1).unsqueeze(0)
            result = scaled_dot_product_attention(
                queries, key, value, group.mask, scale=scale, enable_gqa=True
            )
            out[group.rows] = result[0].transpose(0, 1)
        else:
            # Heads that share a KV head pose as its queries, so that it is read once.
            queries = query.index_select(0, group.rows).view(sequences, kv_heads, -1, head_size)
            result = scaled_dot_product_attention(queries, key, value, group.mask, scale=scale)
            out.index_copy_(0, group.rows, result.reshape(sequences, -1, head_size))

"""The runner's bookkeeping kernels, in NumPy. Each has the arguments of the C++ op it replaces.

`rows` gives the row of each of the batch's requests in the runner's tables, and `starts` the place
of its first token in the step. A step has few requests, so a loop over them beats tensor calls.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor


def _spans(rows: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    for row, (start, end) in zip(rows.tolist(), pairwise(starts.tolist()), strict=False):
        yield row, start, end


def _token_rows(rows: Tensor, starts: Tensor) -> Tensor:
    return rows.repeat_interleave(starts[: len(rows) + 1].diff())


def gather_block_table(
    table: Tensor, out: Tensor, rows: Tensor, lengths: Tensor, _padded_rows: int
) -> None:
    source, target, used = table.numpy(), out.numpy(), lengths.numpy()
    for place, row in enumerate(rows.tolist()):
        target[place, : used[row]] = source[row, : used[row]]


def map_slots(
    table: Tensor,
    slots: Tensor,
    rows: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    slots.fill_(padding)
    if enabled:
        owners = _token_rows(rows, starts)
        positions = positions[: len(owners)]
        blocks = table[owners, positions // block_size].long()
        slots[: len(owners)] = blocks * block_size + positions % block_size


def write_positions(
    rows: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    before, target, ends = computed.numpy(), positions.numpy(), lengths.numpy()
    ends[len(rows) :] = 0
    for place, (row, start, end) in enumerate(_spans(rows, starts)):
        ends[place] = before[row] + end - start
        target[start:end] = np.arange(before[row], ends[place])


def write_mrope_positions(
    positions: Tensor,
    prompt_positions: Tensor,
    offsets: Tensor,
    rows: Tensor,
    starts: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    axes = len(positions)
    for row, start, end in _spans(rows, starts):
        places = torch.arange(end - start) + computed[row]
        if computed[row] < prefill_lengths[row]:
            positions[:, start:end] = prompt_positions[axes * row : axes * (row + 1), places]
        else:
            positions[:, start:end] = places + offsets[row]


def write_prefill_inputs(
    inputs: Tensor,
    _for_draft_models: Tensor,
    rows: Tensor,
    starts: Tensor,
    tokens: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    target, known, before = inputs.numpy(), tokens.numpy(), computed.numpy()
    for row, start, end in _spans(rows, starts):
        if before[row] < prefill_lengths.numpy()[row]:
            target[start:end] = known[row, before[row] : before[row] + end - start]


def write_decode_inputs(
    inputs: Tensor,
    rows: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prefill_lengths: Tensor,
    *_drafts: object,
) -> Tensor:
    """Returns the place of each request's last token."""
    target, last, prefills = inputs.numpy(), last_sampled.numpy(), prefill_lengths.numpy()
    for length, (row, start, end) in zip(lengths.tolist(), _spans(rows, starts), strict=True):
        if length - (end - start) >= prefills[row]:
            target[start] = last[row, 0]
    return starts[1 : len(rows) + 1].long() - 1


def next_prompt_tokens(
    count: int, starts: Tensor, rows: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    """The token that follows each of the step's, where one is known."""
    result = torch.zeros(count, dtype=torch.int64)
    for row, start, end in _spans(rows, starts):
        following = tokens[row, computed[row] + 1 :][: end - start]
        result[start : start + len(following)] = following
    return result


def record_samples(
    rows: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    _token_counts: None,
    sampled: Tensor,
    kept: Tensor,
    rejected: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    lengths: Tensor,
) -> None:
    """An earlier pipeline stage has counted its tokens already, and passes no `starts`."""
    scheduled = [0] * len(rows) if starts is None else starts.diff().tolist()
    known, ends = tokens.numpy(), lengths.numpy()
    requests = zip(rows.tolist(), sampled.tolist(), kept.tolist(), rejected.tolist(), strict=True)
    for place, (row, new, count, dropped) in enumerate(requests):
        if row < 0:  # The request has left since.
            continue
        if count:
            last_sampled.numpy()[row, 0] = new[count - 1]
            room = known[row, ends[row] : ends[row] + count]  # The context may end first.
            room[:] = new[: len(room)]
            ends[row] += len(room)
        computed.numpy()[row] += scheduled[place] - dropped

"""Send a prompt to the rank that has had most of it, unless that rank's backlog costs more."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

SLOTS = 1 << 21  # a mark may overwrite an older one, as a cache evicts it
_RECENT_PROMPTS = 64
_ODD = np.uint64(0x9E3779B97F4A7C15)  # spreads marks that are close together over the table


class Affinity:
    """A prompt comes as a mark for each `grain` tokens. Equal marks mean equal prefixes."""

    def __init__(self, grain: int, table: NDArray[np.uint64] | None = None) -> None:
        self._grain = grain
        self._table = np.zeros(SLOTS, np.uint64) if table is None else table
        self._new_tokens = 0.0  # of a recent prompt, which no rank had

    def choose(self, marks: Sequence[int], tokens: int, loads: Sequence[float]) -> int | None:
        """`loads` are in requests. None if all ranks have had as much of it."""
        keys = _keys(marks, range(len(loads)))
        found = self._table[_slots(keys)] == keys
        had = self._grain * (found * np.arange(1, len(marks) + 1)).max(axis=1, initial=0)
        weight = _RECENT_PROMPTS if self._new_tokens else 1
        self._new_tokens += (max(self._grain, tokens - had.max()) - self._new_tokens) / weight
        if had.min() == had.max():
            return None
        return int(np.argmin(np.multiply(loads, self._new_tokens) - had))

    def sent(self, marks: Sequence[int], rank: int) -> None:
        keys = _keys(marks, [rank])
        self._table[_slots(keys)] = keys


def _keys(marks: Sequence[int], ranks: Sequence[int]) -> NDArray[np.uint64]:
    """A row for each rank."""
    spread = np.array([mark % (1 << 64) for mark in marks], np.uint64) * _ODD
    return ((spread ^ (spread >> np.uint64(29))) + np.array(ranks, np.uint64)[:, None] + 1) * _ODD


def _slots(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return keys >> np.uint64(65 - SLOTS.bit_length())

"""Each request's block ids, in a temporary file: they are nearly all of a long trace."""

import tempfile
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_MASK = (1 << 63) - 1


@dataclass(frozen=True)
class Prefixes(Sequence[list[int]]):
    ids: Any
    spans: Any  # for each request, where its ids start and end

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Prefixes(self.ids, self.spans[index])
        return self.ids[slice(*self.spans[index])].tolist()


class PrefixWriter:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it is closed by `in_order`)
        self._ends = array("q", [0])

    def add(self, ids: Iterable[int]) -> None:
        packed = array("q", [id_ & _MASK for id_ in ids])
        self._file.write(packed)
        self._ends.append(self._ends[-1] + len(packed))

    def in_order(self, order: Any) -> Prefixes:
        with self._file as file:
            file.write(bytes(8))  # an empty file cannot be mapped
            file.flush()
            ends = np.asarray(self._ends)
            spans = np.stack([ends[order], ends[1:][order]], axis=1)
            return Prefixes(np.memmap(file, np.int64, "r"), spans)

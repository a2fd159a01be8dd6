"""A queue kept in order of a rank, so that a step reads only its head."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from itertools import count
from typing import Any, Generic, TypeVar

T = TypeVar("T", bound=Hashable)
# A step weighs at most this many jobs of a queue, which bounds its work.
WINDOW = 32


class RankedQueue(Generic[T]):
    def __init__(self) -> None:
        self._entries: list[tuple[Any, int, T]] = []
        self._keys: dict[T, tuple[Any, int]] = {}
        self._ties = count()

    def put(self, item: T, rank: float | tuple[float, float]) -> None:
        """Add the item, or move it. Equal ranks keep their order of entry."""
        self.discard(item)
        key = self._keys[item] = (rank, next(self._ties))
        insort(self._entries, (*key, item))

    def discard(self, item: T) -> None:
        if (key := self._keys.pop(item, None)) is not None:
            del self._entries[bisect_left(self._entries, key)]

    @property
    def first(self) -> T:
        return self._entries[0][2]

    def after(self, rank: float) -> Iterator[T]:
        first = bisect_left(self._entries, (rank,))
        return (self._entries[place][2] for place in range(first, len(self._entries)))

    def sample(self) -> dict[T, float]:
        """A window's worth of the items, with how many each stands for. The first are all there."""
        half = WINDOW // 2
        head, rest = self._entries[:half], max(0, len(self._entries) - half)
        spread = self._entries[half :: 1 + rest // half]
        return {item: 1.0 for *_, item in head} | {item: rest / len(spread) for *_, item in spread}

    def __contains__(self, item: T) -> bool:
        return item in self._keys

    def __iter__(self) -> Iterator[T]:
        return (item for _, _, item in self._entries)

    def __len__(self) -> int:
        return len(self._entries)

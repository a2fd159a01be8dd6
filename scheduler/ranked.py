"""A queue kept in order of a number, so that a step reads only its head."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count

from .job import Job


class RankedQueue:
    def __init__(self) -> None:
        self._entries: list[tuple[float, int, Job]] = []
        self._keys: dict[Job, tuple[float, int]] = {}
        self._ties = count()

    def put(self, job: Job, rank: float) -> None:
        """Add the job, or move it. Equal ranks keep their order of entry."""
        self.discard(job)
        key = self._keys[job] = (rank, next(self._ties))
        insort(self._entries, (*key, job))

    def discard(self, job: Job) -> None:
        if (key := self._keys.pop(job, None)) is not None:
            del self._entries[bisect_left(self._entries, key)]

    def __contains__(self, job: Job) -> bool:
        return job in self._keys

    def __iter__(self) -> Iterator[Job]:
        return (job for _, _, job in self._entries)

    def __len__(self) -> int:
        return len(self._entries)

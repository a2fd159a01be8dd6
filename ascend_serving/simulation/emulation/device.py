"""When each step starts and ends. As on a card, launching one returns at once."""

import time
from random import Random
from typing import Any

import torch

from ascend_serving.profiles.profile import Profile
from ascend_serving.scheduler.cost.model import Work


class Device:
    """`ranks` is the process group of the ranks in lock-step, if there are several."""

    def __init__(self, profile: Profile, ranks: Any = None) -> None:
        self._profile, self._ranks = profile, ranks
        self._noise = Random(0)  # Every rank draws at every step, so they all draw alike.
        self._free_at = 0.0

    def launch(self, work: Work) -> tuple[float, float]:
        """The step's start and end. It begins when every rank has launched it."""
        first, *peers = (Work(*row) for row in self._from_every_rank(list(work)))
        seconds = self._profile.draw(first, self._noise, peers)
        start = max(time.monotonic(), self._free_at)
        self._free_at = start + seconds
        return start, self._free_at

    def _from_every_rank(self, row: list[int]) -> list[list[int]]:
        if self._ranks is None:
            return [row]
        rows = torch.zeros(self._ranks.size(), len(row), dtype=torch.int64)
        rows[self._ranks.rank()] = torch.tensor(row)
        torch.distributed.all_reduce(rows, group=self._ranks)
        return rows.tolist()


def sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.monotonic()))

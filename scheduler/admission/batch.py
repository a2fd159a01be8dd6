"""On a decode node a prompt costs no prefill, but it lengthens every step until it ends."""

from collections.abc import Iterable

from ..job import Job
from ..step.bids import AIM
from ..step.offers import NextStep


class BatchRoom:
    """The decodes, and those that will join them once their KV has come."""

    def __init__(self, step: NextStep, loading: Iterable[Job], tpot: float) -> None:
        self._work, self._cost = step.decodes, step.cost
        self._seconds = AIM * tpot * step.tokens_each
        for job in loading:
            self.add(job)

    def takes(self, job: Job) -> bool:
        work = self._work.with_chunk(job.prefill - 1, 1)
        return not self._work.tokens or self._cost.predict(work) <= self._seconds

    def add(self, job: Job) -> None:
        self._work = self._work.with_chunk(job.prefill - 1, 1)

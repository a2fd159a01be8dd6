"""The order of the bids: most missed targets averted for each second of prefill."""

from collections.abc import Iterator
from itertools import chain, islice

from ..job import Job
from ..step.bids import Bids
from .arrival import ByArrival
from .ranked import WINDOW


class ByBid(ByArrival):
    """Only those nearest to a limit bid: the oldest, and the next whose deadlines come."""

    def rank(self, job: Job) -> float:
        return job.arrival + job.ttfts[-1]

    def candidates(self, bids: Bids) -> Iterator[Job]:
        oldest, in_time = iter(self._queue), self._queue.after(bids.start)
        weighed = dict.fromkeys([*islice(oldest, WINDOW // 4), *islice(in_time, WINDOW)])
        rest = (job for job in self._queue if job not in weighed)
        owed = self._queue.first if bids.late_first and bids.is_late(self._queue.first) else None
        return chain(sorted(weighed, key=lambda job: (job is not owed, -bids.rate(job))), rest)

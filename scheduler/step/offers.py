"""The steps that the waiting prompts could fill, in a dozen sizes, and what they bid for each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from ..cost.model import SAME_COST, CostModel, Work
from ..job import Job
from .bids import Bids
from .charges import LESSER
from .choice import Offer

# Each is about 1.4 times the last, and from 128 on a whole number of an NPU's tiles.
STEP_SIZES = sorted({16, 32, 64, 128, *(size << n for size in (256, 384) for n in range(8))})
_LEAST_SECONDS = 1e-6  # before any step has been timed


@dataclass
class NextStep:
    cost: CostModel
    decodes: Work
    max_tokens: int
    min_chunk: int
    tokens_each: float = 1.0  # what a decode is expected to gain: more with speculation

    def time(self, prefill: int) -> float:
        work = self.decodes.with_chunk(0, prefill)
        return self.cost.predict(work) if work.tokens else 0.0

    @cached_property
    def plain(self) -> float:
        """With no prefill. A busy device seldom runs such a step, so a small chunk bounds it."""
        return min(self.time(0), self.time(self.min_chunk))

    @cached_property
    def chunks(self) -> list[int]:
        """The amounts of prefill that are worth trying, as far as their cost can be predicted."""
        taken, trusted = self.decodes.tokens, max(self.cost.trusted_tokens, self.min_chunk)
        most = max(1, min(self.max_tokens - taken, trusted))
        return [
            *(size - taken for size in STEP_SIZES if self.min_chunk <= size - taken < most),
            most,
        ]

    @property
    def cheapest_chunk(self) -> int:
        """The least prefill whose tokens add about as little to the step as any."""
        each = {tokens: (self.time(tokens) - self.plain) / tokens for tokens in self.chunks}
        least = max(0.0, min(each.values()))
        return next(tokens for tokens in each if each[tokens] <= SAME_COST * least)


def offers_of(step: NextStep, jobs: Sequence[Job], bids: Bids, longest: float) -> Iterator[Offer]:
    """Up to the first that is over `longest`, or that has all of the jobs' tokens."""
    weights = [1 if job.urgency >= jobs[0].urgency else LESSER for job in jobs]
    rates = [bids.rate(job) * weight for job, weight in zip(jobs, weights, strict=True)]
    # A job may be behind one that bids less. It can start only once that one has.
    rates = list(accumulate(reversed(rates), max))[::-1]
    most = min(sum([job.to_compute for job in jobs]), step.chunks[-1])
    ends = [*(end for end in step.chunks if end < most), most]

    # Of the jobs that are in the step whole:
    work, taken, bid, prefill, waited = step.decodes, 0, 0.0, 0.0, 0.0
    deadlines: list[tuple[float, float]] = []
    seconds = _LEAST_SECONDS
    for job, rate, weight in zip(jobs, rates, weights, strict=True):
        first, size, needs = job.computes_from, job.to_compute, bids.work(job)
        waited += bids.start - job.arrival
        own = [(due, weight) for due in bids.deadlines(job)]
        while ends and (tokens := ends[0] - taken) <= size:
            # Sizes are learned apart, so noise can make a larger one look quicker.
            seconds = max(seconds, step.cost.predict(work.with_chunk(first, tokens)))
            end, part = bids.start + step.cost.at_worst(seconds), needs * tokens / size
            made_late = sum([w for due, w in deadlines + own * (tokens == size) if due < end])
            yield Offer(seconds, bid + rate * part - made_late, prefill + part, waited)
            ends = ends[1:] if seconds <= longest else []
        work, taken = work.with_chunk(first, size), taken + size
        bid, prefill, deadlines = bid + rate * needs, prefill + needs, deadlines + own

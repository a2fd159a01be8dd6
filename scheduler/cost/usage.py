"""Where the device's time goes: to whom in one step, and to what while prompts wait."""

from collections import defaultdict
from collections.abc import Container, Mapping

from ..job import Job, Payer
from .model import CostModel, Work

# Older steps count for less, by a factor of e in this many seconds of the device's time. Deadlines
# need the pace of the moment; a request's decodes come long after its start.
_RECENT_SECONDS, _LONG_SECONDS = 1.0, 30.0
_MIN_PREFILL_SHARE = 0.01


class StepParts:
    """A step's work, and the predicted seconds of each prompt and tenant in it."""

    def __init__(
        self, cost: CostModel, scheduled: Mapping[Job, int], decoding: Container[Job], drafts: int
    ):
        self.prompts: dict[Job, float] = {}
        self.tenants: defaultdict[Payer, float] = defaultdict(float)
        decoders: defaultdict[Payer, list[Job]] = defaultdict(list)
        work = Work(drafts=drafts)
        for job, tokens in scheduled.items():
            if job in decoding:
                decoders[job.tenant, job.urgency].append(job)
            else:
                work = work.with_chunk(job.computed - tokens, tokens)
                self.prompts[job] = cost.prefill_time(job.computed - tokens, tokens)
                self.tenants[job.tenant, job.urgency] += self.prompts[job]
        for payer, jobs in decoders.items():
            tokens = sum(map(scheduled.__getitem__, jobs))
            context = sum([job.computed for job in jobs])
            work = work._replace(decodes=work.decodes + tokens, context=work.context + context)
            self.tenants[payer] += cost.decode_time(tokens, context)
        self.work = work


class Usage:
    def __init__(self) -> None:
        self.prefill_share = 1.0
        self.step_time = 0.0
        self._overhead = self._starts = 0.0

    def record(self, seconds: float, prefill: float, withheld: float, starts: int) -> None:
        keep = _LONG_SECONDS / (seconds + _LONG_SECONDS)
        self._overhead = keep * self._overhead + seconds - prefill - withheld
        self._starts = keep * self._starts + starts

    def record_full(self, seconds: float, prefill: float) -> None:
        """Only a step that left prompts waiting shows how much of the device they can get."""
        if seconds:
            weight = seconds / (seconds + _RECENT_SECONDS)
            share = max(_MIN_PREFILL_SHARE, min(1.0, prefill / seconds))
            self.prefill_share += weight * (share - self.prefill_share)
            self.step_time += weight * (seconds - self.step_time)

    @property
    def job_overhead(self) -> float:
        """The device time that a request takes besides its prefill: mostly its decodes."""
        return max(0.0, self._overhead) / (self._starts + 1)

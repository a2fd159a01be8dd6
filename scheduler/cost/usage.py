"""Where the device's time goes: to whom in one step, and to what while prompts wait."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

from ..job import TYPICAL_OUTPUT, Job, Payer
from .model import CostModel, Work

HISTORY = 512  # the finished requests by which later ones are judged
_MEMORY_SECONDS = 30.0  # a request's decodes come long after its start
# While prompts wait, this part of the device's time may go unused for the decodes' sake, for free.
_SPARE = 0.2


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
        self.answer = float(TYPICAL_OUTPUT)  # the mean length
        self.withheld = 0.0  # prefill time given up for the decodes' sake, beyond the free part
        self.owed_to_late = 0.0  # seconds of prefill
        self._answers = 1
        self._overhead = self._starts = 0.0

    def answered(self, tokens: int) -> None:
        self._answers = min(self._answers + 1, HISTORY)
        self.answer += (tokens - self.answer) / self._answers

    def answer_beside(self, running: Iterable[Job]) -> float:
        """The first answers to end are the shortest, so until many have, the running count too."""
        if self._answers == HISTORY:
            return self.answer
        written = sum([job.generated for job in running if not job.background])
        return self.answer + written / self._answers

    def record(self, seconds: float, prefill: float, unused: float, starts: int) -> None:
        """A step while prompts waited. They got `prefill` of it, and could have had `unused`."""
        keep = _MEMORY_SECONDS / (seconds + _MEMORY_SECONDS)
        self._overhead = keep * self._overhead + seconds - prefill - unused
        self._starts = keep * self._starts + starts
        self.withheld = max(0.0, self.withheld + unused - _SPARE * seconds)

    def shared(self, prefill: float, to_late: float, share: float) -> None:
        """In overload `max_ttft` recedes as the backlog grows, so it no longer ends every wait."""
        owed = self.owed_to_late + share * prefill - to_late
        # Spare time that they got must not count against their share later.
        self.owed_to_late = max(owed, -to_late) if to_late else owed

    def caught_up_to(self, oldest_wait: float) -> None:
        """Nothing is owed to prompts that have been served."""
        self.withheld = min(self.withheld, oldest_wait)

    def allowed(self, job: Job) -> float:
        """The time that its targets give a request with an answer of the mean length."""
        return job.ttfts[-1] + self.answer * min(job.tpots[:1], default=0.0)

    @property
    def job_overhead(self) -> float:
        """The device time that a request takes besides its prefill: mostly its decodes."""
        return max(0.0, self._overhead) / (self._starts + 1)

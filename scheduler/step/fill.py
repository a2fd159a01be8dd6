"""Give one step's room to the candidates, in order.

A job with an obstacle of its own is passed over. Seats and memory are everyone's obstacle, so
nobody is admitted past a job that waits for them.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import chain

from ..admission.engine import Remote
from ..admission.reason import NO_ROOM, Reason
from ..admission.seats import Admission, cheapest_to_lose
from ..admission.turns import Turns
from ..job import Job
from .chunks import Chunks, WholePrompts


@dataclass
class Fill:
    step: Chunks | WholePrompts
    admission: Admission
    turns: Turns
    now: float
    loading: Collection[Job]

    passed: dict[Job, Reason] = field(default_factory=dict)
    loads: list[Job] = field(default_factory=list)
    never_fit: list[Job] = field(default_factory=list)
    _without_encoder: list[Job] = field(default_factory=list)  # its cache has no room for them

    def run(self, candidates: Iterable[Job], refused: Collection[Job]) -> Reason:
        """Returns the limit that ended the step.

        Those whose last grant the engine left unused come last, for this one step.
        """
        in_order = chain((job for job in candidates if job not in refused), refused)
        limit = next(filter(None, map(self._serve, in_order)), self.step.limit)
        if limit in NO_ROOM:
            # Those who are admitted go on, since only their end frees seats and memory.
            for job in sorted(self.admission.prefilling, key=lambda job: job.background):
                if self._serve(job):
                    break
        if self._without_encoder and not self.admission.displaced:
            self._break_encoder_deadlock()
        return limit

    def _break_encoder_deadlock(self) -> None:
        """A chunk may need two images at once, so half-done prompts can wait on each other."""
        holders = self.admission.view.stuck_encoder_holders(self._without_encoder)
        if holders and len(holders) > 1:
            self.admission.displaced.append(min(holders, key=cheapest_to_lose))
        elif holders is not None:  # nothing but its own images is in its way
            self.never_fit = holders or self._without_encoder

    def _serve(self, job: Job) -> Reason | None:
        """Returns a limit if nobody behind this job may be served."""
        seen = job in self.step.grants or job in self.passed or job in self.loads
        if seen or job in self.loading or job in self.admission.displaced:
            return None
        if len(self.step.grants) >= self.admission.settings.max_prefills:
            return Reason.PREFILL_REQUESTS
        if job.background and not all(other.background for other in self.step.grants):
            return Reason.BACKGROUND  # it would delay their first tokens
        return self._grant(job) if job.admitted else self._admit(job)

    def _admit(self, job: Job) -> Reason | None:
        admission, view = self.admission, self.admission.view
        if job.lora is not None and not admission.has_lora_slot(job):
            self.passed[job] = Reason.LORA_SLOTS
            self.turns.blocked(job, Reason.LORA_SLOTS, self.now)
            return None
        if awaited := self._awaited(job):
            # It lends its place in the order to the job that it waits for.
            self.passed[job], other = awaited
            return self._serve(other)
        shared_blocks = view.lookup(job)
        if leader := view.leader(job, admission.prefilling):
            self.passed[job] = Reason.SHARED_PREFIX
            return self._serve(leader) or (self.step.limit if self.step.full else None)
        blocks = admission.engine.blocks_for(job.prefill) - shared_blocks
        victims: dict[Job, int] | None = {}
        if obstacle := admission.obstacle(job, blocks):
            victims = admission.victims(job, blocks, self.step.grants)
        if victims is None:
            return obstacle

        remote = view.ask_connector(job)
        limit = None
        if remote is Remote.ASK_AGAIN:
            self.passed[job] = Reason.INPUT
            self.turns.discard(job)
        elif remote is Remote.LOADS:
            self.loads.append(job)
        else:
            limit = self._grant(job)
        if remote is Remote.LOADS or job in self.step.grants:
            admission.admit(job, blocks, victims)
        return limit

    def _awaited(self, job: Job) -> tuple[Reason, Job] | None:
        """Another job whose turn it is at something that this one would use."""
        for reason, uses in (
            (Reason.LORA_SLOTS, job.lora is not None),
            (Reason.ENCODER_CACHE, self.admission.view.needs_encoder(job)),
        ):
            if uses and (other := self.turns.ahead_of(job, reason, self.now)):
                return reason, other
        return None

    def _grant(self, job: Job) -> Reason | None:
        step, view, order = self.step, self.admission.view, self.admission.order
        if (job.late or job.deadline == math.inf) and not order.outranks_some(job):
            step.slow_down(job)
        if not (offered := step.offer(job)):
            return step.limit
        if tokens := view.accepts(job, offered):
            step.add(job, tokens)
            step.full |= (
                offered < job.remaining and offered - tokens < self.admission.engine.min_chunk
            )
            return None
        if view.accepts(job, job.remaining):  # the step has no room for a whole block
            if step.grants:
                return step.limit
            self.passed[job] = step.limit
        else:
            self.passed[job] = Reason.ENCODER_CACHE
            self._without_encoder.append(job)
            self.turns.blocked(job, Reason.ENCODER_CACHE, self.now)
        return None

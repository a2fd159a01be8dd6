"""Give one step's room to the candidates, in order.

A job with an obstacle of its own is passed over. Seats are everyone's obstacle. Past a job that
waits for memory go only those that will not delay it.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import chain, islice

from ..admission.reason import NO_MEMORY, NO_ROOM, Reason
from ..admission.seats import Admission, Victims, cheapest_to_lose
from ..admission.turns import Turns
from ..job import Job
from ..order.ranked import WINDOW
from .chunks import Chunks, WholePrompts


@dataclass
class Fill:
    step: Chunks | WholePrompts
    admission: Admission
    turns: Turns
    now: float

    passed: dict[Job, Reason] = field(default_factory=dict)
    loads: list[Job] = field(default_factory=list)
    never_fit: list[Job] = field(default_factory=list)
    _stopped: tuple[Job, int] | None = None  # the last that found no room, and its blocks
    _without_encoder: list[Job] = field(default_factory=list)  # its cache has no room for them

    def run(self, candidates: Iterable[Job], refused: Collection[Job]) -> Reason:
        """Returns the limit that ended the step.

        Those whose last grant the engine left unused come last, for this one step.
        """
        in_order = chain((job for job in candidates if job not in refused), refused)
        limit = next(filter(None, map(self._serve, in_order)), self.step.limit)
        if limit in NO_ROOM:
            blocked = self._stopped
            # Those who are admitted go on, since only their end frees seats and memory.
            admitted = (*self.admission.prefilling, *self.admission.landed)
            for job in sorted(admitted, key=lambda job: job.background):
                if self._serve(job):
                    break
            if blocked and limit in NO_MEMORY:
                self.passed[blocked[0]] = limit
                limit = self._backfill(*blocked, islice(in_order, WINDOW)) or limit
        elif Reason.SEATS in self.passed.values() and not self.admission.prefilling:
            limit = Reason.SEATS
        if self._without_encoder and not self.admission.displaced:
            self._break_encoder_deadlock()
        return limit

    def _backfill(self, blocked: Job, blocks: int, behind: Iterable[Job]) -> Reason | None:
        """Serve those that fit in the memory that the blocked job will not need."""
        admission, reason = self.admission, self.passed[blocked]
        spare = admission.spare_beside(blocked, blocks)
        for job in behind if spare > 0 else ():
            if job.admitted or job in self.step.grants:
                continue
            if (size := admission.forecast.blocks_at_end(job)) > spare:
                self.passed.setdefault(job, reason)
            elif limit := self._serve(job):
                return limit
            else:
                spare -= size
        return None

    def _break_encoder_deadlock(self) -> None:
        """A chunk may need two images at once, so half-done prompts can wait on each other."""
        most_urgent = max(self._without_encoder, key=lambda job: job.urgency)
        weaker = self.admission.weaker(most_urgent, self.step.grants)
        stuck = dict.fromkeys(self._without_encoder) | self.admission.as_victims(weaker)
        holders = self.admission.view.stuck_encoder_holders(stuck)
        if holders and (len(holders) > 1 or holders[0] in weaker):
            self.admission.displaced.append(min(holders, key=cheapest_to_lose))
        elif holders is not None:  # nothing but its own images is in its way
            self.never_fit = holders or self._without_encoder

    def _serve(self, job: Job) -> Reason | None:
        """Returns a limit if nobody behind this job may be served."""
        admission = self.admission
        seen = job in self.step.grants or job in self.passed or job in self.loads
        if seen or job in admission.displaced:
            return None
        if len(self.step.grants) >= admission.settings.max_prefills:
            return Reason.PREFILL_REQUESTS
        if job.background and not all(other.background for other in self.step.grants):
            return Reason.BACKGROUND  # it would delay their first tokens
        if job in admission.prefilling:
            return self._grant(job)
        if job not in admission.landed and admission.view.is_paused():
            return Reason.PAUSED
        return self._admit(job)

    def _admit(self, job: Job) -> Reason | None:
        admission, view = self.admission, self.admission.view
        if (going := admission.slot_victims(job, self.step.grants)) is None:
            return self._pass(job, Reason.LORA_SLOTS)
        if job in admission.landed:
            # It holds memory, so to wait for another's turn could leave both waiting for ever.
            limit = self._start(job, 0, going)
            return self._pass(job, limit) if limit is Reason.SEATS else limit
        if awaited := self._awaited(job):
            # It lends its place in the order to the job that it waits for.
            self.passed[job], other = awaited
            return self._serve(other)
        blocks_for = admission.engine.blocks_for
        if job.admitted:
            return self._start(job, blocks_for(job.prefill) - blocks_for(job.computed), going)
        shared_blocks = view.lookup(job)
        ahead = [other for other in admission.prefilling if job.background or not other.background]
        if leader := view.leader(job, ahead):
            self.passed[job] = Reason.SHARED_PREFIX
            return self._serve(leader) or (self.step.limit if self.step.full else None)
        if job.loads is None and (job.remote or view.connector_works_ahead()):
            if (fetch := view.ask_connector(job)) is None:
                return self._pass(job, Reason.INPUT)
            job.loads = fetch.in_background
        return self._start(job, blocks_for(job.prefill) - shared_blocks, going)

    def _start(self, job: Job, blocks: int, going: Victims) -> Reason | None:
        """Begin its load, or give it a seat and its first tokens, if there is room."""
        admission, view = self.admission, self.admission.view
        if job.loads and admission.loads_too_early(job):
            return Reason.SEATS
        in_hand = len(admission.loading) + len(admission.landed)
        if job.loads and not view.takes_load(in_hand, len(self.loads)):
            return self._pass(job, Reason.INPUT)
        victims: Victims | None = going
        if obstacle := admission.obstacle(job, blocks):
            victims = admission.victims(job, blocks, self.step.grants, going)
        if victims is None:
            admission.clear_the_idle(job, self.step.grants)
            self._stopped = job, blocks
            return obstacle

        if admission.engine.has_connector and not job.admitted:
            # An answer holds only for this step, so one that the step cannot use is wasted.
            if not (job.loads or job.remote or self.step.offer(job)):
                return self.step.limit
            if (fetch := view.ask_connector(job)) is None:
                return self._pass(job, Reason.INPUT)
            if fetch.in_background != bool(job.loads):
                job.loads = fetch.in_background
                return self._start(job, blocks, going)
            job.cached += 0 if job.loads else fetch.tokens
        limit = None
        if job.loads:
            self.loads.append(job)
        else:
            limit = self._grant(job)
        if job.loads or job in self.step.grants:
            admission.admit(job, blocks, victims)
        return limit

    def _pass(self, job: Job, reason: Reason) -> Reason | None:
        self.passed[job] = reason
        return None

    def _awaited(self, job: Job) -> tuple[Reason, Job] | None:
        """Another job whose turn it is at something that this one would use."""
        for reason, uses in (
            (Reason.LORA_SLOTS, job.lora is not None),
            (Reason.ENCODER_CACHE, self.admission.view.needs_encoder(job)),
        ):
            other = uses and self.turns.ahead_of(job, reason, self.now)
            if other and self.passed.get(other) is not Reason.INPUT:
                return reason, other
        return None

    def _grant(self, job: Job) -> Reason | None:
        step, view, order = self.step, self.admission.view, self.admission.order
        if not order.outranks_some(job):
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
        return None

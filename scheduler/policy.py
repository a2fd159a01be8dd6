"""What the policy learns from each step, and what it says of those who wait.

The caller owns the clock and the engine. It reports what happened, and asks for the next plan.
"""

from collections import Counter
from collections.abc import Mapping

from .admission.overload import Refusal
from .admission.reason import NO_MEMORY, NO_ROOM, Reason
from .cost.usage import StepParts
from .job import Job
from .planner import Plan, Planner, Situation
from .step.bids import Bids
from .step.fill import Fill

# While every seat is taken and no job comes or goes, the queue is weighed only this often.
_SEATS_FULL_SECONDS = 0.25


class Policy(Planner):
    def step_due(self, now: float) -> None:
        """The engine is about to ask for a plan."""
        self._expire(now)  # after a pause, no step has ended since they were due
        self._find_on_host(now)
        self._review_sessions(now)
        if not self._has_prompts:
            self.bids, self._passed, self.limit = Bids(self.cost, now), {}, Reason.STEP_TOKENS
            self._usage.caught_up_to(0.0)
            self._pace.reset()
        if self.drafts:
            busy = bool(self.prefilling or (self._has_prompts and self.limit not in NO_ROOM))
            self.drafts.choose(len(self.decoding), self._decodes(self.decoding), busy)
        bids = Bids(self.cost, self.timeline.next_start(now))
        if now >= self._seats_full_until:
            self._refresh_cached()
        self._review_quotas(bids)
        self._order.promote(bids)

    def started(self, plan: Plan, scheduled: Mapping[Job, int], now: float) -> None:
        """The engine took a step with these tokens, which may be fewer than were planned."""
        self._decoded = plan.decodes
        if plan.weighed:
            self._note(*plan.weighed, now)
        self._refused = {
            job: None
            for job in (*plan.grants, *plan.loads)
            if job not in scheduled and (job in self.waiting or job in self.prefilling)
        }
        passes = self.drafts.passes if self.drafts else 0
        parts = StepParts(self.cost, scheduled, self.decoding, passes)
        starts = sum(not job.admitted or job in self.backlog for job in parts.prompts)
        step_time = self.timeline.started(parts.work, now)
        if self.bids.overloaded:
            late = sum(seconds for job, seconds in parts.prompts.items() if self.bids.is_late(job))
            self._usage.shared(sum(parts.prompts.values()), late, self.settings.late_share)
        for job, seconds in parts.prompts.items():
            self._order.served(job, seconds)
            self._advance_prefill(job, scheduled[job], self.timeline.next_start(now))
        for (tenant, _), seconds in parts.tenants.items():
            self.ledger.of(tenant).device_seconds += seconds
        self._order.charge(parts.tenants)
        if self.bids.backlog:
            held_back = self.limit in (Reason.STEP_TIME, Reason.HELD)
            unused = max(0.0, step_time * self.cost.efficiency - sum(parts.tenants.values()))
            self._usage.record(step_time, sum(parts.prompts.values()), unused * held_back, starts)

    def _note(self, situation: Situation, fill: Fill, limit: Reason, now: float) -> None:
        """Keep what the next plans and the status need of this one."""
        self.bids, self._passed, self.limit = situation.bids, fill.passed, limit
        self._usage.caught_up_to(self.bids.oldest_wait)
        if limit in NO_MEMORY:
            self._pace.waited_for_memory(situation.step.cheapest_chunk)
        else:
            self._pace.had_memory()
        if limit is Reason.SEATS and not (self.prefilling or fill.step.grants or fill.loads):
            self._seats_full_until = now + _SEATS_FULL_SECONDS
        self._turns.update(fill.passed, now)
        for job in fill.never_fit:
            self.refuse(job, Refusal.NEVER_FITS)

    def step_finished(self, now: float) -> None:
        self.timeline.finished(now, more_work=bool(self.decoding or self.prefilling))

    def completed(self, job: Job, output_tokens: int, now: float) -> None:
        self._forecast.lengths.finished(output_tokens)
        if not job.background:
            self._usage.answered(output_tokens)
        self.ledger.completed(job, output_tokens, now)
        self.withdrawn(job)

    def new_token_ratio(self) -> float:
        return self._forecast.ratio(self.decoding)

    def reason(self, job: Job) -> Reason:
        """Why a waiting job waits: a cause of its own, or else the limit that ended the step."""
        if job in self.gate.held:
            return Reason.SESSIONS
        if self.quotas.holds(job):
            return Reason.TENANT_QUOTA
        if self._view.is_paused():
            return Reason.PAUSED
        if job in self._passed:
            return self._passed[job]
        if job.background and (self.bids.backlog or self.limit is Reason.HELD):
            return Reason.BACKGROUND
        outbid = self.limit in (Reason.STEP_TOKENS, Reason.STEP_TIME, Reason.HELD)
        return Reason.LATE if outbid and self.bids.is_late(job) else self.limit

    def waiting_reasons(self) -> Counter[Reason]:
        return Counter(map(self.reason, self.waiting))

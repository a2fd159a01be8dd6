"""From the state and the time to the plan for one step.

The caller owns the clock and the engine. It reports what happened, and asks for the next plan.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from .admission.batch import BatchRoom
from .admission.engine import EngineView
from .admission.memory import MemoryForecast
from .admission.overload import Refusal
from .admission.reason import NO_ROOM, Reason
from .admission.seats import Admission
from .cost.model import CostModel, Work
from .cost.sizes import SIZES
from .cost.timeline import Timeline
from .cost.usage import StepParts, Usage
from .job import Job, Target
from .order.base import StepForecast
from .order.lateness import AIM, Demand, Lateness
from .queues import Queues
from .settings import Engine, Settings
from .step.budget import Budget, Situation
from .step.chunks import Chunks, WholePrompts
from .step.drafts import Drafts
from .step.efficiency import NextStep
from .step.fill import Fill
from .step.pace import Pace

# While every seat is taken and no job comes or goes, the queue is weighed only this often.
_SEATS_FULL_SECONDS = 0.25
_STEP_LIMITS = (Reason.STEP_TOKENS, Reason.STEP_TIME, Reason.HELD)
_OWN_OBSTACLES = (Reason.INPUT, Reason.LORA_SLOTS)


@dataclass(frozen=True, slots=True)
class Plan:
    grants: Mapping[Job, int]  # prefill tokens, in order of service
    decodes: bool = True
    loads: Sequence[Job] = ()  # to be admitted with no tokens, while a connector loads their KV
    displaced: Sequence[Job] = ()  # to be preempted first
    paused: Collection[Job] = ()  # decodes that sit this step out


class Policy(Queues):
    _timeline_class, _budget_class = Timeline, Budget

    def __init__(self, settings: Settings, engine: Engine, view: EngineView) -> None:
        step_tokens = settings.step_tokens
        if engine.min_chunk > 1:  # a step must hold one such chunk, beside every decode
            step_tokens = max(step_tokens, engine.min_chunk + engine.seats * engine.decode_tokens)
        step_tokens = min(step_tokens, engine.step_tokens)
        self.cost = CostModel(engine.graph_sizes)
        self.timeline = self._timeline_class(self.cost)
        self.drafts = Drafts(engine.draft_lengths, self.cost) if engine.draft_lengths else None
        self.demand = Demand()
        self.limit = Reason.STEP_TOKENS  # what ended the last step that had prefill waiting
        self._usage = Usage()
        self._budget = self._budget_class(self.cost)
        self._forecast = MemoryForecast(engine)
        self._pace = Pace(step_tokens)
        self._passed: dict[Job, Reason] = {}
        self._plan = Plan({})
        lateness = Lateness(self.cost, self._usage)
        super().__init__(replace(settings, step_tokens=step_tokens), engine, view, lateness)

    def reconfigure(self, settings: Settings) -> None:
        super().reconfigure(settings)
        self._forecast.fixed_ratio = settings.new_token_ratio

    def plan(self, now: float, prefill: bool = True) -> Plan:
        self._expire(now)  # after a pause, no step has ended since they were due
        if not (prompts := self.waiting or self.prefilling):
            self.demand, self._passed = Demand(), {}
            self._budget.caught_up_to(0.0)
            self._pace.reset()
        start = self.timeline.next_start(now)
        if self.drafts:
            decodes = self._next_step(self.decoding).decodes
            self.drafts.choose(len(self.decoding), decodes, busy=self._has_prefill())
        if prefill and (prompts or self.quotas.recalled) and now >= self._seats_full_until:
            self._plan = self._plan_prefill(now, start)
        else:
            self._plan = Plan({}, paused=self._to_pause(start))
        if self._plan.paused and not self._plan.grants and self._background == self.decoding:
            self._plan = replace(self._plan, paused=())  # nobody else could use this step
        return self._plan

    def _has_prefill(self) -> bool:
        blocked = self.limit in NO_ROOM
        return bool(self.prefilling or (self.waiting and not blocked))

    def _plan_prefill(self, now: float, start: float) -> Plan:
        self._refresh_cached()
        over_quota = self._review_quotas(self._step_forecast(start))
        self.demand = self._demand(start)
        self._budget.caught_up_to(self.demand.prefill_time)
        paused = self._to_pause(start)
        decoding = [job for job in self.decoding if job not in paused and not job.ending]
        step = self._open_step(decoding, start)
        admission = self._admission(decoding)
        # A job that cannot be preempted runs to its end, outside its tenant's quota.
        admission.displace(admission.as_victims(over_quota if self._engine.preempts else ()))
        fill = Fill(step, admission, self._turns, now)
        self.limit = fill.run(self._order.candidates(self._step_forecast(start)), self._refused)
        self._passed = fill.passed
        if self.limit is Reason.SEATS and not (self.prefilling or step.grants):
            self._seats_full_until = now + _SEATS_FULL_SECONDS
        for job in fill.never_fit:
            self.refuse(job, Refusal.NEVER_FITS)
        return Plan(step.grants, step.decodes, fill.loads, admission.displaced, paused)

    def _admission(self, decoding: Collection[Job]) -> Admission:
        landed = [job for job in self.landed if not self.quotas.holds(job)]
        over_quota = [job for job in self.landed if self.quotas.holds(job)]
        return Admission(
            self.settings, self._engine, self._view, self._forecast, self._order,
            list(self.prefilling), self.decoding, list(self._loading), landed, over_quota,
            list(self.sessions), self._batch_room(decoding, landed),
        )  # fmt: skip

    def _batch_room(self, decoding: Collection[Job], landed: list[Job]) -> BatchRoom | None:
        """Prompts wait for room only for a while: a small batch costs throughput."""
        if not self._engine.decode_node:
            return None
        targets = self._targets()
        patience = AIM * min(self._budget.latency, *(target.ttft for target in targets))
        if self.demand.oldest_wait > patience:
            return None
        tpot = min([target.tpot for target in targets])
        joining = (*self.prefilling, *self._loading, *landed)
        return BatchRoom(self._next_step(decoding), joining, tpot)

    def _foreground(self) -> list[str]:
        return [label for label, background in self._present if not background]

    def _targets(self) -> list[Target]:
        """Background work alone keeps steps short enough for what its tenants may send next."""
        labels = self._foreground() or [label for label, _ in self._present]
        return [self.settings.target_of(label) for label in labels]

    def _demand(self, start: float) -> Demand:
        blocked = {job for job, why in self._passed.items() if why in _OWN_OBSTACLES}
        return self._lateness.demand(start, self._budget.withheld, blocked)

    def _to_pause(self, start: float) -> Collection[Job]:
        """Background decodes sit out a step that others want for prefill, or need to be short."""
        # A runner that speculates feeds wrong tokens to a decode that skipped a step.
        if not self._background or self.drafts:
            return ()
        if not self.demand.tokens:
            others = [job for job in self.decoding if not job.background]
            bank = self._budget.bank(self._next_step(others), self._situation(others, start))
            if self._next_step(self.decoding).plain <= bank:
                return ()
        return dict(self._background)

    def _open_step(self, decoding: Collection[Job], start: float) -> Chunks | WholePrompts:
        step = self._next_step(decoding)
        if not self.settings.chunking:
            first = bool(self.drafts) or not self._plan.decodes
            return WholePrompts(step.decodes, step.max_tokens, decodes_first=first)
        allowance = self._budget.allow(step, self._situation(decoding, start))
        pace = self._pace.tokens(step, self.limit in (Reason.KV_NOW, Reason.KV_FUTURE))
        return Chunks(step, start, allowance, pace)

    def _next_step(self, decoding: Collection[Job]) -> NextStep:
        decodes, tokens_each = Work(len(decoding), 0, sum([job.computed for job in decoding])), 1.0
        if drafts := self.drafts:
            tokens = decodes.tokens + self._view.draft_tokens() * bool(decoding)
            decodes = decodes._replace(decodes=tokens, drafts=drafts.passes)
            tokens_each = drafts.tokens_a_step(drafts.length)
        least = max(self._engine.min_chunk, SIZES[0])
        return NextStep(self.cost, decodes, self.settings.step_tokens, least, tokens_each)

    def _situation(self, decoding: Collection[Job], start: float) -> Situation:
        settings, targets = self.settings, self._targets()
        gaps = [settings.tenant(label).max_gap for label in self._foreground()]
        return Situation(
            decoding, start, self.timeline.in_flight_time, self.demand, self._usage.prefill_share,
            self._arrival_gap,
            ttft=min([target.ttft for target in targets]),
            tpot=min([target.tpot for target in targets]),
            short_output=self._forecast.lengths.short,
            max_gap=min([settings.max_gap, *gaps]),
        )  # fmt: skip

    def _step_forecast(self, start: float) -> StepForecast:
        usage = self._usage
        late_share = max(self.settings.late_share, self.demand.share)
        return StepForecast(
            start, self.cost.prefill_time, usage.prefill_share, usage.step_time, late_share,
            usage.job_overhead,
        )  # fmt: skip

    def started(self, scheduled: Mapping[Job, int], now: float) -> None:
        """The engine took a step with these tokens, which may be fewer than were planned."""
        self._refused = {
            job: None
            for job in (*self._plan.grants, *self._plan.loads)
            if job not in scheduled and (job in self.waiting or job in self.prefilling)
        }
        parts = StepParts(
            self.cost, scheduled, self.decoding, self.drafts.passes if self.drafts else 0
        )
        starts = sum(not job.admitted or job in self.backlog for job in parts.prompts)
        for job, seconds in parts.prompts.items():
            self._order.served(job, seconds)
            self._advance_prefill(job, scheduled[job])
            if job in self.decoding:
                self._budget.prompt_finished()
        for (tenant, _), seconds in parts.tenants.items():
            self.ledger.of(tenant).device_seconds += seconds
        self._order.charge(parts.tenants)
        step_time = self.timeline.started(parts.work, now)
        if self.demand.tokens:
            held_back = self.limit in (Reason.STEP_TIME, Reason.HELD)
            unused = max(0.0, step_time * self.cost.efficiency - sum(parts.tenants.values()))
            prefill_time, withheld = sum(parts.prompts.values()), unused * held_back
            self._budget.spent(step_time, prefill_time, withheld, held_back)
            self._usage.record(step_time, prefill_time, withheld, starts)
            if len(self._order) > len(self._passed) and self.limit is not Reason.BACKGROUND:
                self._usage.record_full(step_time, prefill_time)

    def step_finished(self, now: float) -> None:
        self.timeline.finished(now, more_work=bool(self.decoding or self.prefilling))

    def completed(self, job: Job, output_tokens: int, now: float) -> None:
        self._forecast.lengths.finished(output_tokens)
        if not job.background:
            self._budget.completed(now - job.arrival)
        self.ledger.completed(job, output_tokens, now)
        self.withdrawn(job)

    def new_token_ratio(self) -> float:
        return self._forecast.ratio(self.decoding)

    def reason(self, job: Job) -> Reason:
        """Why a waiting job waits: a cause of its own, or else the limit that ended the step."""
        if self.quotas.holds(job):
            return Reason.TENANT_QUOTA
        if self._view.is_paused():
            return Reason.PAUSED
        if job in self._passed:
            return self._passed[job]
        if job.background and (self.demand.tokens or self.limit is Reason.HELD):
            return Reason.BACKGROUND
        return Reason.LATE if job.late and self.limit in _STEP_LIMITS else self.limit

    def waiting_reasons(self) -> Counter[Reason]:
        return Counter(map(self.reason, self.waiting))

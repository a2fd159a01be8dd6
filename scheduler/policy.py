"""From the state and the time to the plan for one step.

The caller owns the clock and the engine. It reports what happened, and asks for the next plan.
"""

import math
from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from .admission.batch import BatchRoom
from .admission.engine import EngineView
from .admission.memory import MemoryForecast
from .admission.overload import Backlog, Refusal, Shed
from .admission.reason import NO_ROOM, Reason
from .admission.seats import Admission
from .admission.turns import Turns
from .cost.model import CostModel, Work
from .cost.sizes import SIZES
from .cost.timeline import Timeline
from .cost.usage import StepParts, Usage
from .job import Job
from .ledger import Ledger
from .order.base import StepForecast
from .order.factory import make_order
from .order.lateness import AIM, Demand, Lateness
from .order.quota import Quotas, RankShare
from .settings import NEED_RESTART, Engine, Settings
from .step.budget import Budget, Situation
from .step.chunks import Chunks, WholePrompts
from .step.drafts import Drafts
from .step.efficiency import NextStep
from .step.fill import Fill
from .step.pace import Pace

_CACHE_LOOKUPS_PER_STEP = 4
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


class Policy:
    def __init__(self, settings: Settings, engine: Engine, view: EngineView) -> None:
        step_tokens = settings.step_tokens
        if engine.min_chunk > 1:  # a step must hold one such chunk, beside every decode
            step_tokens = max(step_tokens, engine.min_chunk + engine.seats * engine.decode_tokens)
        step_tokens = min(step_tokens, engine.step_tokens)
        self.settings = replace(settings, step_tokens=step_tokens)
        self.cost = CostModel(engine.graph_sizes)
        self.timeline = Timeline(self.cost)
        self.drafts = Drafts(engine.draft_lengths, self.cost) if engine.draft_lengths else None
        self.ledger = Ledger()
        self.backlog = Backlog()
        self.demand = Demand()
        self.limit = Reason.STEP_TOKENS  # what ended the last step that had prefill waiting
        # Dicts as ordered sets. A job is in exactly one of the three.
        self.waiting: dict[Job, None] = {}
        self.prefilling: dict[Job, None] = {}
        self.decoding: dict[Job, None] = {}

        self._engine = engine
        self._view = view
        self._usage = Usage()
        self._lateness = Lateness(self.cost, self._usage)
        self._budget = Budget(self.cost)
        self._forecast = MemoryForecast(engine)
        self._pace = Pace(step_tokens)
        self._turns = Turns()
        self._share = RankShare()
        self._background: dict[Job, None] = {}  # of those that decode
        self._to_look_up: deque[Job] = deque()
        self._shed: list[Shed] = []
        self._loading: set[Job] = set()
        self._passed: dict[Job, Reason] = {}
        self._plan = Plan({})
        self._last_arrival, self._arrival_gap = -math.inf, math.inf
        self._refused: dict[Job, None] = {}
        self.reconfigure(settings)

    def reconfigure(self, settings: Settings) -> None:
        """Apply the settings to every job, queued or running. Each keeps its urgency."""
        fixed = {name: getattr(self.settings, name) for name in NEED_RESTART}
        self.settings = settings = replace(settings, **fixed)
        self._order = make_order(settings)
        self.quotas = Quotas(
            lambda: make_order(settings),
            lambda name: settings.tenant(name).max_running,
            self._share,
        )
        self.backlog.configure(settings, self._order)
        self.ledger.label = settings.label
        self._forecast.fixed_ratio = settings.new_token_ratio
        jobs = [*self.waiting, *self.prefilling, *self.decoding]
        self._present = Counter(settings.label(job.tenant) for job in jobs)
        self._seats_full_until = -math.inf
        for job in jobs:
            job.follow(settings.target_of(job.tenant))
            self._lateness.discard(job)
            self._turns.discard(job)
            if job not in self.backlog:
                self.quotas.count(job)
            if job not in self.decoding and job not in self._loading:
                self._line_up(job)

    def plan(self, now: float, prefill: bool = True) -> Plan:
        if not (self.waiting or self.prefilling):
            self.demand, self._passed = Demand(), {}
            self._budget.caught_up_to(0.0)
            self._pace.reset()
        start = self.timeline.next_start(now)
        if self.drafts:
            decodes = self._next_step(self.decoding).decodes
            self.drafts.choose(len(self.decoding), decodes, busy=self._has_prefill())
        if prefill and (self.waiting or self.prefilling) and now >= self._seats_full_until:
            self._plan = self._plan_prefill(now, start)
        else:
            self._plan = Plan({}, paused=self._to_pause(start))
        if self._plan.paused and not self._plan.grants and self._background == self.decoding:
            self._plan = replace(self._plan, paused=())  # nobody else could use this step
        return self._plan

    def _has_prefill(self) -> bool:
        blocked = self.limit in NO_ROOM
        return len(self.prefilling) > len(self._loading) or (bool(self.waiting) and not blocked)

    def _plan_prefill(self, now: float, start: float) -> Plan:
        self._refresh_cached()
        for job in self.quotas.release(self._step_forecast(start)):
            self._line_up(job)
        self.demand = self._demand(start)
        self._budget.caught_up_to(self.demand.prefill_time)
        paused = self._to_pause(start)
        # A request whose last token is in flight has no part in the next step.
        decoding = [j for j in self.decoding if j not in paused and j.generated != j.max_tokens]
        step = self._open_step(decoding, start)
        admission = Admission(
            self.settings, self._engine, self._view, self._forecast, self._order,
            list(self.prefilling), self.decoding, self._batch_room(decoding),
        )  # fmt: skip
        fill = Fill(step, admission, self._turns, now, self._loading)
        self.limit = fill.run(self._order.candidates(self._step_forecast(start)), self._refused)
        self._passed = fill.passed
        if self.limit is Reason.SEATS and not (self.prefilling or step.grants):
            self._seats_full_until = now + _SEATS_FULL_SECONDS
        for job in fill.never_fit:
            self.refuse(job, Refusal.NEVER_FITS)
        return Plan(step.grants, step.decodes, fill.loads, admission.displaced, paused)

    def _batch_room(self, decoding: Collection[Job]) -> BatchRoom | None:
        """Prompts wait for room only for a while: a small batch costs throughput."""
        if not self._engine.decode_node:
            return None
        targets = [self.settings.target_of(label) for label in self._present]
        patience = AIM * min(self._budget.latency, *(target.ttft for target in targets))
        if self.demand.oldest_wait > patience:
            return None
        tpot = min([target.tpot for target in targets])
        return BatchRoom(self._next_step(decoding), self.prefilling, tpot)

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
        settings = self.settings
        return Situation(
            decoding, start, self.timeline.in_flight_time, self.demand, self._usage.prefill_share,
            self._arrival_gap,
            ttft=min([settings.target_of(label).ttft for label in self._present]),
            max_gap=min([settings.max_gap, *(settings.tenant(n).max_gap for n in self._present)]),
        )  # fmt: skip

    def _step_forecast(self, start: float) -> StepForecast:
        usage = self._usage
        late_share = max(self.settings.late_share, self.demand.share)
        return StepForecast(
            start, self.cost.prefill_time, usage.prefill_share, usage.step_time, late_share,
            usage.job_overhead,
        )  # fmt: skip

    def _refresh_cached(self) -> None:
        """Prefixes enter and leave the cache while jobs wait, so look a few up again in turn."""
        for _ in range(min(_CACHE_LOOKUPS_PER_STEP, len(self._to_look_up))):
            job = self._to_look_up.popleft()
            if job in self.waiting:
                self._to_look_up.append(job)
                before = job.cached
                self._view.lookup(job)
                if job.cached != before:
                    self._line_up(job)

    def _line_up(self, job: Job) -> None:
        if self.quotas.holds(job):
            self.quotas.put(job)
        else:
            self._order.put(job)
            self._lateness.put(job)

    # What the engine reports. It has brought each job's counts up to date.

    def arrived(self, job: Job) -> None:
        job.follow(self.settings.target_of(job.tenant))
        if not job.background:
            self._last_arrival, self._arrival_gap = job.arrival, job.arrival - self._last_arrival
        shed = self.backlog.shed_for(job)
        for each in shed:
            self.refuse(each.job, each.refusal)
        if not shed or shed[0].job is not job:
            self.backlog.add(job)
            self._enqueue(job)

    def returned(self, job: Job) -> None:
        """A job that had started waits again. It stays admitted if it holds computed tokens."""
        self._leave(job)
        job.admitted = job.computed > 0
        self._enqueue(job)

    def preempted(self, job: Job) -> None:
        self.ledger.of(job.tenant).preempted += 1
        self.returned(job)

    def loading(self, job: Job) -> None:
        """Its KV is on the way from elsewhere. It keeps a seat and its memory until it returns."""
        self._order.served(job, 0.0)
        self._leave(job)
        job.admitted, job.late = True, False
        self._enter(job, self.prefilling)
        self._loading.add(job)

    def _enqueue(self, job: Job) -> None:
        whole = not self.settings.chunking and job.remaining > self.settings.step_tokens
        if whole or self._engine.blocks_for(job.prefill) > self._engine.total_blocks:
            self.refuse(job, Refusal.NEVER_FITS)
            return
        self._enter(job, self.prefilling if job.admitted else self.waiting)
        if not job.admitted:
            self._view.lookup(job)
            self._to_look_up.append(job)
        self._line_up(job)

    def started(self, scheduled: Mapping[Job, int], now: float) -> None:
        """The engine took a step with these tokens, which may be fewer than were planned."""
        self._refused = {
            job: None
            for job in (*self._plan.grants, *self._plan.loads)
            if job not in scheduled
            and job not in self._loading
            and (job in self.waiting or job in self.prefilling)
        }
        parts = StepParts(
            self.cost, scheduled, self.decoding, self.drafts.passes if self.drafts else 0
        )
        starts = sum(not job.admitted or job in self.backlog for job in parts.prompts)
        for job, seconds in parts.prompts.items():
            self._order.served(job, seconds)
            self._advance_prefill(job, scheduled[job])
        for tenant, seconds in parts.tenants.items():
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

    def _advance_prefill(self, job: Job, tokens: int) -> None:
        self._turns.discard(job)
        if job in self.backlog:
            self.backlog.discard(job)
            self.ledger.first_admitted(job, cached_tokens=job.computed - tokens)
        job.admitted = True
        if job.remaining <= 0:
            self._leave(job)
            self._enter(job, self.decoding)
            if job.background:
                self._background[job] = None
            self.ledger.of(job.tenant).deferred += job.late
            job.late = False
            self._budget.prompt_finished()
        elif job in self.waiting:
            del self.waiting[job]
            self.prefilling[job] = None

    def step_finished(self, now: float) -> None:
        self.timeline.finished(now, more_work=bool(self.decoding or self.prefilling))

    def completed(self, job: Job, output_tokens: int, now: float) -> None:
        self._forecast.lengths.finished(output_tokens)
        if not job.background:
            self._budget.completed(now - job.arrival)
        self.ledger.completed(job, output_tokens, now)
        self.withdrawn(job)

    def withdrawn(self, job: Job) -> None:
        self._leave(job)
        self.quotas.ended(job)
        self.backlog.discard(job)

    def _enter(self, job: Job, state: dict[Job, None]) -> None:
        state[job] = None
        self._seats_full_until = -math.inf
        self._present[self.settings.label(job.tenant)] += 1

    def _leave(self, job: Job) -> None:
        for state in (self.waiting, self.prefilling, self.decoding):
            if job in state:
                del state[job]
                self._present -= Counter([self.settings.label(job.tenant)])
        self._seats_full_until = -math.inf
        self._loading.discard(job)
        self._refused.pop(job, None)
        self._background.pop(job, None)
        self._order.discard(job)
        self._lateness.discard(job)
        self._turns.discard(job)
        if not self.waiting:
            self._to_look_up.clear()

    def refuse(self, job: Job, refusal: Refusal) -> None:
        self.withdrawn(job)
        self.ledger.judged(job, met=False)
        self._shed.append(Shed(job, refusal))

    def take_shed(self, now: float) -> list[Shed]:
        """The jobs that the engine must now end with an error."""
        for job in self.backlog.expired(now):
            self.refuse(job, Refusal.WAITED_TOO_LONG)
        shed, self._shed = self._shed, []
        return shed

    def new_token_ratio(self) -> float:
        return self._forecast.ratio(self.decoding)

    def reason(self, job: Job) -> Reason:
        """Why a waiting job waits: a cause of its own, or else the limit that ended the step."""
        if self.quotas.holds(job):
            return Reason.TENANT_QUOTA
        if job in self._passed:
            return self._passed[job]
        if job.background and (self.demand.tokens or self.limit is Reason.HELD):
            return Reason.BACKGROUND
        return Reason.LATE if job.late and self.limit in _STEP_LIMITS else self.limit

    def waiting_reasons(self) -> Counter[Reason]:
        return Counter(map(self.reason, self.waiting))

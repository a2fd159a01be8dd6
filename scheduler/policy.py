"""From the state and the time to the plan for one step.

The caller owns the clock and the engine. It reports what happened, and asks for the next plan.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from .admission.engine import EngineView
from .admission.memory import MemoryForecast
from .admission.overload import Backlog, Refusal, Shed
from .admission.reason import Reason
from .admission.seats import Admission, cheapest_to_lose
from .admission.turns import Turns
from .cost.model import CostModel, Work
from .cost.timeline import Timeline
from .cost.usage import Usage
from .job import Job
from .ledger import Ledger
from .order.base import StepForecast
from .order.factory import make_order
from .order.lateness import Demand, Lateness
from .order.quota import Quotas
from .settings import Engine, Settings
from .step.budget import Budget, Situation
from .step.chunks import Chunks, WholePrompts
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


class Policy:
    def __init__(self, settings: Settings, engine: Engine, view: EngineView) -> None:
        step_tokens = settings.step_tokens
        if engine.min_chunk > 1:  # a step must hold one such chunk, beside every decode
            step_tokens = max(step_tokens, engine.min_chunk + engine.seats * engine.decode_tokens)
        step_tokens = min(step_tokens, engine.step_tokens)
        self.settings = replace(settings, step_tokens=step_tokens)
        self.cost = CostModel(engine.graph_sizes)
        self.timeline = Timeline(self.cost)
        self.ledger = Ledger(settings.label)
        self.demand = Demand()
        self.limit = Reason.STEP_TOKENS  # what ended the last step that had prefill waiting
        # Dicts as ordered sets. A job is in exactly one of the three.
        self.waiting: dict[Job, None] = {}
        self.prefilling: dict[Job, None] = {}
        self.decoding: dict[Job, None] = {}

        self._engine = engine
        self._view = view
        self._order = make_order(settings)
        self.backlog = Backlog(settings, self._order)
        self._quotas = Quotas(
            lambda: make_order(settings), lambda name: settings.tenant(name).max_running
        )
        self._usage = Usage()
        self._lateness = Lateness(self.cost, self._usage)
        self._budget = Budget(self.cost, step_tokens, engine.min_chunk)
        self._forecast = MemoryForecast(engine, settings.new_token_ratio)
        self._pace = Pace(step_tokens)
        self._turns = Turns()
        self._present: Counter[str] = Counter()  # jobs by their tenant's label
        self._to_look_up: deque[Job] = deque()
        self._shed: list[Shed] = []
        self._loading: set[Job] = set()
        self._passed: dict[Job, Reason] = {}
        self._plan = Plan({})
        self._seats_full_until = -math.inf
        self._last_arrival, self._arrival_gap = -math.inf, math.inf
        self._refused: dict[Job, None] = {}

    def plan(self, now: float, prefill: bool = True) -> Plan:
        if not self.waiting and not self.prefilling:
            self._plan = self._idle()
        elif not prefill or now < self._seats_full_until:
            self._plan = Plan({})
        else:
            self._plan = self._plan_prefill(now)
            if self.limit is Reason.SEATS and not self.prefilling and not self._plan.grants:
                self._seats_full_until = now + _SEATS_FULL_SECONDS
        return self._plan

    def _idle(self) -> Plan:
        self.demand, self._passed = Demand(), {}
        self._budget.caught_up_to(0.0)
        self._pace.reset()
        return Plan({})

    def _plan_prefill(self, now: float) -> Plan:
        self._refresh_cached()
        start = self.timeline.next_start(now)
        for job in self._quotas.release(self._step_forecast(start)):
            self._line_up(job)
        blocked = {job for job, why in self._passed.items() if why in _OWN_OBSTACLES}
        self.demand = self._lateness.demand(start, self._budget.withheld, blocked)
        self._budget.caught_up_to(self.demand.prefill_time)
        step = self._open_step(start)
        admission = Admission(
            self.settings, self._engine, self._view, self._forecast, self._order,
            self.prefilling, self.decoding,
        )  # fmt: skip
        fill = Fill(
            step, admission, self._engine, self._view, self._turns, self._order,
            self.settings.max_prefills, now, self._loading,
        )  # fmt: skip
        self.limit = fill.run(self._order.candidates(self._step_forecast(start)), self._refused)
        self._passed = fill.passed
        displaced = admission.displaced or self._break_encoder_deadlock(fill.without_encoder)
        return Plan(step.grants, step.decodes, fill.loads, displaced)

    def _break_encoder_deadlock(self, blocked: list[Job]) -> list[Job]:
        """A chunk may need two images at once, so half-done prompts can wait on each other."""
        holders = self._view.stuck_encoder_holders(blocked) if blocked else None
        if holders is None:
            return []
        if len(holders) > 1:
            return [min(holders, key=cheapest_to_lose)]
        for job in holders or blocked:  # nothing but its own images is in its way
            self._refuse(job, Refusal.NEVER_FITS)
        return []

    def _open_step(self, start: float) -> Chunks | WholePrompts:
        settings = self.settings
        decodes = Work(
            decodes=len(self.decoding) * self._engine.decode_tokens,
            context=sum([job.computed for job in self.decoding]),
        )
        if not settings.chunking:
            # A runner that speculates feeds wrong tokens to a decode that skipped a step.
            first = self._engine.decode_tokens > 1 or not self._plan.decodes
            return WholePrompts(decodes, settings.step_tokens, decodes_first=first)
        situation = Situation(
            self.decoding, decodes, start, self.timeline.in_flight_time, self.demand,
            self._usage.prefill_share, self._forecast.lengths.least, self._arrival_gap,
            ttft=min([settings.target_of(label).ttft for label in self._present]),
            max_gap=min([settings.max_gap, *(settings.tenant(n).max_gap for n in self._present)]),
        )  # fmt: skip
        allowance = self._budget.allow(situation)
        waited = self.limit in (Reason.KV_NOW, Reason.KV_FUTURE)
        pace = self._pace.tokens(waited, self._budget.cheap_chunk(decodes) if waited else 0)
        return Chunks(decodes, settings.step_tokens, self.cost, start, allowance, pace)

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
        if self._quotas.holds(job):
            self._quotas.put(job)
        else:
            self._order.put(job)
            self._lateness.put(job)

    # What the engine reports. It has brought each job's counts up to date.

    def arrived(self, job: Job) -> None:
        job.fallback = self.settings.target_of(job.tenant)
        job.deadline = job.arrival + job.target.ttft
        self._last_arrival, self._arrival_gap = job.arrival, job.arrival - self._last_arrival
        shed = self.backlog.shed_for(job)
        for each in shed:
            self._refuse(each.job, each.refusal)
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
        self._leave(job)
        job.admitted, job.late = True, False
        self._enter(job, self.prefilling)
        self._loading.add(job)

    def _enqueue(self, job: Job) -> None:
        whole = not self.settings.chunking and job.remaining > self.settings.step_tokens
        if whole or self._engine.blocks_for(job.prefill) > self._engine.total_blocks:
            self._refuse(job, Refusal.NEVER_FITS)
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
        work, prefill_time, starts = Work(), 0.0, 0
        decoders: defaultdict[str, list[Job]] = defaultdict(list)
        seconds: defaultdict[str, float] = defaultdict(float)
        for job, tokens in scheduled.items():
            if job in self.decoding:
                decoders[job.tenant].append(job)
            else:
                work = work.with_chunk(job.computed - tokens, tokens)
                starts += not job.admitted
                prefill_time += (spent := self._advance_prefill(job, tokens))
                seconds[job.tenant] += spent
        for tenant, jobs in decoders.items():
            tokens = sum(map(scheduled.__getitem__, jobs))
            context = sum([job.computed for job in jobs])
            work = work._replace(decodes=work.decodes + tokens, context=work.context + context)
            seconds[tenant] += self.cost.decode_time(tokens, context)
        for tenant, spent in seconds.items():
            self.ledger.of(tenant).device_seconds += spent
        self._order.charge(seconds)
        step_time = self.timeline.started(work, now)
        if self.demand.tokens:
            held_back = self.limit in (Reason.STEP_TIME, Reason.HELD)
            unused = max(0.0, step_time * self.cost.efficiency - sum(seconds.values()))
            withheld = unused * held_back
            self._budget.spent(step_time, prefill_time, withheld, held_back)
            self._usage.record(step_time, prefill_time, withheld, starts)
            if len(self._order) > len(self._passed):
                self._usage.record_full(step_time, prefill_time)

    def _advance_prefill(self, job: Job, tokens: int) -> float:
        seconds = self.cost.prefill_time(job.computed - tokens, tokens)
        self._order.served(job, seconds)
        self._turns.discard(job)
        if job in self.backlog:
            self.backlog.discard(job)
            self.ledger.first_admitted(job, cached_tokens=job.computed - tokens)
        job.admitted = True
        if job.remaining <= 0:
            self._leave(job)
            self._enter(job, self.decoding)
            self.ledger.of(job.tenant).deferred += job.late
            job.late = False
            self._budget.prompt_finished()
        elif job in self.waiting:
            del self.waiting[job]
            self.prefilling[job] = None
        return seconds

    def step_finished(self, now: float) -> None:
        self.timeline.finished(now, more_work=bool(self.decoding or self.prefilling))

    def completed(self, job: Job, output_tokens: int, now: float) -> None:
        self._forecast.lengths.finished(output_tokens)
        self._budget.completed(now - job.arrival)
        self.ledger.completed(job, output_tokens, now)
        self.withdrawn(job)

    def withdrawn(self, job: Job) -> None:
        self._leave(job)
        self._quotas.ended(job)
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
        self._order.discard(job)
        self._lateness.discard(job)
        self._turns.discard(job)
        if not self.waiting:
            self._to_look_up.clear()

    def _refuse(self, job: Job, refusal: Refusal) -> None:
        self.withdrawn(job)
        self.ledger.of(job.tenant).missed += 1
        self._shed.append(Shed(job, refusal))

    def take_shed(self, now: float) -> list[Shed]:
        """The jobs that the engine must now end with an error."""
        for job in self.backlog.expired(now):
            self._refuse(job, Refusal.WAITED_TOO_LONG)
        shed, self._shed = self._shed, []
        return shed

    def new_token_ratio(self) -> float:
        return self._forecast.ratio(self.decoding)

    def reason(self, job: Job) -> Reason:
        """Why a waiting job waits: a cause of its own, or else the limit that ended the step."""
        if self._quotas.holds(job):
            return Reason.TENANT_QUOTA
        if job in self._passed:
            return self._passed[job]
        return Reason.LATE if job.late and self.limit in _STEP_LIMITS else self.limit

    def waiting_reasons(self) -> Counter[Reason]:
        return Counter(map(self.reason, self.waiting))

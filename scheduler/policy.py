"""From the state and the time to the plan for one step.

The caller owns the clock and the engine. It reports what happened, and asks for the next plan.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from .admission.memory import MemoryForecast
from .admission.overload import Backlog, Refusal, Shed
from .admission.reason import Reason
from .admission.seats import Admission, Cache
from .cost.model import CostModel, Work
from .cost.timeline import Timeline
from .job import Job
from .ledger import Ledger
from .order.base import Outlook
from .order.factory import make_order
from .order.quota import Quotas
from .settings import Engine, Settings
from .step.chunks import Chunks, WholePrompts
from .step.fill import Fill
from .step.pace import Pace
from .step.slack import TPOT_AIM, next_token_due

# Margins, in mean errors of the cost model. The bank forgives a long step; a cap on gaps does not.
_BANK_MARGIN = 1.5
_GAP_MARGIN = 3.5
# A new request must wait for the steps in flight, so none takes more than this part of the TTFT.
_MAX_STEP_OF_TTFT = 0.125
# Whatever the decodes need, prefill advances at least this often.
_MAX_PREFILL_PAUSE = 1.0
_MIN_PREFILL_SHARE = 0.05
_CACHE_LOOKUPS_PER_STEP = 4


@dataclass(frozen=True, slots=True)
class Plan:
    grants: Mapping[Job, int]  # prefill tokens, in order of service
    decodes: bool
    displaced: Sequence[Job] = ()  # to be preempted first


class Policy:
    def __init__(self, settings: Settings, engine: Engine, cache: Cache) -> None:
        self.settings = replace(settings, step_tokens=min(settings.step_tokens, engine.step_tokens))
        self.cost = CostModel(engine.graph_sizes)
        self.timeline = Timeline(self.cost)
        self.backlog = Backlog(settings)
        self.ledger = Ledger(settings.label)
        self.limit = Reason.STEP_TOKENS  # what ended the last step that had prefill waiting
        # Dicts as ordered sets. A job is in exactly one of the three.
        self.waiting: dict[Job, None] = {}
        self.prefilling: dict[Job, None] = {}
        self.decoding: dict[Job, None] = {}

        self._engine = engine
        self._cache = cache
        self._order = make_order(settings)
        self._quotas = Quotas(
            lambda: make_order(settings), lambda name: settings.tenant(name).max_running
        )
        self._forecast = MemoryForecast(engine, settings.new_token_ratio)
        self._pace = Pace(self.settings.step_tokens)
        self._to_look_up: deque[Job] = deque()
        self._shed: list[Shed] = []
        self._loading: set[Job] = set()
        self._followers: set[Job] = set()
        self._caps_gaps = any(tenant.max_gap < math.inf for tenant in settings.tenants.values())
        self._decodes_skipped = False
        self._last_prefill = -math.inf

    def plan(self, now: float) -> Plan:
        if not self.waiting and not self.prefilling:
            self._last_prefill = now
            self._pace.reset()
            return Plan({}, decodes=True)
        self._refresh_cached()
        start = self.timeline.next_start(now)
        decodes = Work(
            decodes=len(self.decoding) * self._engine.decode_tokens,
            context=sum([job.computed for job in self.decoding]),
        )
        outlook = self._outlook(decodes, start)
        for job in self._quotas.release(outlook):
            self._order.put(job)
        step = self._open_step(decodes, start, now)
        admission = Admission(
            self.settings, self._engine, self._forecast, self._cache, self.prefilling, self.decoding
        )
        fill = Fill(step, admission, self._cache, self.settings.max_prefills)
        self.limit = fill.run(self._order, outlook, self._pace.tokens, self._loading)

        self._followers = fill.followers
        self._decodes_skipped = not step.decodes
        self._pace.update(self.limit in (Reason.KV_NOW, Reason.KV_FUTURE))
        if step.grants:
            self._last_prefill = now
        return Plan(step.grants, step.decodes, admission.displaced)

    def _open_step(self, decodes: Work, start: float, now: float) -> Chunks | WholePrompts:
        tokens = self.settings.step_tokens
        if not self.settings.chunking:
            return WholePrompts(decodes, tokens, decodes_first=self._decodes_skipped)
        force = not self.decoding or now - self._last_prefill > _MAX_PREFILL_PAUSE
        return Chunks(decodes, tokens, self.cost, start, self._allowance(decodes, start), force)

    def _allowance(self, decodes: Work, start: float) -> float:
        """How long the step may be planned to take."""
        # Under several times the step's overhead, a limit for TTFT's sake would defeat itself.
        seconds = max(
            self.settings.tightest.ttft * _MAX_STEP_OF_TTFT, 4 * self.cost.overhead(decodes)
        )
        if self.decoding:
            margin = _BANK_MARGIN * self.cost.error
            due = next_token_due(self.decoding, start, self.cost.predict(Work(decodes=1)))
            banked = (due - start - margin * self.timeline.in_flight_time) / (1 + margin)
            capped = self._max_gap() / (1 + _GAP_MARGIN * self.cost.error)
            seconds = min(seconds, banked, capped)
        return seconds

    def _max_gap(self) -> float:
        names = {job.tenant for job in self.decoding} if self._caps_gaps else ()
        return min([self.settings.max_gap, *(self.settings.tenant(n).max_gap for n in names)])

    def _outlook(self, decodes: Work, start: float) -> Outlook:
        """In the long run, steps last one gap, and prefill gets what the decodes leave of it."""
        step_time = self.cost.predict(decodes.with_chunk(0, self.settings.step_tokens))
        step_time = min(step_time, self.settings.tightest.ttft * _MAX_STEP_OF_TTFT)
        if self.settings.chunking:
            step_time = min(
                step_time, self.settings.tightest.tpot * TPOT_AIM, self.settings.max_gap
            )
        share = 1 - self.cost.overhead(decodes) / step_time if step_time else 1.0
        return Outlook(start, self.cost.prefill_time, max(share, _MIN_PREFILL_SHARE), step_time)

    def _refresh_cached(self) -> None:
        """Prefixes enter and leave the cache while jobs wait, so look a few up again in turn."""
        for _ in range(min(_CACHE_LOOKUPS_PER_STEP, len(self._to_look_up))):
            job = self._to_look_up.popleft()
            if job in self.waiting:
                self._to_look_up.append(job)
                cached, _ = self._cache.lookup(job)
                if cached != job.computed:
                    job.computed = cached
                    self._line_up(job)

    def _line_up(self, job: Job) -> None:
        (self._quotas if self._quotas.holds(job) else self._order).put(job)

    # What the engine reports.

    def arrived(self, job: Job) -> None:
        shed = self.backlog.shed_for(job)
        for each in shed:
            self._refuse(each.job, each.refusal)
        if not shed or shed[0].job is not job:
            self.backlog.add(job)
            self._enqueue(job)

    def returned(self, job: Job) -> None:
        """A job that had started waits again, with `prefill` and `computed` brought up to date."""
        self._leave(job)
        self._enqueue(job)

    def preempted(self, job: Job, for_memory: bool) -> None:
        self.ledger.of(job.tenant).preempted += 1
        if for_memory:
            self._forecast.lengths.back_off()
        self.returned(job)

    def loading(self, job: Job) -> None:
        """Its KV is on the way from elsewhere. It keeps a seat and its memory until it returns."""
        self._leave(job)
        job.admitted = True
        self.prefilling[job] = None
        self._loading.add(job)

    def _enqueue(self, job: Job) -> None:
        whole = not self.settings.chunking and job.remaining > self.settings.step_tokens
        if whole or self._engine.blocks_for(job.prefill) > self._engine.total_blocks:
            self._refuse(job, Refusal.NEVER_FITS)
            return
        if job.admitted:
            self.prefilling[job] = None
        else:
            self.waiting[job] = None
            job.computed, _ = self._cache.lookup(job)
            self._to_look_up.append(job)
        self._line_up(job)

    def started(self, scheduled: Mapping[Job, int], now: float) -> None:
        """The engine took a step with these tokens, which may be fewer than were planned."""
        work = Work()
        decoders: defaultdict[str, list[Job]] = defaultdict(list)
        seconds: defaultdict[str, float] = defaultdict(float)
        for job, tokens in scheduled.items():
            if job in self.decoding:
                job.computed += 1
                job.generated += 1
                decoders[job.tenant].append(job)
            else:
                work = work.with_chunk(job.computed, tokens)
                seconds[job.tenant] += self._advance_prefill(job, tokens)
        for tenant, jobs in decoders.items():
            tokens = sum(map(scheduled.__getitem__, jobs))
            context = sum([job.computed for job in jobs])
            work = work._replace(decodes=work.decodes + tokens, context=work.context + context)
            seconds[tenant] += self.cost.decode_time(tokens, context)
        for tenant, spent in seconds.items():
            self.ledger.of(tenant).device_seconds += spent
        self._order.charge(seconds)
        self.timeline.started(work, now)

    def _advance_prefill(self, job: Job, tokens: int) -> float:
        seconds = self.cost.prefill_time(job.computed, tokens)
        self._order.served(job, seconds)
        self.waiting.pop(job, None)
        if job in self.backlog:
            self.backlog.discard(job)
            self.ledger.first_admitted(job)
        job.admitted = True
        job.computed += tokens
        if job.remaining > 0:
            self.prefilling[job] = None
        else:
            self._leave(job)
            self.decoding[job] = None
            job.generated += 1
            self.ledger.of(job.tenant).deferred += job.late
            job.late = False
        return seconds

    def step_finished(self, now: float) -> None:
        self.timeline.finished(now, more_work=bool(self.decoding or self.prefilling))

    def completed(self, job: Job, output_tokens: int, now: float) -> None:
        self._forecast.lengths.finished(output_tokens)
        self.ledger.completed(job, output_tokens, now)
        self.withdrawn(job)

    def withdrawn(self, job: Job) -> None:
        self._leave(job)
        self._quotas.ended(job)
        self.backlog.discard(job)

    def _leave(self, job: Job) -> None:
        for state in (self.waiting, self.prefilling, self.decoding):
            state.pop(job, None)
        self._loading.discard(job)
        self._order.discard(job)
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
        if job in self._followers:
            return Reason.SHARED_PREFIX
        return Reason.LATE if job.late else self.limit

    def waiting_reasons(self) -> Counter[Reason]:
        return Counter(map(self.reason, self.waiting))

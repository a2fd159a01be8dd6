"""From the state and the time to the plan for one step.

The caller owns the clock and the engine. It reports what happened, and asks for the next plan.
"""

import math
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from .admission import Admission, Cache, Reason
from .cost import CostModel, Work
from .deadline import MostDeadlines
from .job import Job
from .memory import MemoryForecast
from .order import LongestCachedFirst, Order, Outlook, ShortestFirst
from .overload import Backlog, Refusal, Shed
from .pace import Pace
from .settings import Engine, OrderName, Settings
from .slack import TPOT_AIM, next_token_due
from .step import Chunks, WholePrompts
from .timeline import Timeline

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


class Policy:
    def __init__(self, settings: Settings, engine: Engine, cache: Cache) -> None:
        self.settings = replace(settings, step_tokens=min(settings.step_tokens, engine.step_tokens))
        self.cost = CostModel(engine.graph_sizes)
        self.timeline = Timeline(self.cost)
        self.backlog = Backlog(settings.queue)
        # Dicts as ordered sets. A job is in exactly one of the three.
        self.waiting: dict[Job, None] = {}
        self.prefilling: dict[Job, None] = {}
        self.decoding: dict[Job, None] = {}

        self._engine = engine
        self._cache = cache
        self._order = _make_order(settings)
        self._forecast = MemoryForecast(engine, settings.new_token_ratio)
        self._pace = Pace(self.settings.step_tokens)
        self._to_look_up: deque[Job] = deque()
        self._shed: list[Shed] = []
        self._limit = Reason.STEP_TOKENS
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
        step = self._open_step(decodes, start, now)
        self._fill(step, self._order.candidates(self._outlook(decodes, start)))
        self._decodes_skipped = not step.decodes
        self._pace.update(self._limit in (Reason.KV_NOW, Reason.KV_FUTURE))
        if step.grants:
            self._last_prefill = now
        return Plan(step.grants, step.decodes)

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
            self.settings.target.ttft * _MAX_STEP_OF_TTFT, 4 * self.cost.overhead(decodes)
        )
        if self.decoding:
            margin = _BANK_MARGIN * self.cost.error
            due = next_token_due(self.decoding, start, self.cost.predict(Work(decodes=1)))
            banked = (due - start - margin * self.timeline.in_flight_time) / (1 + margin)
            capped = self.settings.max_gap / (1 + _GAP_MARGIN * self.cost.error)
            seconds = min(seconds, banked, capped)
        return seconds

    def _outlook(self, decodes: Work, start: float) -> Outlook:
        """In the long run, steps last one gap, and prefill gets what the decodes leave of it."""
        step_time = self.cost.predict(decodes.with_chunk(0, self.settings.step_tokens))
        step_time = min(step_time, self.settings.target.ttft * _MAX_STEP_OF_TTFT)
        if self.settings.chunking:
            step_time = min(step_time, self.settings.target.tpot * TPOT_AIM, self.settings.max_gap)
        share = 1 - self.cost.overhead(decodes) / step_time if step_time else 1.0
        return Outlook(start, self.cost.prefill_time, max(share, _MIN_PREFILL_SHARE), step_time)

    def _fill(self, step: Chunks | WholePrompts, candidates: Iterator[Job]) -> None:
        """Serve candidates in order. Nobody is admitted past one that must wait."""
        admission = Admission(
            self.settings,
            self._engine,
            self._forecast,
            self._cache.free_blocks(),
            self.prefilling,
            self.decoding,
        )
        obstacle = None
        for job in candidates:
            if job in step.grants:
                continue
            if len(step.grants) >= self.settings.max_prefills:
                self._limit = Reason.PREFILL_REQUESTS
                return
            if job.target.ttft == math.inf or self._order.is_late(job):
                step.slow_to(self._pace.tokens)
            shared_blocks = 0
            if not job.admitted:
                job.computed, shared_blocks = self._cache.lookup(job)
            if not (tokens := step.offer(job)):
                break
            if not job.admitted:
                if obstacle := admission.obstacle(job, shared_blocks):
                    break
                admission.take(job, shared_blocks)
            step.add(job, tokens)
        if obstacle:  # only finishing what was admitted can clear it
            for job in self.prefilling:
                room = len(step.grants) < self.settings.max_prefills
                if room and job not in step.grants and (tokens := step.offer(job)):
                    step.add(job, tokens)
        self._limit = obstacle or step.limit

    def _refresh_cached(self) -> None:
        """Prefixes enter and leave the cache while jobs wait, so look a few up again in turn."""
        for _ in range(min(_CACHE_LOOKUPS_PER_STEP, len(self._to_look_up))):
            job = self._to_look_up.popleft()
            if job in self.waiting:
                self._to_look_up.append(job)
                cached, _ = self._cache.lookup(job)
                if cached != job.computed:
                    job.computed = cached
                    self._order.put(job)

    # What the engine reports.

    def arrived(self, job: Job) -> None:
        if self.backlog.has_room_for(job):
            self.backlog.add(job)
            self._enqueue(job)
        else:
            self._shed.append(Shed(job, Refusal.QUEUE_FULL))

    def returned(self, job: Job, preempted: bool) -> None:
        """A job that had started waits again, with `prefill` and `computed` brought up to date."""
        self.withdrawn(job)
        if preempted:
            self._forecast.lengths.back_off()
        self._enqueue(job)

    def _enqueue(self, job: Job) -> None:
        whole = not self.settings.chunking and job.remaining > self.settings.step_tokens
        if whole or self._engine.blocks_for(job.prefill) > self._engine.total_blocks:
            self.backlog.discard(job)
            self._shed.append(Shed(job, Refusal.NEVER_FITS))
            return
        if job.admitted:
            self.prefilling[job] = None
        else:
            self.waiting[job] = None
            job.computed, _ = self._cache.lookup(job)
            self._to_look_up.append(job)
        self._order.put(job)

    def started(self, scheduled: Mapping[Job, int], now: float) -> None:
        """The engine took a step with these tokens, which may be fewer than were planned."""
        decodes = context = 0
        work = Work()
        for job, tokens in scheduled.items():
            if job in self.decoding:
                job.computed += 1
                job.generated += 1
                decodes += tokens
                context += job.computed
            else:
                work = work.with_chunk(job.computed, tokens)
                self._advance_prefill(job, tokens)
        self.timeline.started(work._replace(decodes=decodes, context=work.context + context), now)

    def _advance_prefill(self, job: Job, tokens: int) -> None:
        self._order.served(job, self.cost.prefill_time(job.computed, tokens))
        self.waiting.pop(job, None)
        self.backlog.discard(job)
        job.admitted = True
        job.computed += tokens
        if job.remaining > 0:
            self.prefilling[job] = None
        else:
            self.withdrawn(job)
            self.decoding[job] = None
            job.generated += 1

    def step_finished(self, now: float) -> None:
        self.timeline.finished(now, more_work=bool(self.decoding or self.prefilling))

    def completed(self, job: Job, output_tokens: int) -> None:
        self._forecast.lengths.finished(output_tokens)
        self.withdrawn(job)

    def withdrawn(self, job: Job) -> None:
        for state in (self.waiting, self.prefilling, self.decoding):
            state.pop(job, None)
        self._order.discard(job)
        self.backlog.discard(job)
        if not self.waiting:
            self._to_look_up.clear()

    def take_shed(self, now: float) -> list[Shed]:
        """The jobs that the engine must now end with an error."""
        shed, self._shed = self._shed, []
        for job in self.backlog.expired(now):
            self.withdrawn(job)
            shed.append(Shed(job, Refusal.WAITED_TOO_LONG))
        return shed

    def waiting_reasons(self) -> Counter[Reason]:
        """A late request waits for those that can be on time; the others, for the step's limit."""
        return Counter(
            Reason.LATE if self._order.is_late(job) else self._limit for job in self.waiting
        )


def _make_order(settings: Settings) -> Order:
    match settings.order:
        case OrderName.ARRIVAL:
            return Order()
        case OrderName.DEADLINE:
            return MostDeadlines(settings.late_share)
        case OrderName.SHORTEST:
            return ShortestFirst()
        case OrderName.PREFIX:
            return LongestCachedFirst()

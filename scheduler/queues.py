"""Where each job stands: waiting, loading, in prefill or decoding, and its place in every order."""

import math
from collections import Counter, deque
from dataclasses import replace
from typing import Any

from .admission.engine import EngineView
from .admission.overload import Backlog, Refusal, Shed
from .admission.sessions import SessionGate
from .admission.turns import Turns
from .cost.loads import LoadCost
from .cost.model import CostModel
from .job import Job
from .ledger import Ledger
from .order.factory import make_order
from .order.quota import Quotas, RankShare
from .order.ranked import RankedQueue
from .settings import NEED_RESTART, Engine, Settings
from .step.bids import Bids

# A lookup takes time for each token that it finds. A step makes this many, of up to these tokens.
_LOOKUPS_PER_STEP, _LOOKUP_TOKENS = 4, 1024


class Queues:
    """The engine reports each event here, after it has brought the job's counts up to date."""

    def __init__(self, settings: Settings, engine: Engine, view: EngineView) -> None:
        self.settings = settings
        self.cost = CostModel(engine.graph_sizes)
        self.gate = SessionGate(engine, view, self.cost)
        self.ledger = Ledger()
        self.backlog = Backlog()
        # Dicts as ordered sets. A job is in exactly one of the four.
        self.waiting: dict[Job, None] = {}
        self._loading: dict[Job, float] = {}  # with the time at which its load began
        self.prefilling: dict[Job, None] = {}
        self.decoding: dict[Job, None] = {}
        self.landed: dict[Job, None] = {}  # of those that wait: their KV has been loaded
        # With its seat and memory: each session's last turn, or its next one while that waits.
        self.sessions: dict[Job, None] = {}

        self._engine = engine
        self._view = view
        self._by_bound: RankedQueue[Job] = RankedQueue()  # those in the order, but for background
        self._over_quota: list[Job] = []  # they run, but have lost their places
        self._turns = Turns()
        self._share = RankShare()
        self._background: dict[Job, None] = {}  # of those that decode
        self._refused: dict[Job, None] = {}  # the engine left their last grant unused
        self._to_look_up: deque[Job] = deque()
        self._lookups = 0.0  # that this step may still make
        self._to_find_on_host: dict[Job, None] = {}
        self._load_cost = LoadCost()
        self._shed: list[Shed] = []
        self.reconfigure(settings)

    def reconfigure(self, settings: Settings) -> None:
        """Apply the settings to every job, queued or running. Each keeps its urgency."""
        fixed = {name: getattr(self.settings, name) for name in NEED_RESTART}
        self.settings = settings = replace(settings, **fixed)
        self._order = make_order(settings)
        self.quotas = Quotas(settings, self._share)
        self.backlog.configure(settings, self._order)
        self.ledger.label = settings.label
        jobs = [*self.waiting, *self._loading, *self.prefilling, *self.decoding]
        self._present = Counter(map(self._kind, jobs))
        self._seats_full_until = -math.inf
        for job in jobs:
            job.follow(settings.target_of(job.tenant))
            self._by_bound.discard(job)
            self._turns.discard(job)
            if job not in self.waiting:
                self.quotas.count(job)
            if job not in self.decoding and job not in self._loading:
                self._line_up(job)

    def arrived(self, job: Job, ready: bool = True) -> None:
        """A job that has computed tokens already is the next turn of a session.

        One that is not `ready` is under the queue's limits, but waits until it has `returned`.
        """
        job.follow(self.settings.target_of(job.tenant))
        shed = self.backlog.shed_for(job)
        for each in shed:
            self.refuse(each.job, each.refusal)
        if not shed or shed[0].job is not job:
            self.backlog.add(job)
            if ready:
                self._enqueue(job, self.sessions)

    def returned(self, job: Job, now: float) -> None:
        """The job waits for its turn again. It stays admitted if it holds computed tokens."""
        if any(each.job is job for each in self._shed):
            return
        if job in self._loading:
            self.backlog.fetched(job)
            self._load_cost.landed(job.computed - job.cached, self._loading[job], now)
        self._leave(job)
        self._enqueue(job, self.landed)

    def preempted(self, job: Job, now: float) -> None:
        self.ledger.of(job.tenant).preempted += 1
        self.returned(job, now)

    def loading(self, job: Job, now: float) -> None:
        """Its KV is on the way from elsewhere. It keeps its memory, and returns when that lands."""
        self._order.served(job, 0.0)
        self._leave(job)
        job.admitted = True
        self._enter(job, self._loading, now)

    def idles(self, job: Job) -> None:
        """The job has ended, but its session keeps what it held until it is withdrawn."""
        self.sessions[job] = None

    def fetches(self) -> int:
        """The loads that have begun, and will run without anyone else starting."""
        return len(self._loading) + sum(not self.quotas.holds(job) for job in self.landed)

    def withdrawn(self, job: Job) -> None:
        self._leave(job)
        self.quotas.ended(job)
        self.backlog.discard(job)

    def refuse(self, job: Job, refusal: Refusal) -> None:
        self.withdrawn(job)
        self.ledger.judged(job, met=False)
        self._shed.append(Shed(job, refusal))

    def take_shed(self, now: float) -> list[Shed]:
        """The jobs that the engine must now end with an error."""
        self._expire(now)
        shed, self._shed = self._shed, []
        return shed

    def _expire(self, now: float) -> None:
        for job in self.backlog.expired(now):
            self.refuse(job, Refusal.WAITED_TOO_LONG)

    def _advance_prefill(self, job: Job, tokens: int, end: float) -> None:
        self._turns.discard(job)
        if job in self.backlog:
            self.backlog.discard(job)
            self.ledger.first_admitted(job, cached_tokens=job.computed - tokens)
            self.gate.started(job, job.computed - tokens, end)
            if job.call is not None and job.call_size > 1:
                self.backlog.begin(job.call)
        job.admitted = True
        self.landed.pop(job, None)
        self.sessions.pop(job, None)
        if job.remaining <= 0:
            self._leave(job)
            self._enter(job, self.decoding)
            if job.background:
                self._background[job] = None
            self.ledger.of(job.tenant).deferred += job.first_token_at is None and end > job.deadline
        elif job in self.waiting:
            del self.waiting[job]
            self.prefilling[job] = None

    def _refresh_cached(self) -> None:
        """Prefixes enter and leave the cache while jobs wait, so look a few up again in turn."""
        self._lookups = min(self._lookups + _LOOKUPS_PER_STEP, _LOOKUPS_PER_STEP)
        for _ in range(len(self._to_look_up)):
            if self._lookups < 1:
                break
            job = self._to_look_up.popleft()
            if job in self.waiting and not job.admitted:
                self._to_look_up.append(job)
                before = job.cached
                self._view.lookup(job, keep=job not in self.gate.held)
                self._lookups -= max(1, job.cached / _LOOKUP_TOKENS)
                if job.cached != before:
                    self._line_up(job)

    def _enqueue(self, job: Job, holders: dict[Job, None]) -> None:
        job.admitted, job.loads = job.computed > 0, None
        job.on_host, job.recomputes = 0, False
        whole = not self.settings.chunking and job.remaining > self.settings.step_tokens
        if whole or self._engine.blocks_for(job.prefill) > self._engine.total_blocks:
            self.refuse(job, Refusal.NEVER_FITS)
            return
        self._enter(job, self.waiting)
        if job.admitted:
            holders[job] = None
        else:
            self._view.lookup(job)
            self._to_look_up.append(job)
            if self._engine.host_tier and job.history > job.cached:
                self._to_find_on_host[job] = None
            if job in self.backlog:
                self.gate.arrived(job)
        self._line_up(job)

    def _find_on_host(self, now: float) -> None:
        """Or a turn whose history is there would bid as a cold one, and its load begin late."""
        jobs, self._to_find_on_host = self._to_find_on_host, {}
        for job in jobs:
            self._view.lookup(job)
            if (lost := job.history - job.cached) <= 0:
                continue
            if self._load_cost.predict(lost, now) > self.cost.prefill_time(job.cached, lost):
                job.recomputes = True
            else:
                fetch = self._view.ask_connector(job)
                job.on_host = job.cached + (lost if fetch is None else fetch.tokens)
            self._line_up(job)

    def _review_sessions(self, now: float) -> None:
        is_idle = not (self.decoding or self._loading or self._has_prompts)
        if self.gate.held and (is_idle or now >= self.gate.review_at):
            starting = [*self.prefilling, *(job for job in self._by_bound if not job.admitted)]
            running = [*starting, *self._loading, *self.landed, *self.decoding]
            for job in self.gate.review(self.settings, running, starting, now):
                self._line_up(job)

    @property
    def _has_prompts(self) -> bool:
        return len(self.waiting) > len(self.gate.held) or bool(self.prefilling)

    def _review_quotas(self, bids: Bids) -> None:
        moved = [] if self._view.is_paused() else self.quotas.review(bids)
        for job in moved:
            if job in self.waiting:
                self._step_out(job)
                self._line_up(job)
        # A job that cannot be preempted runs to its end, outside its tenant's quota.
        self._over_quota = [
            job
            for job in dict.fromkeys((*self._over_quota, *moved))
            if (job in self.prefilling or job in self.decoding) and self._engine.preempts
            if self.quotas.holds(job)
        ]

    def _line_up(self, job: Job) -> None:
        if job in self.gate.held:
            return
        if self.quotas.holds(job):
            self.quotas.put(job)
        else:
            self._order.put(job)
            if not job.background:
                self._by_bound.put(job, (job.bound, job.arrival))

    def _enter(self, job: Job, state: dict[Job, Any], value: float | None = None) -> None:
        state[job] = value
        self._seats_full_until = -math.inf
        self._present[self._kind(job)] += 1

    def _kind(self, job: Job) -> tuple[str, bool]:
        return self.settings.label(job.tenant), job.background

    def _leave(self, job: Job) -> None:
        for state in (self.waiting, self._loading, self.prefilling, self.decoding):
            if job in state:
                del state[job]
                self._present -= Counter([self._kind(job)])
        self._seats_full_until = -math.inf
        aside = self.gate.held, self._to_find_on_host
        for group in (self.landed, self.sessions, self._background, *aside):
            group.pop(job, None)
        self._step_out(job)
        if not self.waiting:
            self._to_look_up.clear()

    def _step_out(self, job: Job) -> None:
        self._refused.pop(job, None)
        self._order.discard(job)
        self._by_bound.discard(job)
        self._turns.discard(job)

"""From the state and the time to the plan for one step. Planning changes nothing."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from .admission.batch import BatchRoom
from .admission.engine import EngineView
from .admission.memory import MemoryForecast
from .admission.reason import NO_ROOM, OWN_OBSTACLES, Reason
from .admission.seats import Admission
from .cost.model import FULL_STEP, SAME_COST, Work, largest
from .cost.sizes import SIZES
from .cost.timeline import Timeline
from .cost.usage import Usage
from .job import BACKGROUND, Job
from .queues import Queues
from .settings import Engine, Settings
from .step.bids import AIM, Bids
from .step.charges import Risk, expected_misses, merged, risks_of
from .step.choice import Quote, best_length
from .step.chunks import Chunks, WholePrompts
from .step.drafts import Drafts
from .step.fill import Fill
from .step.offers import NextStep, offers_of
from .step.pace import Pace

# A new prompt waits for two steps in flight, so one that is over a full step takes at most this
# part of its TTFT.
_LONGEST_STEP = 0.15


@dataclass(frozen=True, slots=True)
class Situation:
    """The next step, before any prefill."""

    step: NextStep
    decoding: Collection[Job]
    paused: Collection[Job]
    bids: Bids
    admission: Admission


@dataclass(frozen=True, slots=True)
class Plan:
    grants: Mapping[Job, int] = field(default_factory=dict)  # prefill tokens, in order of service
    decodes: bool = True
    loads: Sequence[Job] = ()  # to be admitted with no tokens, while a connector loads their KV
    displaced: Sequence[Job] = ()  # to be preempted first
    paused: Collection[Job] = ()  # decodes that sit this step out
    weighed: tuple[Situation, Fill, Reason] | None = None  # and the limit that ended the step


class Planner(Queues):
    _timeline_class = Timeline
    _quotes: Sequence[Quote] = ()  # the last of all ranks in lock-step, while they share

    def __init__(self, settings: Settings, engine: Engine, view: EngineView) -> None:
        step_tokens = settings.step_tokens
        if engine.min_chunk > 1:  # a step must hold one such chunk, beside every decode
            step_tokens = max(step_tokens, engine.min_chunk + engine.seats * engine.decode_tokens)
        step_tokens = min(step_tokens, engine.step_tokens)
        self._forecast = MemoryForecast(engine)
        super().__init__(replace(settings, step_tokens=step_tokens), engine, view)
        self.timeline = self._timeline_class(self.cost)
        self.drafts = Drafts(engine.draft_lengths, self.cost) if engine.draft_lengths else None
        self.bids = Bids(self.cost, 0.0)  # those of the last step
        self.limit = Reason.STEP_TOKENS  # what ended the last step that had prefill waiting
        self._usage = Usage()
        self._pace = Pace(step_tokens)
        self._passed: dict[Job, Reason] = {}
        self._decoded = True  # in the last step

    def reconfigure(self, settings: Settings) -> None:
        super().reconfigure(settings)
        self._forecast.fixed_ratio = settings.new_token_ratio

    def plan(self, now: float, prefill: bool = True) -> Plan:
        has_prompts = self._has_prompts or self._over_quota
        if prefill and has_prompts and now >= self._seats_full_until:
            plan = self._plan_prefill(self._situation(now), now)
        else:
            plan = Plan(paused=self._to_pause(now, self.bids.backlog > 0))
        if plan.paused and not plan.grants and self._background == self.decoding:
            return replace(plan, paused=())  # nobody else could use this step
        return plan

    def _plan_prefill(self, situation: Situation, now: float) -> Plan:
        step: Chunks | WholePrompts
        if self.settings.chunking:
            seconds = self._step_length(situation)
            step = Chunks(situation.step, situation.bids, seconds, int(self._pace.tokens))
        else:
            step = WholePrompts(situation.step, bool(self.drafts) or not self._decoded)
        admission = situation.admission
        admission.displace(admission.as_victims(self._over_quota))
        fill = Fill(step, admission, self._turns, now)
        # Even a step that holds its prompts begins loads, and finds whose obstacles have gone.
        looks = self._engine.has_connector or self._passed or self.limit in NO_ROOM or not step.full
        limit = fill.run(self._order.candidates(situation.bids) if looks else (), self._refused)
        # A victim's block that the newcomer shares counts twice, until the victim has gone. The
        # engine mends that by preempting, but it cannot preempt a load.
        loads = () if admission.displaced else fill.loads
        weighed = situation, fill, limit
        return Plan(
            step.grants, step.decodes, loads, admission.displaced, situation.paused, weighed
        )

    def _step_length(self, situation: Situation) -> float:
        if not self._has_targets(situation.decoding):
            return math.inf
        quote = self._quote(situation)
        if not (quote.offers or quote.decodes):
            return quote.longest  # whoever turns out to be ready should not wait for nothing
        return best_length([quote], self.cost.at_worst(1.0))

    def _quote(self, situation: Situation) -> Quote:
        step, bids, decoding = situation.step, situation.bids, situation.decoding
        jobs = self._bidders(situation)
        longest = self._longest_step(step, bool(decoding) and not bids.overdue)
        offers = tuple(offers_of(step, jobs, bids, longest)) if jobs else ()
        urgency = jobs[0].urgency if jobs else BACKGROUND
        bidding = [urgency] * bool(jobs) + [each.urgency for each in self._quotes if each.offers]
        risks = self._risks(step, decoding, bids.start, max(bidding, default=None))
        return Quote(
            offers,
            tuple(merged(risks, self.cost.at_worst(max([longest, *(o.seconds for o in offers)])))),
            len(decoding),
            step.plain,
            longest,
            self._usage.allowed(jobs[0]) if jobs else math.inf,
            urgency,
        )

    def _bidders(self, situation: Situation) -> list[Job]:
        """The first prompts in order that a longer step would help, as far as one can take them."""
        jobs, tokens = list[Job](), 0
        has_room = self.limit not in NO_ROOM
        admitted = sorted([*self.prefilling, *situation.admission.landed], key=lambda j: -j.urgency)
        in_order = self._order.candidates(situation.bids) if has_room else admitted
        ready = (job for job in in_order if job not in self._passed and job not in self._refused)
        for job in situation.admission.likely_to_start(ready):
            if tokens >= situation.step.chunks[-1] or len(jobs) >= self.settings.max_prefills:
                break
            if job.background and jobs and not jobs[0].background:
                break
            jobs.append(job)
            tokens += job.to_compute
        return jobs

    def _longest_step(self, step: NextStep, caps_gaps: bool) -> float:
        """Background work alone keeps steps short enough for what its tenants may send next."""
        settings, foreground = self.settings, self._foreground()
        ttft = min(settings.target_of(label).ttft for label in foreground or self._labels())
        longest = max(step.time(FULL_STEP), _LONGEST_STEP * ttft if ttft < math.inf else 0)
        # Under a fixed cost, a shorter step would hold less and end no sooner.
        longest = max(longest, self.cost.at_worst(self.cost.floor) + step.plain)
        gap = min([settings.max_gap, *(settings.tenant(label).max_gap for label in foreground)])
        return min(longest, self.cost.safe(gap) / SAME_COST) if caps_gaps else longest

    def _has_targets(self, decoding: Collection[Job]) -> bool:
        ttfts = (self.settings.target_of(label).ttft for label in self._labels())
        return min(ttfts) < math.inf or any(job.tpots for job in decoding)

    def _situation(self, now: float) -> Situation:
        decoding = [job for job in self.decoding if not job.ending]
        admission, step = self._admission(decoding, now), self._next_step(decoding)
        bids = Bids(self.cost, self.timeline.next_start(now), step.plain, self.cost.floor)
        blocked = {job for job, why in self._passed.items() if why in OWN_OBSTACLES}
        bids.weigh_queue(self._by_bound, blocked, self._usage, admission.free_places())
        if paused := self._to_pause(now, bids.backlog > 0):
            decoding = [job for job in decoding if job not in paused]
            step = self._next_step(decoding)
        return Situation(step, decoding, paused, bids, admission)

    def _to_pause(self, now: float, prompts_wait: bool) -> Collection[Job]:
        """Background decodes sit out a step that others want for prefill, or would charge for."""
        # A runner that speculates feeds wrong tokens to a decode that skipped a step.
        if not self._background or self.drafts:
            return ()
        if not prompts_wait:
            others = [job for job in self.decoding if not (job.background or job.ending)]
            start = self.timeline.next_start(now)
            risks = self._risks(self._next_step(others), others, start, BACKGROUND)
            if not expected_misses(risks, self.cost.at_worst(self._next_step(self.decoding).plain)):
                return ()
        return dict(self._background)

    def _risks(
        self, step: NextStep, decoding: Collection[Job], start: float, urgency: float | None
    ) -> list[Risk]:
        gap, answer = step.plain / step.tokens_each, self._usage.answer_beside(decoding)
        return risks_of(decoding, start, gap, answer, self._forecast.lengths.short, urgency)

    def _admission(self, decoding: Collection[Job], now: float) -> Admission:
        landed = [job for job in self.landed if not self.quotas.holds(job)]
        over_quota = [job for job in self.landed if self.quotas.holds(job)]
        batch = None
        oldest = self._by_bound.first if self._by_bound else None
        # Prompts wait for a place in the batch only until one of them is about to be late.
        if self._engine.decode_node and oldest and now - oldest.arrival < AIM * oldest.ttfts[-1]:
            tpot = min(self.settings.target_of(label).tpot for label in self._foreground())
            joining = (*self.prefilling, *self._loading, *landed)
            batch = BatchRoom(self._next_step(decoding), joining, tpot)
        return Admission(
            self.settings, self._engine, self._view, self._forecast, self._order,
            list(self.prefilling), self.decoding, list(self._loading), landed, over_quota,
            list(self.sessions), batch,
        )  # fmt: skip

    def _decodes(self, decoding: Collection[Job]) -> Work:
        decodes = Work(len(decoding), 0, sum([job.computed for job in decoding]))
        if drafts := self.drafts:
            tokens = decodes.tokens + self._view.draft_tokens() * bool(decoding)
            decodes = decodes._replace(decodes=tokens, drafts=drafts.passes)
        return decodes

    def _next_step(self, decoding: Collection[Job]) -> NextStep:
        decodes = largest([self._decodes(decoding), self.timeline.decodes])
        tokens_each = self.drafts.tokens_a_step(self.drafts.length) if self.drafts else 1.0
        least = max(self._engine.min_chunk, SIZES[0])
        return NextStep(self.cost, decodes, self.settings.step_tokens, least, tokens_each)

    def _foreground(self) -> list[str]:
        return [label for label, background in self._present if not background]

    def _labels(self) -> list[str]:
        return [label for label, _ in self._present]

"""Whether there is a seat and memory for a waiting request, and who must yield them.

A load from a connector takes memory at once, and a seat when it has landed. A session holds both
between its turns, but only until someone needs them.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from ..job import Job
from ..order.priority import ByPriority
from ..settings import Engine, Settings
from .batch import BatchRoom
from .engine import EngineView
from .memory import MemoryForecast
from .reason import Reason

Victims = dict[Job, int]  # with the blocks that each frees


@dataclass
class Admission:
    """The seats and memory left in one step."""

    settings: Settings
    engine: Engine
    view: EngineView
    forecast: MemoryForecast
    order: ByPriority
    prefilling: list[Job]
    decoding: Collection[Job]
    loading: list[Job]
    landed: list[Job]
    over_quota: list[Job]  # they have landed too, but may not run
    sessions: list[Job]
    batch: BatchRoom | None

    def __post_init__(self) -> None:
        self.displaced: list[Job] = []
        self._loras: set[int | None] | None = None
        # Every seat must be able to decode within one step.
        decodes_per_step = max(1, self.settings.step_tokens // self.engine.decode_tokens)
        self._seats = min(self.engine.seats, self.settings.max_running, decodes_per_step)
        # Prompts are promised whole, so that half-done ones cannot wait on each other for ever.
        promised = (*self.prefilling, *self.loading, *self.landed, *self.over_quota)
        self._free_blocks = self.view.free_blocks() - sum(map(self._promised, promised))

    def _promised(self, job: Job) -> int:
        engine = self.engine
        return max(0, engine.blocks_for(job.prefill) - engine.least_blocks_for(job.computed))

    @property
    def _seated(self) -> int:
        return len(self.prefilling) + len(self.decoding) + len(self.sessions)

    def _growing(self) -> list[Job]:
        return [*self.prefilling, *self.loading, *self.landed, *self.decoding]

    def _seats_short(self, job: Job) -> float:
        return 0 if job.loads or job in self.sessions else self._seated + 1 - self._seats

    def free_places(self) -> float:
        """How many more could run, if they were like those that do."""
        used = max(1, self.engine.total_blocks - self._free_blocks)
        return max(
            0, min(self._seats - self._seated, self._free_blocks / used * (self._seated + 1))
        )

    def likely_to_start(self, jobs: Iterable[Job]) -> Iterator[Job]:
        """The first of the jobs, and those after it that seats and memory seem to allow."""
        seats, blocks, may_stop = self._seats - self._seated, self._free_blocks, False
        for job in jobs:
            if not job.admitted:
                seats, blocks = seats - 1, blocks - self.engine.blocks_for(job.prefill)
                if may_stop and min(seats, blocks) < 0 and not self.weaker(job, ()):
                    return
            may_stop = True
            yield job

    def spare_beside(self, blocked: Job, blocks: int) -> float:
        """The blocks that later jobs may take, and keep for ever, with no delay to this one.

        They are what is left over once enough of the earlier jobs have ended for it to start.
        """
        running, forecast = self._growing(), self.forecast
        earlier = [job for job in running if job.arrival <= blocked.arrival]
        spare = self._free_blocks - blocks - forecast.growth(blocked, running)
        for job in sorted(earlier, key=forecast.output_left):
            if spare < 0:
                spare += self.engine.blocks_for(job.prefill)
        return spare

    def has_lora_slot(self, job: Job) -> bool:
        if job.lora is None:
            return True
        if self._loras is None:
            self._loras = {other.lora for other in (*self.prefilling, *self.decoding)} - {None}
        return job.lora in self._loras or len(self._loras) < self.engine.max_loras

    def loads_too_early(self, job: Job) -> bool:
        """While no seat is spare, a batch's worth of loads is enough to refill the seats."""
        ahead = sum(other.urgency >= job.urgency for other in (*self.loading, *self.landed))
        spoken_for = len(self.prefilling) + len(self.decoding) + len(self.landed)
        return spoken_for >= self._seats and (job.background or ahead >= self._seats)

    def obstacle(self, job: Job, blocks: int) -> Reason | None:
        if self._seats_short(job) > 0:
            return Reason.SEATS
        if job in self.landed:
            return None  # its memory was promised when its load began
        free = self._free_blocks - blocks
        if free < 0:
            return Reason.KV_NOW
        if not (others := self._growing()):
            return None  # nothing would ever make more room
        if free < self.forecast.growth(job, others):
            return Reason.KV_FUTURE
        if self.batch and not self.batch.takes(job):
            return Reason.BATCH_TIME
        return None

    def admit(self, job: Job, blocks: int, victims: Victims) -> None:
        if self.batch and job not in self.landed:
            self.batch.add(job)
        self.displace(victims)
        self._remove([job])
        (self.loading if job.loads else self.prefilling).append(job)
        self._free_blocks -= blocks

    def displace(self, victims: Victims) -> None:
        if victims:
            self.displaced += victims
            self._free_blocks += sum(victims.values())
            self.decoding = [other for other in self.decoding if other not in victims]
            self._remove(victims)

    def clear_the_idle(self, job: Job, granted: Collection[Job]) -> None:
        """A shared block counts for none of its holders. With no end to wait for, they all go."""
        if not self._growing():
            self.displace(self.as_victims(self.weaker(job, granted)))

    def _remove(self, jobs: Collection[Job]) -> None:
        self._loras = None
        for group in (self.prefilling, self.landed, self.over_quota, self.sessions):
            group[:] = [other for other in group if other not in jobs]

    def weaker(self, job: Job, granted: Collection[Job]) -> dict[Job, None]:
        """Those who must yield what they hold, should the job need it."""
        others = [*self.sessions]
        if self.engine.preempts:
            others += self.over_quota + self.order.displaceable_by(job, self._growing())
        return {other: None for other in others if other is not job and other not in granted}

    def as_victims(self, jobs: Iterable[Job]) -> Victims:
        """Those of the jobs that can be preempted now."""
        return {
            job: freed + (0 if job in self.sessions or job.remaining <= 0 else self._promised(job))
            for job in jobs
            if (freed := self.view.freed_by(job)) is not None
        }

    def slot_victims(self, job: Job, granted: Collection[Job]) -> Victims | None:
        """Those who go for the job's adapter to have a slot. None if none can."""
        if self.has_lora_slot(job):
            return {}
        users: dict[int, list[Job]] = {}
        for other in (*self.prefilling, *self.decoding):
            if other.lora is not None:
                users.setdefault(other.lora, []).append(other)
        weaker = self.weaker(job, granted)
        for jobs in sorted(users.values(), key=lambda jobs: max(map(cheapest_to_lose, jobs))):
            if all(o in weaker for o in jobs) and len(victims := self.as_victims(jobs)) == len(
                jobs
            ):
                return victims
        return None

    def victims(
        self, job: Job, blocks: int, granted: Collection[Job], going: Victims
    ) -> Victims | None:
        """Those who go for the job, with those `going` anyway. None if none can help."""
        if not (weaker := self.weaker(job, granted)):
            return None
        if job not in self.landed:
            # For later growth it is enough that their memory can be taken when it is needed.
            reclaimable = sum(self.engine.blocks_for(other.prefill) for other in weaker)
            staying = [other for other in self._growing() if other not in weaker]
            room = self._free_blocks - blocks + reclaimable
            if staying and room < self.forecast.growth(job, staying):
                return None
        blocks_short = 0 if job in self.landed else blocks - self._free_blocks
        more = self._fewest(
            [other for other in weaker if other not in going],
            self._seats_short(job) - len(going),
            blocks_short - sum(going.values()),
        )
        return None if more is None else going | more

    def _fewest(self, weaker: list[Job], seats: float, blocks: int) -> Victims | None:
        unseated, at_rest = {*self.landed, *self.over_quota}, {*self.sessions, *self.over_quota}
        chosen: Victims = {}
        weaker.sort(key=lambda job: (not job.background, job not in at_rest, cheapest_to_lose(job)))
        for other in weaker:
            helps = blocks > 0 or (seats > 0 and other not in unseated)
            if helps and (victim := self.as_victims([other])):
                chosen |= victim
                seats, blocks = seats - (other not in unseated), blocks - chosen[other]
        if seats > 0 or blocks > 0:
            return None
        for other in reversed(list(chosen)):  # a large late pick may spare earlier ones
            if seats + (other not in unseated) <= 0 and blocks + chosen[other] <= 0:
                seats, blocks = seats + (other not in unseated), blocks + chosen.pop(other)
        return chosen


def cheapest_to_lose(job: Job) -> tuple[bool, float, int]:
    """Victims go by least urgency, then least work lost."""
    return job.promoted, job.urgency, job.computed

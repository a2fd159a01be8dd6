"""Whether a waiting request may start in this step, and if not, the one reason why."""

from collections.abc import Collection
from typing import Protocol

from ..job import Job
from ..settings import Engine, PolicyName, Settings
from .memory import MemoryForecast
from .reason import Reason


class Cache(Protocol):
    """The engine's KV cache, as the policy sees it."""

    def free_blocks(self) -> int: ...

    def lookup(self, job: Job) -> tuple[int, int]:
        """The job's cached tokens, and how many of their blocks running requests hold already."""

    def leader(self, job: Job, prefilling: Collection[Job]) -> Job | None:
        """A job that is about to compute what this one needs next."""

    def freed_by(self, job: Job) -> int | None:
        """The blocks that preempting the job would free. None if it cannot be preempted now."""


class Admission:
    """The seats and memory left in one step."""

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        forecast: MemoryForecast,
        cache: Cache,
        prefilling: Collection[Job],
        decoding: Collection[Job],
    ) -> None:
        self.prefilling = list(prefilling)
        self.displaced: list[Job] = []
        self._settings = settings
        self._engine = engine
        self._forecast = forecast
        self._cache = cache
        self._decoding = decoding
        # Every seat must be able to decode within one step.
        decodes_per_step = max(1, settings.step_tokens // engine.decode_tokens)
        self._seats = min(engine.seats, settings.max_running, decodes_per_step)
        # Prompts are promised whole, so that half-done ones cannot wait on each other for ever.
        self._free_blocks = cache.free_blocks() - sum(map(self._promised, prefilling))

    def _promised(self, job: Job) -> int:
        return max(0, self._engine.blocks_for(job.prefill) - self._engine.blocks_for(job.computed))

    def admit(self, job: Job, shared_blocks: int, granted: Collection[Job]) -> Reason | None:
        """Take a seat and memory, from less urgent jobs if need be. Or say what is in the way."""
        blocks = self._engine.blocks_for(job.prefill) - shared_blocks
        obstacle = self._obstacle(job, blocks)
        if obstacle is Reason.LORA_SLOTS or (obstacle and not self._displace(job, blocks, granted)):
            return obstacle
        self.prefilling.append(job)
        self._free_blocks -= blocks
        return None

    def _obstacle(self, job: Job, blocks: int) -> Reason | None:
        if job.lora is not None:
            loras = {other.lora for other in (job, *self.prefilling, *self._decoding)} - {None}
            if len(loras) > self._engine.max_loras:
                return Reason.LORA_SLOTS
        if len(self.prefilling) + len(self._decoding) >= self._seats:
            return Reason.SEATS
        if not self.prefilling and not self._decoding:
            return None  # nothing would ever make more room
        free = self._free_blocks - blocks
        if free < 0:
            return Reason.KV_NOW
        if free < self._forecast.growth([job, *self.prefilling], self._decoding):
            return Reason.KV_FUTURE
        return None

    def _displace(self, job: Job, blocks: int, granted: Collection[Job]) -> bool:
        if self._settings.policy is not PolicyName.PRIORITY:
            return False
        running = [*self.prefilling, *self._decoding]
        weaker = {
            other: None
            for other in running
            if 0 < job.urgency - other.urgency >= self._settings.preemption_threshold
            and not other.promoted
            and other not in granted
        }
        if not weaker:
            return False
        # For later growth it is enough that their memory can be taken when it is needed.
        reclaimable = sum(self._engine.blocks_for(max(o.computed, o.prefill)) for o in weaker)
        growth = self._forecast.growth(
            [other for other in (job, *self.prefilling) if other not in weaker],
            [other for other in self._decoding if other not in weaker],
        )
        if len(weaker) < len(running) and self._free_blocks - blocks + reclaimable < growth:
            return False
        victims = self._victims(weaker, len(running) + 1 - self._seats, blocks - self._free_blocks)
        if victims is None:
            return False
        self.displaced += victims
        self._free_blocks += sum(victims.values())
        self.prefilling = [other for other in self.prefilling if other not in victims]
        self._decoding = [other for other in self._decoding if other not in victims]
        return True

    def _victims(self, weaker: Collection[Job], seats: float, blocks: int) -> dict[Job, int] | None:
        """Those who go, with the blocks that each frees. None if all would not be enough."""
        chosen: dict[Job, int] = {}
        order = iter(sorted(weaker, key=cheapest_to_lose))
        while len(chosen) < seats or blocks > 0:
            if (other := next(order, None)) is None:
                return None
            if (freed := self._cache.freed_by(other)) is not None:
                chosen[other] = freed + self._promised(other)
                blocks -= chosen[other]
        for other in reversed(list(chosen)):  # a large late pick may spare earlier ones
            if len(chosen) > seats and blocks + chosen[other] <= 0:
                blocks += chosen.pop(other)
        return chosen


def cheapest_to_lose(job: Job) -> tuple[bool, float, int]:
    """Victims go by least urgency, then least work lost."""
    return job.promoted, job.urgency, job.computed

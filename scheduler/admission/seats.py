"""Whether there is a seat and memory for a waiting request, and who must yield them."""

from collections.abc import Collection
from dataclasses import dataclass

from ..job import Job
from ..order.priority import ByPriority
from ..settings import Engine, Settings
from .batch import BatchRoom
from .engine import EngineView
from .memory import MemoryForecast
from .reason import Reason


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
    batch: BatchRoom | None = None

    def __post_init__(self) -> None:
        self.displaced: list[Job] = []
        self._loras: set[int | None] | None = None
        # Every seat must be able to decode within one step.
        decodes_per_step = max(1, self.settings.step_tokens // self.engine.decode_tokens)
        self._seats = min(self.engine.seats, self.settings.max_running, decodes_per_step)
        # Prompts are promised whole, so that half-done ones cannot wait on each other for ever.
        self._free_blocks = self.view.free_blocks() - sum(map(self._promised, self.prefilling))

    def _promised(self, job: Job) -> int:
        return max(0, self.engine.blocks_for(job.prefill) - self.engine.blocks_for(job.computed))

    def has_lora_slot(self, job: Job) -> bool:
        if self._loras is None:
            self._loras = {other.lora for other in (*self.prefilling, *self.decoding)} - {None}
        return job.lora in self._loras or len(self._loras) < self.engine.max_loras

    def obstacle(self, job: Job, blocks: int) -> Reason | None:
        if len(self.prefilling) + len(self.decoding) >= self._seats:
            return Reason.SEATS
        free = self._free_blocks - blocks
        if free < 0:
            return Reason.KV_NOW
        if not self.prefilling and not self.decoding:
            return None  # nothing would ever make more room
        if free < self.forecast.growth(job, (*self.prefilling, *self.decoding)):
            return Reason.KV_FUTURE
        if self.batch and not self.batch.takes(job):
            return Reason.BATCH_TIME
        return None

    def admit(self, job: Job, blocks: int, victims: dict[Job, int]) -> None:
        if victims:
            self.displaced += victims
            self._free_blocks += sum(victims.values())
            self.prefilling = [other for other in self.prefilling if other not in victims]
            self.decoding = [other for other in self.decoding if other not in victims]
        self.prefilling.append(job)
        if self.batch:
            self.batch.add(job)
        self._free_blocks -= blocks
        self._loras = None

    def victims(self, job: Job, blocks: int, granted: Collection[Job]) -> dict[Job, int] | None:
        """Those who go for the job, with the blocks that each frees. None if none can help."""
        running = [*self.prefilling, *self.decoding]
        weaker = dict.fromkeys(
            other for other in self.order.displaceable_by(job, running) if other not in granted
        )
        if not weaker or not self.engine.preempts:
            return None
        # For later growth it is enough that their memory can be taken when it is needed.
        reclaimable = sum(self.engine.blocks_for(other.prefill) for other in weaker)
        growth = self.forecast.growth(job, [other for other in running if other not in weaker])
        if len(weaker) < len(running) and self._free_blocks - blocks + reclaimable < growth:
            return None
        return self._fewest(weaker, len(running) + 1 - self._seats, blocks - self._free_blocks)

    def _fewest(self, weaker: Collection[Job], seats: float, blocks: int) -> dict[Job, int] | None:
        chosen: dict[Job, int] = {}
        order = iter(sorted(weaker, key=cheapest_to_lose))
        while len(chosen) < seats or blocks > 0:
            if (other := next(order, None)) is None:
                return None
            if (freed := self.view.freed_by(other)) is not None:
                chosen[other] = freed + self._promised(other)
                blocks -= chosen[other]
        for other in reversed(list(chosen)):  # a large late pick may spare earlier ones
            if len(chosen) > seats and blocks + chosen[other] <= 0:
                blocks += chosen.pop(other)
        return chosen


def cheapest_to_lose(job: Job) -> tuple[bool, float, int]:
    """Victims go by least urgency, then least work lost."""
    return job.promoted, job.urgency, job.computed

"""Whether a waiting request may start in this step, and if not, the one reason why."""

from collections.abc import Collection
from enum import Enum
from typing import Protocol

from .job import Job
from .memory import MemoryForecast
from .settings import Engine, Settings


class Reason(str, Enum):
    SEATS = "seats"
    LORA_SLOTS = "lora_slots"
    KV_NOW = "kv_now"
    KV_FUTURE = "kv_future"
    PREFILL_REQUESTS = "prefill_requests"
    STEP_TOKENS = "step_tokens"
    STEP_TIME = "step_time"
    LATE = "late"


class Cache(Protocol):
    """The engine's KV cache, as the policy sees it."""

    def free_blocks(self) -> int: ...

    def lookup(self, job: Job) -> tuple[int, int]:
        """The job's cached tokens, and how many of their blocks running requests hold already."""


class Admission:
    """The seats and memory left in one step."""

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        forecast: MemoryForecast,
        free_blocks: int,
        prefilling: Collection[Job],
        decoding: Collection[Job],
    ) -> None:
        self._engine = engine
        self._forecast = forecast
        self._prefilling = list(prefilling)
        self._decoding = decoding
        # Every seat must be able to decode within one step.
        decodes_per_step = max(1, settings.step_tokens // engine.decode_tokens)
        self._seats = min(engine.seats, settings.max_running, decodes_per_step)
        # Prompts are promised whole, so that half-done ones cannot wait on each other for ever.
        self._free_blocks = free_blocks - sum(
            engine.blocks_for(job.prefill) - engine.blocks_for(job.computed) for job in prefilling
        )

    def obstacle(self, job: Job, shared_blocks: int) -> Reason | None:
        if len(self._prefilling) + len(self._decoding) >= self._seats:
            return Reason.SEATS
        if job.lora is not None:
            loras = {other.lora for other in (job, *self._prefilling, *self._decoding)} - {None}
            if len(loras) > self._engine.max_loras:
                return Reason.LORA_SLOTS
        if not self._prefilling and not self._decoding:
            return None  # nothing would ever make more room
        free = self._free_blocks - self._engine.blocks_for(job.prefill) + shared_blocks
        if free < 0:
            return Reason.KV_NOW
        if free < self._forecast.growth([job, *self._prefilling], self._decoding):
            return Reason.KV_FUTURE
        return None

    def take(self, job: Job, shared_blocks: int) -> None:
        self._prefilling.append(job)
        self._free_blocks -= self._engine.blocks_for(job.prefill) - shared_blocks

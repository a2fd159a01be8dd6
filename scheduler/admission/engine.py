"""What the policy asks of the engine, which has the last word on every grant."""

from collections.abc import Collection
from enum import Enum
from typing import Protocol

from ..job import Job


class Remote(Enum):
    """A KV connector's answer about a job."""

    READY = "ready"  # whatever it holds of the job is counted in `cached`
    LOADS = "loads"  # it loads the job's KV in the background, which takes nothing of a step
    ASK_AGAIN = "ask again"


class EngineView(Protocol):
    def free_blocks(self) -> int: ...

    def draft_tokens(self) -> int:
        """Those that the next step will verify."""

    def lookup(self, job: Job) -> int:
        """Bring `job.cached` up to date. Returns how many of those blocks others hold already."""

    def leader(self, job: Job, prefilling: Collection[Job]) -> Job | None:
        """A job that is about to compute what this one needs next."""

    def freed_by(self, job: Job) -> int | None:
        """The blocks that preempting the job would free. None if it cannot be preempted now."""

    def ask_connector(self, job: Job) -> Remote:
        """Call this after `lookup`, and only for a job that could start now."""

    def needs_encoder(self, job: Job) -> bool: ...

    def stuck_encoder_holders(self, blocked: Collection[Job]) -> list[Job] | None:
        """Those of these jobs that fill the encoder's cache. None if any of it will come free."""

    def accepts(self, job: Job, tokens: int) -> int:
        """The largest chunk, up to this one, that the engine would take."""

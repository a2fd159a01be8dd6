"""What the policy asks of the engine, which has the last word on every grant."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from ..job import Job


class Fetch(NamedTuple):
    """What a KV connector has of a job, beyond what is cached here."""

    tokens: int = 0
    in_background: bool = False  # such a load takes nothing of a step


class EngineView(Protocol):
    def free_blocks(self) -> int: ...

    def draft_tokens(self) -> int:
        """Those that the next step will verify."""

    def lookup(self, job: Job, keep: bool = True) -> int:
        """Bring `job.cached` up to date. Returns how many of those blocks others hold already.

        With `keep`, they are the last to be evicted.
        """

    def hits_at_stake(self, promised: int, blocks: int) -> float:
        """The mean hits a second that these blocks promise, the next to go after the `promised`."""

    def hit_rate_when_fresh(self) -> float:
        """The hits a second that a block promises when its request has just ended."""

    def leader(self, job: Job, prefilling: Collection[Job]) -> Job | None:
        """A job that is about to compute what this one needs next."""

    def freed_by(self, job: Job) -> int | None:
        """The blocks that preempting the job would free. None if it cannot be preempted now."""

    def is_paused(self) -> bool:
        """Whether it only finishes what it has begun."""

    def ask_connector(self, job: Job) -> Fetch | None:
        """None if it does not know yet. Call this after `lookup`. It may block the engine."""

    def connector_works_ahead(self) -> bool:
        """Whether it looks up or loads in the background, so that it pays to ask early."""

    def takes_load(self, in_hand: int, in_step: int) -> bool:
        """Whether it allows one more, beside those that have yet to run and those of this step."""

    def needs_encoder(self, job: Job) -> bool: ...

    def stuck_encoder_holders(self, blocked: Collection[Job]) -> list[Job] | None:
        """Those of these jobs that fill the encoder's cache. None if any of it will come free."""

    def accepts(self, job: Job, tokens: int) -> int:
        """The largest chunk, up to this one, that the engine would take."""

"""A job that waits for an adapter's slot or the encoder's cache is overtaken, but not for ever."""

from collections.abc import Mapping

from ..job import Job
from .reason import Reason

# After this many seconds, nobody else starts who would keep the slot or the cache in use.
TURN_SECONDS = 4.0


class Turns:
    def __init__(self) -> None:
        self._next: dict[Reason, tuple[Job, float]] = {}

    def update(self, passed: Mapping[Job, Reason], now: float) -> None:
        for job, reason in passed.items():
            if reason is Reason.INPUT:
                self.discard(job)
            elif reason in (Reason.LORA_SLOTS, Reason.ENCODER_CACHE) and not job.background:
                self._next.setdefault(reason, (job, now))

    def ahead_of(self, job: Job, reason: Reason, now: float) -> Job | None:
        """The job whose turn it is, if it has waited long enough to hold this one back."""
        waiter, since = self._next.get(reason, (None, now))
        # Two jobs that each have a turn must not hold each other back.
        has_turn = any(each is job for each, _ in self._next.values())
        return waiter if now - since > TURN_SECONDS and not has_turn else None

    def discard(self, job: Job) -> None:
        for reason in [reason for reason, (each, _) in self._next.items() if each is job]:
            del self._next[reason]

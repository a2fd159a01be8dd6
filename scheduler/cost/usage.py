"""Where the device's time goes while prompts wait for it."""

# Older steps count for less, by a factor of e in this many seconds of the device's time. Deadlines
# need the pace of the moment; a request's decodes come long after its start.
_RECENT_SECONDS, _LONG_SECONDS = 1.0, 30.0
_MIN_PREFILL_SHARE = 0.01


class Usage:
    def __init__(self) -> None:
        self.prefill_share = 1.0
        self.step_time = 0.0
        self._overhead = self._starts = 0.0

    def record(self, seconds: float, prefill: float, withheld: float, starts: int) -> None:
        keep = _LONG_SECONDS / (seconds + _LONG_SECONDS)
        self._overhead = keep * self._overhead + seconds - prefill - withheld
        self._starts = keep * self._starts + starts

    def record_full(self, seconds: float, prefill: float) -> None:
        """Only a step that left prompts waiting shows how much of the device they can get."""
        if seconds:
            weight = seconds / (seconds + _RECENT_SECONDS)
            share = max(_MIN_PREFILL_SHARE, min(1.0, prefill / seconds))
            self.prefill_share += weight * (share - self.prefill_share)
            self.step_time += weight * (seconds - self.step_time)

    @property
    def job_overhead(self) -> float:
        """The device time that a request takes besides its prefill: mostly its decodes."""
        return max(0.0, self._overhead) / (self._starts + 1)

"""A tenant's `tokens_per_minute`: reserve a call's tokens, then settle for what it really used."""

import math
from http import HTTPStatus

from ascend_serving.server.failures import Failure
from ascend_serving.server.limits.token_buckets import MINUTE, TokenBuckets


class Meter:
    """What one call has been charged in its tenant's two buckets.

    One bucket holds all that the tenant has used, and admits its background work. The other leaves
    that work out, and admits the rest. So background work never refuses an urgent call, and it
    waits until the tenant as a whole is back within its limit.
    """

    def __init__(self, buckets: TokenBuckets, tenant: str, limit: float, background: bool) -> None:
        self._buckets, self._limit = buckets, limit
        # The first admits this call.
        self._names = [f"all:{tenant}"] if background else [f"urgent:{tenant}", f"all:{tenant}"]
        self.paid = 0.0

    def reserve(self, prompts: int, outputs: int) -> None:
        """A call larger than the limit needs an empty bucket, and its excess delays later calls."""
        room = min(max(1, prompts + outputs), self._limit)
        tokens = max(room, prompts)
        if wait := self._buckets.charge(self._names, self._limit, tokens, needs_room=room):
            raise Failure(
                HTTPStatus.TOO_MANY_REQUESTS,
                f"This tenant's tokens_per_minute is {self._limit:.0f}, and the request needs "
                f"{room:.0f} for its prompt and max_tokens. Retry in {_duration(wait)}.",
                {"Retry-After": str(math.ceil(wait)), "retry-after-ms": str(math.ceil(wait * 1e3))},
            )
        self.paid = tokens

    def pay(self, total: float) -> None:
        if total != self.paid:
            self._buckets.charge(self._names, self._limit, total - self.paid)
            self.paid = total

    def headers(self) -> dict[str, str]:
        used = self._buckets.used(self._names[0], self._limit)
        return {
            "x-ratelimit-limit-tokens": f"{self._limit:.0f}",
            "x-ratelimit-remaining-tokens": str(max(0, math.floor(self._limit - used))),
            "x-ratelimit-reset-tokens": _duration(used * MINUTE / self._limit),
        }


def _duration(seconds: float) -> str:
    """As OpenAI writes it: 120ms, 1.5s or 6m0s."""
    minutes, milliseconds = divmod(math.ceil(seconds * 1000), 60_000)
    if minutes:
        return f"{minutes}m{milliseconds / 1000:g}s"
    return f"{milliseconds}ms" if 0 < milliseconds < 1000 else f"{milliseconds / 1000:g}s"

"""Spread prefill out while memory, not compute, is what holds the queue back.

A decode step is bound by reading the weights, so some prefill rides on it for free. When a prompt
must wait for memory anyway, small chunks on every step beat one large chunk and then idle padding.
"""

_LEAST_TOKENS = 32
_SLOW_DOWN = 0.9
_SPEED_UP = 1.02


class Pace:
    def __init__(self, most: int) -> None:
        self._most = most
        self._tokens = float(most)

    @property
    def tokens(self) -> int:
        return int(self._tokens)

    def update(self, waits_for_memory: bool) -> None:
        factor = _SLOW_DOWN if waits_for_memory else _SPEED_UP
        self._tokens = min(self._most, max(_LEAST_TOKENS, self._tokens * factor))

    def reset(self) -> None:
        self._tokens = self._most

"""Spread prefill out while memory, not compute, is what holds the queue back.

A decode step is bound by reading the weights, so some prefill rides on it for free. When a prompt
must wait for memory anyway, small chunks on every step beat one large chunk and then idle padding.
"""

from .efficiency import NextStep

# The factors for a step that waited for memory, and for one that did not. They balance where one
# step in six waits.
_SLOW_DOWN, _SPEED_UP = 0.9, 1.02


class Pace:
    def __init__(self, most: int) -> None:
        self._most = most
        self._tokens = float(most)

    def tokens(self, step: NextStep, waited_for_memory: bool) -> int:
        """The prefill for the next step."""
        least = step.cheap_chunk if waited_for_memory else 0
        factor = _SLOW_DOWN if waited_for_memory else _SPEED_UP
        self._tokens = min(self._most, max(least, self._tokens * factor))
        return int(self._tokens)

    def reset(self) -> None:
        self._tokens = self._most

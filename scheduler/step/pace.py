"""Spread prefill out while memory, not compute, is what holds the queue back.

A decode step is bound by reading the weights, so some prefill rides on it for free. When a prompt
must wait for memory anyway, small chunks on every step beat one large chunk and then idle padding.
"""

# The factors for a step that waited for memory, and for one that did not. They balance where one
# step in six waits.
_SLOW_DOWN, _SPEED_UP = 0.9, 1.02


class Pace:
    def __init__(self, most: int) -> None:
        self.tokens = self._most = float(most)  # of prefill, for the next step

    def waited_for_memory(self, least: int) -> None:
        self.tokens = min(self._most, max(least, self.tokens * _SLOW_DOWN))

    def had_memory(self) -> None:
        self.tokens = min(self._most, self.tokens * _SPEED_UP)

    def reset(self) -> None:
        self.tokens = self._most

"""Speculation: what drafts of each length yield, and which length suits the next step."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from operator import mul

from ..cost.model import CostModel, Work
from ..cost.usage import HISTORY

# One step in this many tries a longer draft than seems best, since traffic changes.
_EXPLORE_EVERY = 32


class Drafts:
    """`widest` maps each length that the engine can run to the most requests that it takes."""

    def __init__(self, widest: Mapping[int, int], cost: CostModel) -> None:
        self.length = max(widest)
        self._widest = dict(sorted(widest.items()))
        self._cost = cost
        # By position: how many drafts got that far, and the share of those that was accepted.
        self._tried = [1] * self.length
        self._rates = [1.0] * self.length
        self._offered = 1.0  # the share of the drafts asked for that came: n-grams may find none
        self._steps = 0
        self._chosen_for: tuple[int, bool] | None = None

    @property
    def passes(self) -> int:
        """As the cost model counts them. Where they never vary, they are part of the fixed cost."""
        return self.length if len(self._widest) > 1 else 0

    def tokens_a_step(self, length: int) -> float:
        return 1 + self._offered * sum(accumulate(self._rates[:length], mul))

    def verified(self, drafted: int, accepted: int) -> None:
        for position in range(min(drafted, accepted + 1)):
            tried = self._tried[position] = min(self._tried[position] + 1, HISTORY)
            self._rates[position] += ((position < accepted) - self._rates[position]) / tried

    def choose(self, requests: int, decodes: Work, busy: bool) -> None:
        """Set the length to draft after these decodes. If `busy`, prompts want the spare time."""
        if requests and self.length:
            offered = min(1.0, (decodes.tokens / requests - 1) / self.length)
            self._offered += (offered - self._offered) / _EXPLORE_EVERY
        self._steps += 1
        explores = self._steps % _EXPLORE_EVERY == 0
        if explores or self._chosen_for != (requests, busy):
            lengths = [length for length, most in self._widest.items() if requests <= most]
            time_of = self._cost.beside_prefill if busy else self._cost.predict
            best = self._quickest(lengths, max(1, requests), decodes.context, time_of)
            self.length = min((n for n in lengths if explores and n > best), default=best)
            self._chosen_for = None if explores else (requests, busy)

    def _quickest(
        self, lengths: list[int], requests: int, context: int, time_of: Callable[[Work], float]
    ) -> int:
        def seconds_a_token(length: int) -> float:
            tokens = round(requests * (1 + length * self._offered))
            return time_of(Work(tokens, 0, context, 0, length)) / self.tokens_a_step(length)

        return min(reversed(lengths), key=seconds_a_token)

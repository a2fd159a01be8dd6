"""How many draft tokens the emulated model accepts."""

from random import Random
from typing import Any

# Of each draft token that follows accepted ones, where the launch line states no rate.
DEFAULT_ACCEPTANCE = 0.7
_WITHOUT_A_MODEL = ("ngram", "suffix")


class Speculation:
    def __init__(self, config: Any) -> None:
        self.length: int = config.num_speculative_tokens if config else 0
        self.runs_a_model = bool(config) and not config.method.startswith(_WITHOUT_A_MODEL)
        # For each position, the chance that it and all before it are accepted.
        self.rates: list[float] = (config and config.synthetic_acceptance_rates) or [
            DEFAULT_ACCEPTANCE ** (position + 1) for position in range(self.length)
        ]
        self._random = Random(0)

    def accepted(self, drafts: int) -> int:
        draw = self._random.random()
        return sum(draw < rate for rate in self.rates[:drafts])

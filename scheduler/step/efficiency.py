"""What prefill of each size would add to the next step, and which sizes use the device well."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property

from ..cost.model import FULL_STEP, CostModel, Work
from ..cost.sizes import SIZES

# A step is efficient if its tokens cost at most this many times what they would in a full one.
_EFFICIENT = 1.15


@dataclass
class NextStep:
    cost: CostModel
    decodes: Work
    max_tokens: int
    min_chunk: int
    tokens_each: float = 1.0  # what a decode is expected to gain: more with speculation

    def time(self, prefill: int) -> float:
        work = self.decodes.with_chunk(0, prefill)
        return self.cost.predict(work) if work.tokens else 0.0

    @cached_property
    def plain(self) -> float:
        """With no prefill. A busy device seldom runs such a step, so a small chunk bounds it."""
        return min(self.time(0), self.time(self.min_chunk))

    def waste(self, prefill: int) -> float:
        """What this much prefill adds to the step, beyond what it would add to a full one."""
        return self.time(prefill) - self.plain - prefill * self._per_token

    @cached_property
    def efficient_chunk(self) -> int:
        """The least prefill that makes an efficient step."""
        for size in SIZES[bisect_left(SIZES, self.decodes.tokens + self.min_chunk) :]:
            tokens = size - self.decodes.tokens
            tolerated = (_EFFICIENT - 1) * tokens * self._per_token
            if tokens >= self._full_chunk or self.waste(tokens) <= tolerated:
                return tokens
        return self.min_chunk

    @property
    def cheap_chunk(self) -> int:
        """An efficient chunk, or more if it rides for free while the weights are read."""
        cost, decodes = self.cost, self.decodes
        idle = self.plain - cost.overhead - cost.decode_time(decodes.tokens, decodes.context)
        per_token = cost.prefill_time(0, 1)
        return max(self.efficient_chunk, int(idle / per_token) if per_token else 0)

    @cached_property
    def _full_chunk(self) -> int:
        seen = self.cost.trusted_tokens // 2
        return max(1, min(self.max_tokens - self.decodes.tokens, seen, FULL_STEP))

    @cached_property
    def _per_token(self) -> float:
        return (self.time(self._full_chunk) - self.plain) / self._full_chunk

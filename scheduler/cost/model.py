"""Learn what a step costs on this device from the steps that it has run."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from enum import Enum
from operator import mul
from typing import NamedTuple

import numpy as np

from .fit import Array, fit, fit_with_floor
from .sizes import CostBySize

# NPU matrix units work on this many tokens at a time. Whether padding to it is paid for is learned.
TILE = 128
# A step may cost no less than one of this many tokens: the weights are read, or the host is slow.
_FLOORS = (256, 512, 1024)
# Cost may grow less from these many tokens on, as the experts come into use.
_SATURATIONS = (4, 16)
_APART = slice(1, 5)  # the features that a step's size does not tell
# The fit starts as if this much of each had been seen to add nothing to a step. Else a few steps
# with one decode could put their whole cost down to it.
_UNSEEN = (10_000, 500_000, 2, 0)
# Until steps show what a token costs, prompts are still compared by their lengths.
_LEAST_PER_TOKEN = 1e-6
_MEMORY_STEPS = 64  # of each size
_STALL_STEPS = 2000  # for which a stall is remembered
_REFIT_EVERY = 16
_YOUNG_STEPS = 4  # of each size
# How fast the device's speed and the model's error follow each step.
_LEARNING_RATE = 0.1
# A step counts as off by no more than this, so that one compilation or pause barely matters.
_MAX_SURPRISE = 0.3
# A plan keeps this many mean errors in hand.
_MARGIN = 2.0
# Two predictions within this factor are the same, as far as the model can tell.
SAME_COST = 1.06
# The tokens of a step in an engine with no target, against which ours are judged.
FULL_STEP = 2048


class Work(NamedTuple):
    """The size of a step."""

    decodes: int = 0  # tokens
    prefill: int = 0  # tokens
    context: int = 0  # tokens of KV read
    pairs: int = 0  # query-key pairs of the prefill chunks
    drafts: int = 0  # passes of a draft model

    @property
    def tokens(self) -> int:
        return self.decodes + self.prefill

    def with_chunk(self, computed: int, tokens: int) -> "Work":
        decodes, prefill, context, pairs, drafts = self
        context += computed + tokens
        if tokens == 1 and computed:  # to the device, this is a decode
            return Work(decodes + 1, prefill, context, pairs, drafts)
        pairs += tokens * computed + tokens * tokens // 2
        return Work(decodes, prefill + tokens, context, pairs, drafts)


def largest(works: Sequence[Work]) -> Work:
    return Work(*map(max, zip(*works, strict=True)))


class Kind(Enum):
    """Steps that run different code on the device, and so are learned apart."""

    GRAPH_DECODE = "graph decode"
    EAGER_DECODE = "eager decode"
    PREFILL = "prefill"


def _dot(weights: Sequence[float], features: Sequence[int]) -> float:
    return sum(map(mul, weights, features))


class CostModel:
    """A slow fit for the shape of each kind of step, times one fast estimate of the speed."""

    def __init__(self, graph_sizes: tuple[int, ...] = ()) -> None:
        self.error = 0.1  # mean relative error
        self.stall = 0.0  # the most that a recent step overran, by taking over twice its time
        # The largest prefill that a prediction can be trusted for: twice the largest seen.
        self.trusted_tokens = 2 * TILE
        self._graph_sizes = sorted(graph_sizes)
        self._shapes: dict[Kind, list[float]] = {}
        # Each size forgets only as it gets new steps, so a long run of one cannot erase the others.
        self._steps: defaultdict[tuple[Kind, int], deque[Array]]
        self._steps = defaultdict(lambda: deque(maxlen=_MEMORY_STEPS))
        self._seen: Counter[tuple[Kind, int]] = Counter()
        self._near: Counter[tuple[Kind, int]] = Counter()  # samples, by quarter of a doubling
        self._by_size = CostBySize()
        self._floor = 0.0
        self._slowness, self._bias = 1.0, 0.0
        self._per_token = _LEAST_PER_TOKEN
        self._per_context = self._per_pair = self._overhead = 0.0
        self._per_decode = self._per_draft = 0.0
        self.efficiency = 1.0  # the part of a full step that goes to its tokens

    def predict(self, work: Work) -> float:
        kind, features = self._describe(work)
        if not (shape := self._shapes.get(kind) or self._shapes.get(Kind.PREFILL)):
            return 0.0
        seconds = _dot(shape, features)
        if work.prefill:
            seconds = self._by_size.corrected(work.tokens, seconds, features[_APART], shape[_APART])
            seconds = max(self._floor, seconds)
        return self._slowness * seconds

    @property
    def floor(self) -> float:
        """The least time of a step with any prefill."""
        return self._slowness * self._floor

    def at_worst(self, seconds: float) -> float:
        return seconds * (1 + _MARGIN * self.error)

    def safe(self, seconds: float) -> float:
        """The longest prediction that can be relied on to take no more than this."""
        return seconds / (1 + _MARGIN * self.error)

    def prefill_time(self, computed: int, tokens: int) -> float:
        """What these tokens add to large steps that run anyway."""
        return self._slowness * (
            self._per_token * tokens
            + self._per_context * (computed + tokens)
            + self._per_pair * tokens * (computed + tokens / 2)
        )

    def decode_time(self, tokens: int, context: int) -> float:
        """What these decodes add to large steps that run anyway."""
        return self._slowness * (
            (self._per_token + self._per_decode) * tokens + self._per_context * context
        )

    def beside_prefill(self, work: Work) -> float:
        """All the time of a large step with these decodes that does not go to its prefill."""
        drafting = self._slowness * self._per_draft * work.drafts
        return self.overhead + drafting + self.decode_time(work.decodes, work.context)

    @property
    def overhead(self) -> float:
        """What a full step takes besides its tokens."""
        return self._slowness * self._overhead

    def observe(self, work: Work, seconds: float) -> None:
        if not work.tokens or seconds <= 0:
            return
        self.trusted_tokens = max(self.trusted_tokens, 2 * work.prefill)
        kind, features = self._describe(work)
        size = work.tokens.bit_length()
        seen = self._seen[kind, size] = self._seen[kind, size] + 1
        scale, slowness = seconds, self._slowness
        if predicted := self.predict(work):
            surprise = max(-_MAX_SURPRISE, min(_MAX_SURPRISE, seconds / predicted - 1))
            self.error += _LEARNING_RATE * (abs(surprise) - self.error)
            if seen > _YOUNG_STEPS:
                overrun = seconds - predicted if seconds > 2 * predicted else 0.0
                self.stall = max(overrun, self.stall * (1 - 1 / _STALL_STEPS))
                scale, seconds = predicted, predicted * (1 + surprise)
            # At a new size the shape is in doubt, not the speed. If the speed took the blame for a
            # growing batch, the shape would never see its own error.
            near = kind, int(4 * math.log2(work.tokens))
            self._near[near] += 1
            if self._near[near] > _REFIT_EVERY:
                self._bias += _LEARNING_RATE * (surprise - self._bias)
                # A small bias is the fit's to mend, or the speed would drift from its older steps.
                if 1 + abs(self._bias) > SAME_COST:
                    self._slowness *= math.exp(_LEARNING_RATE * surprise)
        seconds, scale = seconds / slowness, scale / slowness
        self._steps[kind, size].append(np.array((*features, seconds, scale)))
        if seen < _REFIT_EVERY or seen % _REFIT_EVERY == 0:
            self._refit(kind)
        if (
            work.prefill
            and seen > _YOUNG_STEPS
            and _dot(self._shapes[kind], features) > self._floor
        ):
            self._by_size.add(work.tokens, seconds, features[_APART])

    def _refit(self, kind: Kind) -> None:
        steps = np.array(
            [step for key, each in self._steps.items() if key[0] is kind for step in each]
        )
        features, seconds, scales = steps[:, :-2], steps[:, -2], steps[:, -1]
        # A floor that no step has passed would take the place of the fixed cost.
        passed = bisect_left((TILE, *_FLOORS), self.trusted_tokens // 2)
        features[:, features.shape[1] - len(_FLOORS) - 1 + passed :] = 0
        doubts = np.zeros(features.shape[1])
        doubts[_APART] = _UNSEEN
        if kind is Kind.PREFILL:
            weights, self._floor = fit_with_floor(features, seconds, scales, doubts)
            self._read_rates(weights.tolist())
        else:
            weights = fit(features, seconds, scales, doubts)
        self._shapes[kind] = weights.tolist()

    def _read_rates(self, shape: list[float]) -> None:
        self._per_context, self._per_pair, self._per_decode, self._per_draft = shape[_APART]
        self._per_token = max(_LEAST_PER_TOKEN, sum(shape[5 + len(_SATURATIONS) :]))
        # Where the batch hardly varies, the fit may put a step's fixed cost down to its decodes.
        self._per_decode = min(self._per_decode, self._per_token)
        full = max(self._floor, _dot(shape, self._describe(Work().with_chunk(0, FULL_STEP))[1]))
        self._overhead = max(0.0, full - self.prefill_time(0, FULL_STEP) / self._slowness)
        self.efficiency = 1 - self._overhead / full if full else 1.0

    def _describe(self, work: Work) -> tuple[Kind, tuple[int, ...]]:
        tokens = work.decodes + work.prefill
        index = bisect_left(self._graph_sizes, tokens)
        captured = index < len(self._graph_sizes)
        if captured:  # the batch is padded to the next captured size
            tokens = self._graph_sizes[index]
        decode = Kind.GRAPH_DECODE if captured else Kind.EAGER_DECODE
        padded = -(-tokens // TILE) * TILE
        floors = [floor if floor > padded else padded for floor in _FLOORS]
        saturated = [size if size < tokens else tokens for size in _SATURATIONS]
        apart = work.context, work.pairs, work.decodes, work.drafts
        features = (1, *apart, *saturated, tokens, padded, *floors)
        return Kind.PREFILL if work.prefill else decode, features

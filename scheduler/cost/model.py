"""Learn what a step costs on this device from the steps that it has run."""

from bisect import bisect_left
from enum import Enum
from statistics import median
from typing import NamedTuple

from .regression import Regression

# NPU matrix units work on this many tokens at a time. Whether padding to it is paid for is learned.
TILE = 128
# Under about this many tokens, a step is bound by reading the weights.
_KNEE = 256
_FEATURES = 7
_MEMORY_STEPS = 400
_YOUNG_STEPS = 64
_REFIT_EVERY = 8
_DRIFT_RATE = 0.06
_ERROR_RATE = 0.03
_MAX_SURPRISE = 0.3
_FIRST_STEP_TOKENS = 256
# This many steps in a row, each off by this factor the same way, mean that the speed has changed.
_JUMP_STEPS, _JUMP_FACTOR = 8, 1.4


class Work(NamedTuple):
    """The size of a step."""

    decodes: int = 0  # tokens
    prefill: int = 0  # tokens
    context: int = 0  # tokens of KV read
    pairs: int = 0  # query-key pairs of the prefill chunks

    @property
    def tokens(self) -> int:
        return self.decodes + self.prefill

    def with_chunk(self, computed: int, tokens: int) -> "Work":
        return Work(
            self.decodes,
            self.prefill + tokens,
            self.context + computed + tokens,
            self.pairs + tokens * computed + tokens * tokens // 2,
        )


class Kind(Enum):
    """Steps that run different code on the device, and so are learned apart."""

    GRAPH_DECODE = "graph decode"
    EAGER_DECODE = "eager decode"
    PREFILL = "prefill"


class _Curve:
    """A slow fit for the shape of the cost, times a fast drift for the device's speed."""

    def __init__(self) -> None:
        self.shape = Regression(_FEATURES, _MEMORY_STEPS)
        self.drift = 1.0
        self.error = 0.1  # mean relative error
        self.samples = 0

    def predict(self, features: tuple[int, ...]) -> float:
        return self.drift * self.shape.predict(features)

    def observe(self, features: tuple[int, ...], seconds: float) -> None:
        if predicted := self.predict(features):
            # Clipped, so that one compilation or pause barely moves either figure.
            surprise = max(-_MAX_SURPRISE, min(_MAX_SURPRISE, seconds / predicted - 1))
            self.drift *= 1 + _DRIFT_RATE * surprise
            self.error += _ERROR_RATE * (abs(surprise) - self.error)
        self.shape.add(features, seconds / self.drift)
        self.samples += 1
        if self.samples < _YOUNG_STEPS or self.samples % _REFIT_EVERY == 0:
            # Old samples are restated at today's speed, so a change of speed leaves the shape be.
            self.shape.rescale(self.drift)
            self.shape.fit()
            self.drift = 1.0


class CostModel:
    def __init__(self, graph_sizes: tuple[int, ...] = ()) -> None:
        self._graph_sizes = sorted(graph_sizes)
        self._curves = {kind: _Curve() for kind in Kind}
        self._prefill = self._curves[Kind.PREFILL]
        self._doubted: list[tuple[float, _Curve, tuple[int, ...], float]] = []
        # The largest prefill that a prediction can be trusted for: twice the largest seen.
        self.trusted_tokens = _FIRST_STEP_TOKENS

    @property
    def error(self) -> float:
        """The mean relative error of recent predictions for steps with prefill."""
        return self._prefill.error

    @property
    def tile(self) -> int:
        """The multiple that a step should end on."""
        _, per_token, per_padded_token, *_ = self._prefill.shape.weights
        return TILE if per_padded_token > per_token else 1

    def predict(self, work: Work) -> float:
        kind, features = self._describe(work)
        curve = self._curves[kind]
        return (curve if curve.samples else self._prefill).predict(features)

    def observe(self, work: Work, seconds: float) -> None:
        if not work.tokens or seconds <= 0:
            return
        self.trusted_tokens = max(self.trusted_tokens, 2 * work.prefill)
        kind, features = self._describe(work)
        curve = self._curves[kind]
        predicted = curve.samples >= _YOUNG_STEPS and curve.predict(features)
        ratio = seconds / predicted if predicted else 1.0
        self._doubted.append((ratio, curve, features, seconds))
        ratios = [ratio for ratio, *_ in self._doubted]
        if min(ratios) > _JUMP_FACTOR or max(ratios) < 1 / _JUMP_FACTOR:
            if len(ratios) < _JUMP_STEPS:
                return
            # Every kind of step is affected, also one that is too rare to find out soon.
            for each in self._curves.values():
                each.drift *= median(ratios)
        for _, curve, features, seconds in self._doubted:
            curve.observe(features, seconds)
        self._doubted.clear()

    def prefill_time(self, computed: int, tokens: int) -> float:
        """What these tokens add to steps that run anyway."""
        _, per_token, per_padded, _, _, per_context, per_pair = self._prefill.shape.weights
        return self._prefill.drift * (
            (per_token + per_padded) * tokens
            + per_context * (computed + tokens)
            + per_pair * tokens * (computed + tokens / 2)
        )

    def decode_time(self, tokens: int, context: int) -> float:
        """What these decodes add to steps that run anyway."""
        _, per_token, per_padded, _, per_decode, per_context, _ = self._prefill.shape.weights
        return self._prefill.drift * (
            (per_token + per_padded + per_decode) * tokens + per_context * context
        )

    def overhead(self, decodes: Work) -> float:
        """What a full step spends on anything but its prefill."""
        tokens = decodes.tokens
        return self._prefill.predict((1, tokens, tokens, 0, tokens, decodes.context, 0))

    def free_tokens(self, decodes: Work) -> int:
        """The prefill that these decodes can carry for nothing, while the weights are read."""
        _, per_token, per_padded, *_ = self._prefill.shape.weights
        idle = self.predict(decodes) - self.overhead(decodes)
        return int(idle / (per_token + per_padded)) if per_token + per_padded else 0

    def _describe(self, work: Work) -> tuple[Kind, tuple[int, ...]]:
        tokens = work.decodes + work.prefill
        index = bisect_left(self._graph_sizes, tokens)
        captured = index < len(self._graph_sizes)
        if captured:  # the batch is padded to the next captured size
            tokens = self._graph_sizes[index]
        decode = Kind.GRAPH_DECODE if captured else Kind.EAGER_DECODE
        padded = -(-tokens // TILE) * TILE
        under_knee = max(0, _KNEE - padded)
        features = (1, tokens, padded, under_knee, work.decodes, work.context, work.pairs)
        return Kind.PREFILL if work.prefill else decode, features

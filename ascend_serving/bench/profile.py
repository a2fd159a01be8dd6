"""What a step costs on one device with one model: stored, shipped, or fitted to real steps."""

import math
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from random import Random
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from ascend_serving.bench.stored import read_stored, shipped
from ascend_serving.errors import UserError
from ascend_serving.scheduler.cost.fit import Regression
from ascend_serving.scheduler.cost.model import TILE, Work

FORMAT_VERSION = 3
_MIN_STEPS = 50
# A step this many times too long held a compilation or a pause, which traffic will not repeat.
_PAUSE_FACTOR = 3
# Nearer to the floor than this, a step says nothing of what its tokens cost.
_ABOVE_THE_FLOOR = 1.15
Cost = Annotated[float, Field(ge=0, le=1e9)]
Share = Annotated[float, Field(ge=0, le=1)]


class Profile(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Annotated[int, Field(ge=1, le=FORMAT_VERSION)] = FORMAT_VERSION
    name: str
    source: str
    floor_ms: Annotated[Cost, Field(gt=0)]
    base_ms: Cost
    token_us: Cost
    context_ns: Cost
    pair_ns: Cost
    decode_us: Cost = 0  # on top of token_us: sampling, and sending the token
    prefill_ms: Cost = 0  # on top, for a step with any prefill: it leaves the decode path
    prefill_floor_ms: Cost = 0  # the least that such a step takes: it runs eagerly
    # Each token uses `expert_share` of the experts, and reading all of them takes `experts_ms`.
    experts_ms: Cost = 0
    expert_share: Share = 1 / 16
    shared_token_us: Cost = 0  # on top, for the mean of the ranks' tokens: they share the experts
    # On top, by the tokens of the step: {256: 4, 512: 9} adds 9 ms from 257 to 512 tokens.
    token_steps_ms: dict[Annotated[int, Field(ge=1)], Cost] = {}
    draft_ms: Cost = 0  # on top, for each pass of a draft model
    transfer_us: Cost = 0  # to fetch one token's KV from a prefill node
    tile: Annotated[int, Field(ge=1)] = 1
    noise: Share = 0.03  # the standard deviation of log(time)
    stall_share: Share = 0  # of steps, which take `stall_ms` longer
    stall_ms: Cost = 0
    kv_tokens: Annotated[int, Field(ge=1024, le=200_000_000)]
    block_size: Annotated[int, Field(ge=1, le=8192)]
    overlapped: bool = True
    # The deployment that it stands for. `kv_tokens` is one data-parallel rank's.
    tensor_parallel_size: Annotated[int, Field(ge=1, le=1024)] = 1
    data_parallel_size: Annotated[int, Field(ge=1, le=1024)] = 1
    enable_expert_parallel: bool = False

    def seconds(self, work: Work, peers: Sequence[Work] = ()) -> float:
        """`peers` are the other ranks in lock-step. With none given, each is as busy as this."""
        ranks = (work, *peers)
        mean_tokens = sum(rank.tokens for rank in ranks) / len(ranks)
        all_tokens = mean_tokens * (len(ranks) if peers else self.data_parallel_size)
        milliseconds = (
            max(map(self._own_ms, ranks))
            + self.experts_ms * (1 - (1 - self.expert_share) ** all_tokens)
            + self.shared_token_us * mean_tokens / 1e3
            + self.draft_ms * max(rank.drafts for rank in ranks)
        )
        if any(rank.prefill for rank in ranks):
            milliseconds = max(milliseconds + self.prefill_ms, self.prefill_floor_ms)
        return milliseconds / 1e3

    def draw(self, work: Work, generator: Random, peers: Sequence[Work] = ()) -> float:
        """One step's time, with its noise and its chance of a stall."""
        noise = generator.lognormvariate(-(self.noise**2) / 2, self.noise)
        stalls = self.stall_share and generator.random() < self.stall_share
        return self.seconds(work, peers) * noise + stalls * self.stall_ms / 1e3

    def _own_ms(self, work: Work) -> float:
        padded = -(-work.tokens // self.tile) * self.tile
        return (
            max(self.floor_ms, self.base_ms + self.token_us * padded / 1e3)
            + self._stepped_ms(work.tokens)
            + self.decode_us * work.decodes / 1e3
            + (self.context_ns * work.context + self.pair_ns * work.pairs) / 1e6
        )

    def _stepped_ms(self, tokens: int) -> float:
        if not (steps := self.token_steps_ms):
            return 0.0
        size = min((size for size in steps if size >= tokens), default=max(steps))
        return steps[size] * max(1, tokens / size)


def shipped_profiles() -> dict[str, Path]:
    return shipped("profile")


def read_profile(name: str, flag: str = "--profile") -> Profile:
    """A file, or the name of a shipped profile."""
    return read_stored(Profile, "profile", name, flag)


def fit_profile(steps: Sequence[tuple[Work, float]], **facts: Any) -> Profile:
    """`facts` are the fields that steps cannot show, such as the name and the KV size."""
    if len(steps) < _MIN_STEPS or not any(work.prefill for work, _ in steps):
        raise UserError(
            f"The server has timed {len(steps)} steps, and a fit needs {_MIN_STEPS} with some "
            "prefill. Send it traffic first, with `ascend-serving replay`."
        )
    # Relative error finds the shape of the cost, whatever pauses there were.
    with_prefill = [seconds for work, seconds in steps if work.prefill]
    quickest = float(np.percentile(with_prefill, 20))
    # A floor can be told from the cost of tokens only with enough steps above it.
    above = sum(seconds > _ABOVE_THE_FLOOR * quickest for seconds in with_prefill)
    floors = (0.0, quickest) if above >= _MIN_STEPS else (0.0,)
    shapes = list(product((1, TILE), (0, 8, 32, 128, 256), floors))
    rough = {shape: _fit(steps, *shape, facts, relative=True) for shape in shapes}
    shape = min(shapes, key=lambda shape: rough[shape].noise)
    steady = [step for step in steps if step[1] < _PAUSE_FACTOR * rough[shape].seconds(step[0])]
    # A queue adds up seconds, and near saturation a few percent off on busy steps is amplified.
    return _fit(steady, *shape, facts, relative=False)


def _fit(
    steps: Sequence[tuple[Work, float]],
    tile: int,
    knee: int,
    prefill_floor: float,
    facts: Any,
    relative: bool,
) -> Profile:
    """Steps under `knee` tokens cost the floor. With prefill, none is under `prefill_floor`."""
    # Drafts of one length cannot be told from a step's fixed cost, and are counted as part of it.
    drafts_vary = len({work.drafts for work, _ in steps}) > 1
    regression = Regression(features=7, memory=math.inf)
    for work, seconds in steps:
        if not work.prefill or seconds > _ABOVE_THE_FLOOR * prefill_floor:
            padded = max(knee, -(-work.tokens // tile) * tile)
            sizes = padded, work.decodes, work.context, work.pairs
            features = (1, *sizes, bool(work.prefill), work.drafts * drafts_vary)
            regression.add(features, seconds, scale=seconds if relative else 1)
    regression.fit()
    facts = {"prefill_floor_ms": round(prefill_floor * 1e3, 3), **facts}
    profile = _profile(regression.weights, tile, knee, facts)
    noise = np.std([np.log(seconds / profile.seconds(work)) for work, seconds in steps])
    return profile.model_copy(update={"noise": round(min(1.0, float(noise)), 4)})


def _profile(weights: Sequence[float], tile: int, knee: int, facts: Any) -> Profile:
    base, token, decode, context, pair, prefill, draft = weights
    return Profile(
        floor_ms=max(0.001, round((base + token * knee) * 1e3, 3)),
        base_ms=round(base * 1e3, 3),
        token_us=round(token * 1e6, 3),
        decode_us=round(decode * 1e6, 3),
        prefill_ms=round(prefill * 1e3, 3),
        draft_ms=round(draft * 1e3, 3),
        context_ns=round(context * 1e9, 3),
        pair_ns=round(pair * 1e9, 3),
        tile=tile,
        **facts,
    )

"""What a step costs on one device with one model."""

from collections.abc import Sequence
from random import Random
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from ascend_serving.profiles.stored import read_stored
from ascend_serving.scheduler.cost.model import Work

FORMAT_VERSION = 4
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
    host_us: Cost = 0  # to load one token's KV from host memory
    kv_kib: Cost = 0  # one token's KV, on one card
    tile: Annotated[int, Field(ge=1)] = 1
    noise: Share = 0.03  # the standard deviation of log(time)
    error: Share | None = None  # how far off the costs typically are, where that is known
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

    def scaled(self, factor: float) -> "Profile":
        """Every step takes this many times as long."""
        steps = {tokens: ms * factor for tokens, ms in self.token_steps_ms.items()}
        costs = {
            k: v * factor
            for k, v in self
            if k[-3:] in ("_ms", "_us", "_ns") and k != "token_steps_ms"
        }
        return self.model_copy(update=costs | {"token_steps_ms": steps})

    def shared_by(self, times: int) -> "Profile":
        """The best that more cards could do: they share all but what the host spends."""
        host = ("decode_us", "prefill_ms", "prefill_floor_ms", "stall_ms", "transfer_us")
        update = {name: getattr(self, name) for name in host}
        update |= {
            name: getattr(self, name) * times for name in ("kv_tokens", "tensor_parallel_size")
        }
        return self.scaled(1 / times).model_copy(update=update)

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


def read_profile(name: str, flag: str = "--profile") -> Profile:
    """A file, or the name of a shipped profile."""
    return read_stored(Profile, "profile", name, flag)

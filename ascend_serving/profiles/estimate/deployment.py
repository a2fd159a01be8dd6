"""A model laid out over cards: what each card holds, and whether it fits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum

from ascend_serving.errors import UserError
from ascend_serving.profiles.estimate.card import Card
from ascend_serving.profiles.estimate.mixers import Mixer
from ascend_serving.profiles.estimate.model import Model
from ascend_serving.profiles.estimate.precision import Precision

GIB = 1 << 30
# Activations, captured graphs and the communication library's buffers.
_RESERVED_BYTES = 2.5 * GIB
_SIZES = (1, 2, 4, 8, 16, 32, 64)


class Graphs(str, Enum):
    """What a step of decodes alone runs in."""

    FULL = "full"
    PIECEWISE = "piecewise"
    NONE = "none"


@dataclass(frozen=True)
class Deployment:
    model: Model
    card: Card
    precision: Precision
    tensor_parallel: int = 1
    data_parallel: int = 1
    expert_parallel: bool = False
    memory_utilization: float = 0.9
    # The mean length of a running request. It matters where a layer keeps a window or a state.
    mean_context: int = 2048
    graphs: Graphs = Graphs.FULL

    @property
    def cards(self) -> int:
        return self.tensor_parallel * self.data_parallel

    @property
    def dense_bytes(self) -> float:
        return self.model.dense_weights * self.precision.dense.bytes / self.tensor_parallel

    @property
    def head_bytes(self) -> float:
        return self.model.head_weights * 2 / self.tensor_parallel

    @property
    def expert_bytes(self) -> float:
        """vLLM spreads the experts over every card, whole or in slices."""
        return self.model.expert_weights * self.precision.experts.bytes / self.cards

    @property
    def weight_bytes(self) -> float:
        idle = self.model.idle_weights * 2 / self.tensor_parallel
        return self.dense_bytes + self.head_bytes + self.expert_bytes + idle

    def kv_bytes(self, mixer: Mixer) -> float:
        """Of one token in one layer, on one card."""
        heads = max(1, mixer.kv_heads / self.tensor_parallel)
        return heads * mixer.kv_width * self.precision.kv_bytes

    @property
    def kv_tokens(self) -> int:
        request_bytes = sum(
            (self.kv_bytes(mixer) + mixer.index_bytes) * min(mixer.window, self.mean_context)
            + mixer.state_bytes / self.tensor_parallel
            for mixer in self.model.mixers
        )
        usable = self.card.memory_gib * GIB * self.memory_utilization - _RESERVED_BYTES
        return int((usable - self.weight_bytes) / max(1, request_bytes) * self.mean_context)

    @property
    def flags(self) -> str:
        flags = f"--tensor-parallel-size {self.tensor_parallel}"
        if self.data_parallel > 1:
            flags += f" --data-parallel-size {self.data_parallel}"
        return flags + " --enable-expert-parallel" * self.expert_parallel

    def check(self, longest_request: int) -> None:
        if fault := self._fault(longest_request):
            other = next((d for d in self._splits() if not d._fault(longest_request)), None)
            fix = "No split of it fits. Quantise it, lower --max-model-len, or take a larger card."
            raise UserError(f"{fault} {f'It fits with {other.flags}.' if other else fix}")

    def _fault(self, longest_request: int) -> str | None:
        model, size = self.model, self.tensor_parallel
        if self.expert_parallel and not model.experts:
            return "The model has no experts, so --enable-expert-parallel does not apply."
        if model.heads % size or any(m.kv_heads % size and size % m.kv_heads for m in model.mixers):
            return f"The model's attention heads cannot be split over {size} cards."
        if self.kv_tokens < longest_request:
            return (
                f"The model does not fit on {self.card.name} with {self.flags}. Its weights take "
                f"{self.weight_bytes / GIB:.1f} of each card's {self.card.memory_gib:g} GiB, "
                f"which leaves KV cache for {max(0, self.kv_tokens):,} tokens, and a request "
                f"needs {longest_request:,}."
            )
        return None

    def _splits(self) -> Iterator["Deployment"]:
        """The fewest cards first. Experts go over more ranks, and not a wider one, past a node."""
        sparse = bool(self.model.experts)
        sizes = [(tensor, data) for tensor in _SIZES for data in (_SIZES if sparse else (1,))]
        node = self.card.cards_per_node
        for tensor, data in sorted(sizes, key=lambda s: (s[0] * s[1], s[0] > node, s[1])):
            parallel = sparse and (self.expert_parallel or data > 1)
            yield replace(
                self, tensor_parallel=tensor, data_parallel=data, expert_parallel=parallel
            )

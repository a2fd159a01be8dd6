"""What a step costs: bytes over bandwidth, operations over rate, and a fixed time for each layer.

A card has its own constants, and a model has none. docs/benchmarks.md has their errors.
"""

from typing import Any

from ascend_serving.profiles.estimate.deployment import Deployment, Graphs
from ascend_serving.profiles.estimate.precision import FORMATS, Format
from ascend_serving.profiles.profile import Profile

# This part of reading the weights is not hidden behind a large step's arithmetic.
_EXPOSED_READING = 0.3
# Norms, activations and residuals move about this many bf16 hidden states a token in each layer.
_ACTIVATION_PASSES = 16
_STEP_SECONDS = 0.5e-3  # preparing the inputs, and sampling
# Before it was calibrated, the 910B's estimates of TTFT were off by about this much.
_UNMEASURED_ERROR = 0.5
_HOST_LINK_EFFICIENCY = 0.5  # a guess: blocks are copied one by one, and cards share a switch
_LARGEST_GRAPH = 512  # tokens, by vLLM's default
_MAX_KV_TOKENS = 200_000_000


def estimate(deployment: Deployment, name: str) -> Profile:
    costs, card, model = _Costs(deployment), deployment.card, deployment.model
    reading, fixed = costs.read(deployment.dense_bytes + deployment.head_bytes), costs.fixed()
    context, pair, windowed_decode, windowed_token = costs.attention()
    # Outside the full graph, the host launches each layer, and the device waits for it.
    eager = (model.layers * card.eager_layer_us + model.expert_layers * card.eager_experts_us) / 1e6
    launching = model.layers * card.piecewise_layer_us / 1e6
    fits_a_graph = launching and deployment.mean_context <= _LARGEST_GRAPH
    host = {
        Graphs.FULL: (0, eager),
        Graphs.PIECEWISE: (launching, 2 * launching if fits_a_graph else eager),
        Graphs.NONE: (eager, eager),
    }
    decode_floor, prefill_floor = host[deployment.graphs]
    seconds = {
        "floor_ms": max(fixed + reading, decode_floor),
        "base_ms": fixed + _EXPOSED_READING * reading,
        "token_us": costs.token() + windowed_token,
        "decode_us": costs.decode() + windowed_decode,
        "context_ns": context,
        "pair_ns": pair,
        "experts_ms": costs.read(deployment.expert_bytes),
        "shared_token_us": costs.shared_token(),
        "prefill_floor_ms": prefill_floor,
        "draft_ms": costs.draft(),
        "transfer_us": costs.kv_bytes() / (card.network_gb_s * 1e9 * card.link_efficiency),
        "host_us": costs.kv_bytes() / (card.host_gb_s * 1e9 * _HOST_LINK_EFFICIENCY),
    }
    units = {"ms": 1e3, "us": 1e6, "ns": 1e9}
    fields: dict[str, Any] = {
        key: float(f"{value * units[key[-2:]]:.4g}") for key, value in seconds.items()
    }
    return Profile(
        name=name,
        source="estimated from the model's config and "
        + ("published runs on such cards" if card.error else "the card's data sheet, not measured"),
        error=card.error or _UNMEASURED_ERROR,
        expert_share=model.expert_share,
        tile=card.tile,
        kv_tokens=min(deployment.kv_tokens, _MAX_KV_TOKENS),
        kv_kib=round(costs.kv_bytes() / 1024, 2),
        block_size=card.block_size,
        tensor_parallel_size=deployment.tensor_parallel,
        data_parallel_size=deployment.data_parallel,
        enable_expert_parallel=deployment.expert_parallel,
        **fields,
    )


class _Costs:
    """Seconds on one card."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment, self.model, self.card = deployment, deployment.model, deployment.card
        self.tensor, self.ranks = deployment.tensor_parallel, deployment.data_parallel

    def read(self, size: float) -> float:
        return size / (self.card.memory_gb_s * 1e9 * self.card.memory_efficiency)

    def compute(self, flops: float, reached: float, weights: Format = FORMATS["none"]) -> float:
        """`flops` are one rank's, and its cards share them."""
        return flops / self.tensor / (weights.tflops(self.card) * 1e12 * reached)

    def send(self, hidden_states: float, cards: int) -> float:
        card = self.card
        gb_s = card.link_gb_s
        if cards > card.cards_per_node:  # Traffic between two nodes spreads over all their ports.
            gb_s = min(gb_s, card.network_gb_s * card.cards_per_node / 2)
        elif card.full_mesh and cards > 1:
            gb_s *= (cards - 1) / (card.cards_per_node - 1)
        return hidden_states * self.model.hidden * 2 / (gb_s * 1e9 * self.card.link_efficiency)

    def fixed(self) -> float:
        model, card = self.model, self.card
        collectives = 2 * model.layers * (self.tensor > 1)
        collectives += 2 * model.expert_layers * (self.ranks > 1)
        # Routing to experts takes as many small kernels as the rest of a layer.
        kernels = (model.layers + model.expert_layers) * card.layer_us
        return _STEP_SECONDS + (kernels + collectives * card.link_latency_us) / 1e6

    def token(self) -> float:
        model = self.model
        all_reduces = 2 * model.layers * 2 * (self.tensor - 1) / self.tensor
        return (
            self.compute(
                2 * model.dense_weights,
                self.card.compute_efficiency,
                self.deployment.precision.dense,
            )
            + self.read(model.layers * _ACTIVATION_PASSES * model.hidden * 2)
            + self.send(all_reduces, self.tensor)
        )

    def shared_token(self) -> float:
        """A token's experts, and its way to the ranks that hold them and back."""
        model, deployment = self.model, self.deployment
        flops = 2 * model.expert_weights * model.expert_share
        copies = self.ranks - 1
        if deployment.expert_parallel:
            copies = min(copies, model.experts_per_token)
        # Each of its experts reads the token and writes a result, which is then read and summed.
        moved = 3 * model.experts_per_token * model.expert_layers * model.hidden * 2
        return (
            self.compute(flops, self.card.attention_efficiency, deployment.precision.experts)
            + self.read(moved / (self.tensor if deployment.expert_parallel else 1))
            + self.send(2 * model.expert_layers * copies, deployment.cards)
        )

    def decode(self) -> float:
        states = sum(mixer.state_bytes for mixer in self.model.mixers) / self.tensor
        head = self.compute(2 * self.model.head_weights, self.card.compute_efficiency)
        return self.card.request_us / 1e6 + head + self.read(2 * states)

    def attention(self) -> tuple[float, float, float, float]:
        """For a token of context and a pair; then for a decode and a token, in capped layers."""
        context = pair = capped_decode = capped_token = 0.0
        for mixer in self.model.mixers:
            reading = max(
                self.read(self.deployment.kv_bytes(mixer)),
                self.compute(mixer.decode_flops, self.card.compute_efficiency),
            )
            pairing = self.compute(mixer.prefill_flops, self.card.attention_efficiency)
            context += self.read(mixer.index_bytes)
            if (cap := min(mixer.window, mixer.reach)) < self.deployment.mean_context:
                capped_decode += cap * reading
                capped_token += cap * pairing
            else:
                context += reading
                pair += pairing
        return context, pair, capped_decode, capped_token

    def draft(self) -> float:
        """As with MTP or EAGLE: one more layer, and the output head."""
        deployment = self.deployment
        body = self.fixed() + self.read(deployment.dense_bytes + deployment.expert_bytes)
        return _STEP_SECONDS + body / self.model.layers + self.read(deployment.head_bytes)

    def kv_bytes(self) -> float:
        """Of one token."""
        mean = self.deployment.mean_context
        return sum(self.deployment.kv_bytes(m) * min(1, m.window / mean) for m in self.model.mixers)

"""A model's sizes, counted from its config."""

from dataclasses import dataclass, field
from typing import Any

from ascend_serving.errors import UserError
from ascend_serving.profiles.estimate.config_keys import Keys
from ascend_serving.profiles.estimate.mixers import Mixer, attention, is_recurrent, recurrent

_MAX_LAYERS = 1024
_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_CHOSEN = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_top_k", "moe_k")
_SHARED_SIZE = (
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
)
_SHARED_COUNT = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
# Nemotron-H has one of these to a layer, as a letter or a word.
_BLOCKS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_BLOCKS |= {"linear_attention": "mamba", "full_attention": "attention"}
_UNGATED = ("relu2", "relu", "gelu_new")


@dataclass
class Model:
    """Weights are counts of parameters, over all layers."""

    hidden: int
    heads: int
    vocabulary: int
    max_length: int
    experts: int
    experts_per_token: int
    idle_weights: int  # held, but not read in a step: the embedding and a vision tower
    mixers: list[Mixer] = field(default_factory=list)
    mlp_layers: int = 0  # with or without experts
    mlp_weights: int = 0  # those that every token uses
    expert_layers: int = 0
    expert_weights: int = 0

    @property
    def layers(self) -> float:
        return (len(self.mixers) + self.mlp_layers) / 2

    @property
    def head_weights(self) -> int:
        return self.hidden * self.vocabulary

    @property
    def dense_weights(self) -> int:
        return sum(mixer.weights for mixer in self.mixers) + self.mlp_weights

    @property
    def weights(self) -> int:
        return self.dense_weights + self.expert_weights + self.head_weights + self.idle_weights

    @property
    def expert_share(self) -> float:
        return min(1.0, self.experts_per_token / self.experts) if self.experts else 0.0


def describe(config: dict[str, Any]) -> Model:
    whole = Keys(config)
    whole = whole.section("thinker_config") or whole
    keys = whole.section("text_config", "llm_config", "language_config") or whole
    hidden, vocabulary = keys.size("hidden_size", "n_embd"), keys.size("vocab_size")
    experts = keys.size(*_EXPERTS, default=0)
    embedding = 0 if keys.get("tie_word_embeddings") else hidden * vocabulary
    model = Model(
        hidden=hidden,
        heads=keys.size("num_attention_heads", "n_head"),
        vocabulary=vocabulary,
        max_length=keys.size("max_position_embeddings", "seq_length", default=4096),
        experts=experts,
        experts_per_token=keys.size(*_CHOSEN) if experts else 0,
        idle_weights=embedding + _vision_weights(whole.section("vision_config")),
    )
    blocks = keys.get("hybrid_override_pattern", "layers_block_type") or ()
    layers = len(blocks) or keys.size("num_hidden_layers", "num_layers", "n_layer")
    if layers > _MAX_LAYERS:
        raise UserError(f"The model has {layers:,} layers, and the limit is {_MAX_LAYERS:,}.")
    for index in range(layers):
        if keys.get("model_type") == "nemotron_h":
            _add_block(model, keys, index, _BLOCKS.get(blocks[index], blocks[index]))
        else:
            has_state = is_recurrent(keys, index) or (blocks and blocks[index] == "mamba")
            _add_block(model, keys, index, "mamba" if has_state else "attention")
            _add_block(model, keys, index, "moe" if experts and _is_sparse(keys, index) else "mlp")
    return model


def _add_block(model: Model, keys: Keys, index: int, kind: str) -> None:
    if kind in ("mamba", "attention"):
        mixer = recurrent(keys) if kind == "mamba" else attention(keys, index)
        model.mixers.append(mixer)
        return
    if kind not in ("moe", "mlp"):
        raise UserError(f"The model's layer {index} is of the unknown kind {str(kind)[:40]!r}.")
    matrices = 2 if keys.get("mlp_hidden_act", "hidden_act") in _UNGATED else 3
    model.mlp_layers += 1
    if kind == "moe":
        width = keys.size("moe_intermediate_size", "intermediate_size")
        latent = keys.size("moe_latent_size", "routed_expert_hidden_size", default=0)
        model.expert_layers += 1
        model.expert_weights += model.experts * matrices * (latent or model.hidden) * width
        shared = _shared_width(keys, width)
        model.mlp_weights += model.hidden * (matrices * shared + model.experts + 2 * latent)
    else:
        names = ("intermediate_size_mlp", "dense_intermediate_size", "ffn_hidden_size")
        width = keys.size(*names, default=0) or keys.size("intermediate_size")
        model.mlp_weights += matrices * model.hidden * width


def _shared_width(keys: Keys, expert_width: int) -> int:
    # Gemma 4 runs a whole MLP beside its experts, and Llama 4 one more expert.
    if keys.get("enable_moe_block", "intermediate_size_mlp"):
        return keys.size("intermediate_size")
    return keys.size(*_SHARED_SIZE, default=keys.size(*_SHARED_COUNT, default=0) * expert_width)


def _is_sparse(keys: Keys, index: int) -> bool:
    if (listed := keys.of_layer(index, "mlp_layer_types", "moe_layer_freq")) is not None:
        return listed not in (0, "dense")
    step = keys.size("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    first = keys.size("first_k_dense_replace", "moe_layer_start_index", default=0)
    dense = keys.get("mlp_only_layers") or ()
    return index >= first and (index + 1) % step == 0 and index not in dense


def _vision_weights(tower: Keys | None) -> int:
    if tower is None:
        return 0
    width = tower.size("embed_dim", "hidden_size", "vt_hidden_size", default=0)
    return 12 * width**2 * tower.size("depth", "num_hidden_layers", default=0)

"""The part of a layer that mixes tokens: attention of some kind, or a recurrent state."""

import math
from dataclasses import dataclass, replace

from ascend_serving.errors import UserError
from ascend_serving.profiles.estimate.config_keys import Keys

_STATE_BYTES = 4  # Recurrent states are kept in float32.
_COMPRESSED = ("compressed_sparse_attention", "heavily_compressed_attention")
_KINDS = (
    *(None, "attention", "full_attention", "sliding_attention", "chunked_attention"),
    *("deepseek_sparse_attention", *_COMPRESSED),
)


@dataclass(frozen=True)
class Mixer:
    weights: int
    kv_heads: int = 1  # Tensor parallelism splits the cache no further than this.
    kv_width: float = 0  # numbers cached for each token, in each KV head
    prefill_flops: float = 0  # for each query-key pair
    decode_flops: float = 0
    window: float = math.inf  # the tokens that it keeps
    reach: float = math.inf  # the tokens that a query reads, where an indexer picks them
    index_bytes: float = 0  # the indexer's own cache, for each token
    state_bytes: int = 0  # for each request


def attention(keys: Keys, index: int) -> Mixer:
    kind = keys.of_layer(index, "layer_types")
    if kind not in _KINDS:
        raise UserError(
            f"The model's layer {index} is of the kind {str(kind)[:40]!r}, whose cost and KV cache "
            "cannot be estimated. Serve it, and fit a profile with --url."
        )
    if keys.get("compress_ratios"):
        return _compressed(keys, keys.of_layer(index, "compress_ratios"))
    if kind in _COMPRESSED or keys.get("compress_rates"):  # the same, as transformers writes it
        return _compressed(keys, keys.get("compress_rates")[kind] if kind in _COMPRESSED else 0)
    if keys.get("kv_lora_rank"):
        return _latent(keys)
    return _grouped(keys, _window(keys, index))


def _window(keys: Keys, index: int) -> float:
    if kind := keys.of_layer(index, "layer_types"):
        local = kind in ("sliding_attention", "chunked_attention")
    elif keys.get("hybrid_layer_pattern"):
        local = bool(keys.of_layer(index, "hybrid_layer_pattern"))
    else:  # Qwen's configs carry a window that they switch off.
        local = keys.get("use_sliding_window") or not keys.get("max_window_layers")
    window = keys.size("sliding_window", "attention_chunk_size", default=0)
    return window if local and window else math.inf


def _grouped(keys: Keys, window: float) -> Mixer:
    def size(name: str, *others: str, default: int) -> int:
        own = f"swa_{name}" if window < math.inf else f"global_{name}"
        return keys.size(own, *others, name, default=default)

    hidden = keys.size("hidden_size", "n_embd")
    heads = size("num_attention_heads", default=keys.size("num_attention_heads", "n_head"))
    of_global = () if window < math.inf else ("num_global_key_value_heads",)
    usual = keys.size("num_attention_groups", "multi_query_group_num", default=heads)
    kv_heads = size("num_key_value_heads", *of_global, default=usual)
    key = size("head_dim", default=hidden // heads)
    value = size("v_head_dim", default=key)
    gated = keys.get("attn_output_gate", "linear_num_value_heads")
    weights = hidden * ((heads + kv_heads) * (key + value) + (heads * value if gated else 0))
    flops = 2 * heads * (key + value)
    return Mixer(weights, kv_heads, key + value, flops, flops, window)


def _latent(keys: Keys) -> Mixer:
    """MLA. Decodes attend in the latent space, and prefill expands it first."""
    hidden, heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    rank, query_rank = keys.size("kv_lora_rank"), keys.size("q_lora_rank", default=0)
    plain, rotary = keys.size("qk_nope_head_dim"), keys.size("qk_rope_head_dim", default=0)
    value, queries = keys.size("v_head_dim"), heads * (plain + rotary)
    mixer = Mixer(
        weights=(query_rank * (hidden + queries) or hidden * queries)
        + hidden * (rank + rotary)
        + heads * (rank * (plain + value) + value * hidden),
        kv_width=rank + rotary,
        prefill_flops=2 * heads * (plain + rotary + value),
        decode_flops=2 * heads * (2 * rank + rotary),
    )
    if not keys.get("index_topk"):
        return mixer
    index_bytes = keys.size("index_head_dim", default=128)
    return replace(mixer, reach=keys.size("index_topk"), index_bytes=index_bytes)


def _compressed(keys: Keys, ratio: int | None) -> Mixer:
    """DeepSeek-V4 keeps one entry for `ratio` tokens, or else a short window."""
    hidden, heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    width, query_rank = keys.size("head_dim"), keys.size("q_lora_rank")
    output_rank, groups = keys.size("o_lora_rank"), keys.size("o_groups")
    weights = hidden * (query_rank + width + groups * output_rank)
    weights += heads * width * (query_rank + output_rank)
    flops = 4 * heads * width
    if not ratio:
        return Mixer(weights, 1, width, flops, flops, keys.size("sliding_window"))
    reach = keys.size("index_topk") * ratio
    return Mixer(weights, 1, width / ratio, flops / ratio, flops / ratio, reach=reach)


def recurrent(keys: Keys) -> Mixer:
    """Gated delta networks, Kimi's variant of them, and Mamba-2."""
    hidden = keys.size("hidden_size")
    if keys.get("linear_num_value_heads"):
        state = keys.size("linear_key_head_dim")
        values = keys.size("linear_num_value_heads") * keys.size("linear_value_head_dim")
        queries = keys.size("linear_num_key_heads") * state
    elif section := keys.section("linear_attn_config"):
        state = section.size("head_dim")
        values = queries = section.size("num_heads") * state
    else:
        state = keys.size("ssm_state_size", "mamba_d_state")
        heads = keys.size("mamba_num_heads", "mamba_n_heads")
        values = heads * keys.size("mamba_head_dim", "mamba_d_head")
        queries = keys.size("n_groups", "mamba_n_groups", default=1) * state
    return Mixer(hidden * (2 * queries + 3 * values), state_bytes=values * state * _STATE_BYTES)


def is_recurrent(keys: Keys, index: int) -> bool:
    if kind := keys.of_layer(index, "layer_types"):
        return kind in ("linear_attention", "mamba")
    if section := keys.section("linear_attn_config"):
        return index + 1 in (section.get("kda_layers") or ())
    return bool((index + 1) % keys.size("full_attention_interval", default=1))

"""Small configs with the layouts of recent models."""

import json

_SMALL = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 262_144,
    "dtype": "bfloat16",
}
_GEMMA_TEXT = _SMALL | {
    "model_type": "gemma4_text",
    "head_dim": 64,
    "global_head_dim": 128,
    "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
    "use_bidirectional_attention": "vision",
}
KINDS = {
    "glm5": _SMALL
    | {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "num_key_value_heads": 4,
        "n_routed_experts": 8,
        "index_topk": 2048,
    },
    "gemma4_text": _GEMMA_TEXT | {"architectures": ["Gemma4ForCausalLM"]},
    "gemma4": {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "dtype": "bfloat16",
        "text_config": _GEMMA_TEXT,
        "vision_config": {"model_type": "gemma4_vision"},
    },
    # Multimodal and hybrid. Its linear-attention state takes 4,096 tokens of attention's cache.
    "qwen3.5": {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "dtype": "bfloat16",
        "text_config": _SMALL
        | {
            "model_type": "qwen3_5_text",
            "head_dim": 128,
            "linear_num_value_heads": 32,
            "mamba_ssm_dtype": "float32",
        },
    },
    "deepseek_v4": _SMALL
    | {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "head_dim": 512,
        "n_routed_experts": 8,
        "compress_ratios": [0, 4, 128, 4],
    },
}


def write_kind(folder, kind):
    (folder / "config.json").write_text(json.dumps(KINDS[kind]))
    return str(folder)

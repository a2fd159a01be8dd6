"""Small configs with the layouts of recent models, and the sizes of a few real ones."""

import json

from tokenizers import Tokenizer, models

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


# Experts, MLA and a layer for MTP.
_DEEPSEEK_V3 = _SMALL | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "n_routed_experts": 8,
    "num_nextn_predict_layers": 1,
}


def _real(architecture, model_type, layers, hidden, heads, kv_heads, vocabulary, **more):
    return {
        "architectures": [f"{architecture}ForCausalLM"],
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 131_072,
        "dtype": "bfloat16",
        **more,
    }


PUBLISHED = {
    "Llama-3.1-8B": _real("Llama", "llama", 32, 4096, 32, 8, 128_256, intermediate_size=14336),
    "Qwen3-30B-A3B": _real("Qwen3Moe", "qwen3_moe", 48, 2048, 32, 4, 151_936, head_dim=128)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "DeepSeek-V3": _real("DeepseekV3", "deepseek_v3", 61, 7168, 128, 128, 129_280)
    | {"intermediate_size": 18432, "first_k_dense_replace": 3, "moe_intermediate_size": 2048}
    | {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8}
    | {"q_lora_rank": 1536, "kv_lora_rank": 512, "v_head_dim": 128}
    | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64},
    "Qwen3-Next-80B-A3B": _real("Qwen3Next", "qwen3_next", 48, 2048, 16, 2, 151_936, head_dim=256)
    | {"num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512}
    | {"shared_expert_intermediate_size": 512, "full_attention_interval": 4}
    | {"linear_num_key_heads": 16, "linear_key_head_dim": 128}
    | {"linear_num_value_heads": 32, "linear_value_head_dim": 128},
    "gpt-oss-120b": _real("GptOss", "gpt_oss", 36, 2880, 64, 8, 201_088, head_dim=64)
    | {"num_local_experts": 128, "num_experts_per_tok": 4, "intermediate_size": 2880}
    | {"layer_types": ["sliding_attention", "full_attention"] * 18, "sliding_window": 128},
}
DENSE = {
    "Qwen3-8B": _real("Qwen3", "qwen3", 36, 4096, 32, 8, 151_936, intermediate_size=12288),
    "Qwen3-32B": _real("Qwen3", "qwen3", 64, 5120, 64, 8, 151_936, intermediate_size=25600)
    | {"head_dim": 128},
    "Llama-3.1-70B": _real("Llama", "llama", 80, 8192, 64, 8, 128_256, intermediate_size=28672),
}


def write_kind(folder, kind, **changes):
    config = _DEEPSEEK_V3 if kind == "deepseek_v3" else KINDS[kind]
    (folder / "config.json").write_text(json.dumps(config | changes))
    if "vision_config" in config:  # Without a tokenizer, newer vLLM takes it for a text model.
        Tokenizer(models.BPE({"a": 0}, [])).save(str(folder / "tokenizer.json"))
    return str(folder)

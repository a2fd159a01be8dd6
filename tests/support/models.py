"""The real test model, and tiny Qwen models made on the spot."""

import json

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_config(folder, family="Qwen2", **changes):
    config = {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "vocab_size": 512,
        "hidden_size": 256,
        "intermediate_size": 176,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "torch_dtype": "bfloat16",
        # Large, so that the output depends on the context and the top logits are far apart.
        "initializer_range": 0.15,
    }
    (folder / "config.json").write_text(json.dumps(config | changes))
    return str(folder)


def write_model(folder, family, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(write_config(folder, family, **changes))
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    return str(folder)

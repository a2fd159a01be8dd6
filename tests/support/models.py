"""The real test model, and tiny Qwen models made on the spot."""

import json
from functools import cache
from pathlib import Path

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@cache
def real_model():
    """Its folder, fetched file by file, since some mirrors of the hub cannot serve a snapshot."""
    from huggingface_hub import hf_hub_download, list_repo_files

    files = [
        hf_hub_download(REAL_MODEL, name)
        for name in list_repo_files(REAL_MODEL)
        if name.endswith((".json", ".txt", ".safetensors")) and "/" not in name
    ]
    return str(Path(files[0]).parent)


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


if __name__ == "__main__":
    print(real_model())

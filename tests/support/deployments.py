"""One launch line for each shape of deployment that vllm-ascend's tutorials describe."""

import json
from dataclasses import dataclass, field

from tests.support.launch_lines import CHUNKING, S, line

SLO = {S: CHUNKING | {"constraints": "engine", "slo": {"ttft_ms": 3000, "tpot_ms": 60}}}
# A small model with DeepSeek V3's layout: latent attention, experts and a layer that drafts.
EXPERTS = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_hidden_layers": 4,
    "num_nextn_predict_layers": 1,
    "n_routed_experts": 32,
    "max_position_embeddings": 65_536,
    "dtype": "bfloat16",
}


def flag(name, **value):
    return f" --{name} {json.dumps(value, separators=(',', ':'))}"


def node(role):
    return flag("kv-transfer-config", kv_connector="ExampleConnector", kv_role=role)


@dataclass
class Deployment:
    flags: str
    budget: int
    ascend_keys: dict = field(default_factory=dict)
    warns: list = field(default_factory=list)

    def words(self, our_keys):
        return line(self.ascend_keys | our_keys, 32_768, self.budget, self.flags)


_RANKS = "-tp 2 -dp 4 --enable-expert-parallel --max-num-seqs 20"
_DRAFTS = flag("speculative-config", method="mtp", num_speculative_tokens=2)
_DECODE_GRAPHS = flag("compilation-config", cudagraph_mode="FULL_DECODE_ONLY")

DEPLOYMENTS = {
    "tensor parallel": Deployment("-tp 4 --max-num-seqs 48" + _DECODE_GRAPHS, 49_152),
    "pipeline parallel": Deployment("-tp 2 -pp 2 --max-num-seqs 48", 4096),
    "speculation": Deployment("-tp 4 --max-num-seqs 20" + _DRAFTS + _DECODE_GRAPHS, 6144),
    "experts across ranks": Deployment(
        _RANKS + _DRAFTS + _DECODE_GRAPHS,
        16_384,
        {"multistream_overlap_shared_expert": True},
    ),
    "balanced ranks": Deployment(_RANKS, 4096, {"enable_balance_scheduling": True}),
    "prefill node": Deployment(
        _RANKS + " --enforce-eager --no-enable-prefix-caching" + node("kv_producer"),
        24_576,
        {"recompute_scheduler_enable": True},
        ["no effect on a prefill node"],
    ),
    "decode node": Deployment(_RANKS + _DRAFTS + _DECODE_GRAPHS + node("kv_consumer"), 96),
    "decode node that recomputes": Deployment(
        _RANKS + _DRAFTS + _DECODE_GRAPHS + node("kv_consumer"),
        96,
        {"recompute_scheduler_enable": True},
    ),
}


_OPTIONS = {
    "scheduler_config": "max_num_batched_tokens max_num_seqs async_scheduling",
    "cache_config": "block_size enable_prefix_caching",
    "parallel_config": "tensor_parallel_size data_parallel_size pipeline_parallel_size "
    "enable_expert_parallel worker_cls",
    "compilation_config": "cudagraph_mode cudagraph_capture_sizes",
    "speculative_config": "method num_speculative_tokens",
    "kv_transfer_config": "kv_connector kv_role",
}


def options(config):
    """What a line tunes, as the platform has left it in the engine's config."""
    return config.additional_config | {
        name: getattr(section, name)
        for part, names in _OPTIONS.items()
        if (section := getattr(config, part))
        for name in names.split()
    }


def write_experts(folder):
    (folder / "config.json").write_text(json.dumps(EXPERTS))
    return str(folder)

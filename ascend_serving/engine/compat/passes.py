"""The compiler passes that only some versions of vLLM have."""

from typing import Any

from ascend_serving.engine.compat.symbol import Symbol

SEQUENCE_PARALLEL_PASS = Symbol("vllm.config.compilation:PassConfig.enable_sp", before="0.35")


def passes_shard_norms(pass_config: Any) -> bool:
    return SEQUENCE_PARALLEL_PASS.exists and pass_config.enable_sp

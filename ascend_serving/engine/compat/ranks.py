"""The loop of vLLM's data-parallel engines, which step together where the model has experts."""

from typing import Any

from ascend_serving.engine.compat.symbol import Symbol

_SYNC_INTERVAL = Symbol("vllm.config:ParallelConfig.dp_sync_interval", optional=True)


def sync_interval(config: Any) -> int:
    """In one turn of this many, the ranks ask each other whether any has a request left."""
    return config.parallel_config.dp_sync_interval if _SYNC_INTERVAL.exists else 32

"""The layout of a KV cache with no model behind it, which each vLLM describes in its own way."""

from typing import Any

from ascend_serving.engine.compat.symbol import Symbol

_INTERFACE = "vllm.v1.kv_cache_interface"

GROUP = Symbol(f"{_INTERFACE}:KVCacheGroup.from_layers", f"{_INTERFACE}:KVCacheGroupSpec")
# While there is a class for full attention, the other is only its base.
FULL_ATTENTION = Symbol(f"{_INTERFACE}:FullAttentionSpec", before="0.35")
ATTENTION = Symbol(f"{_INTERFACE}:AttentionSpec")
TENSOR = Symbol(
    f"{_INTERFACE}:KVCacheTensor(size, layers, layer_stride=, block_stride=)",
    f"{_INTERFACE}:KVCacheTensor(size, shared_by)",
)
MANAGER_CONFIG = Symbol(
    "vllm.v1.core.single_type_kv_cache_manager:FullAttentionManager.config(cls)", since="0.35"
)
LAYER_CONFIG = Symbol(f"{_INTERFACE}:KVCacheLayerConfig", since="0.35")
STAGE = Symbol("vllm.v1.kv_cache_interface:KVCacheStage(bytes_per_block, layers)", since="0.36")
RETENTION = Symbol(f"{_INTERFACE}:KVCacheConfig.prefix_cache_retention_interval", since="0.30")
CACHE_CONFIG = Symbol(f"{_INTERFACE}:KVCacheConfig")


def layers_name_their_manager() -> bool:
    return GROUP.name == "from_layers"


def attention_layer(block_size: int) -> Any:
    import torch

    kind = FULL_ATTENTION if FULL_ATTENTION.exists else ATTENTION
    spec = kind.get()(block_size=block_size, num_kv_heads=1, head_size=1, dtype=torch.float16)
    if not layers_name_their_manager():
        return spec
    return LAYER_CONFIG.get()(MANAGER_CONFIG.get()(), spec)


def spec_of(layer: Any) -> Any:
    return layer.spec if layers_name_their_manager() else layer


def kv_cache_config(cache: Any, layers: list[Any]) -> Any:
    """One group for each layer."""
    blocks = cache.num_gpu_blocks
    named = {str(index): layer for index, layer in enumerate(layers)}
    page = spec_of(layers[0]).page_size_bytes
    strides = TENSOR.only_taken(layer_stride=0, block_stride=page)
    groups = [
        GROUP.get()({name: layer}) if layers_name_their_manager() else GROUP.get()([name], layer)
        for name, layer in named.items()
    ]
    config = CACHE_CONFIG.get()(blocks, [TENSOR.get()(blocks * page, [*named], **strides)], groups)
    if RETENTION.exists:  # without it, layers with a window keep nothing to be hit
        config.prefix_cache_retention_interval = cache.prefix_cache_retention_interval
    if STAGE.exists:
        config.pipeline_stages = (STAGE.get()(page, frozenset(named)),)
        config.global_kv_cache_groups = tuple(groups)
    return config

"""The layout of a KV cache with no model behind it, which each vLLM describes in its own way."""

from typing import Any

from ascend_serving.engine.compat.symbol import Symbol

_INTERFACE = "vllm.v1.kv_cache_interface"

GROUP = Symbol(f"{_INTERFACE}:KVCacheGroup.from_layers", f"{_INTERFACE}:KVCacheGroupSpec")
ATTENTION = Symbol(f"{_INTERFACE}:FullAttentionSpec", f"{_INTERFACE}:AttentionSpec")
TENSOR = Symbol(
    f"{_INTERFACE}:KVCacheTensor(size, layers, layer_stride=, block_stride=)",
    f"{_INTERFACE}:KVCacheTensor(size, shared_by)",
)


def layers_name_their_manager() -> bool:
    return GROUP.name == "from_layers"


def attention_layer(block_size: int) -> Any:
    import torch

    spec = ATTENTION.get()(block_size=block_size, num_kv_heads=1, head_size=1, dtype=torch.float16)
    if not layers_name_their_manager():
        return spec
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
    from vllm.v1.kv_cache_interface import KVCacheLayerConfig

    return KVCacheLayerConfig(FullAttentionManager.config(), spec)


def spec_of(layer: Any) -> Any:
    return layer.spec if layers_name_their_manager() else layer


def kv_cache_config(blocks: int, layers: list[Any]) -> Any:
    """One group for each layer."""
    from vllm.v1.kv_cache_interface import KVCacheConfig

    named = {str(index): layer for index, layer in enumerate(layers)}
    page = spec_of(layers[0]).page_size_bytes
    strides = TENSOR.only_taken(layer_stride=0, block_stride=page)
    groups = [
        GROUP.get()({name: layer}) if layers_name_their_manager() else GROUP.get()([name], layer)
        for name, layer in named.items()
    ]
    return KVCacheConfig(blocks, [TENSOR.get()(blocks * page, [*named], **strides)], groups)

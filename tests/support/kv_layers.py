"""Layers with other KV caches than full attention's, as the installed vLLM describes them."""

import torch
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core.single_type_kv_cache_manager import MambaManager, SlidingWindowManager

from ascend_serving.engine.compat.simulation import layers_name_their_manager


def window_layer(block, window):
    shape = {"block_size": block, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float16}
    if not layers_name_their_manager():
        return interface.SlidingWindowSpec(**shape, sliding_window=window)
    manager = SlidingWindowManager.config(sliding_window=window)
    return interface.KVCacheLayerConfig(manager, interface.AttentionSpec(**shape))


def mamba_layer(cache_config, block, drafts):
    shape = {"block_size": block, "shapes": ((1,),), "dtypes": (torch.float16,)}
    caches = cache_config.enable_prefix_caching
    if not layers_name_their_manager():
        mode = cache_config.mamba_cache_mode = "align" if caches else "none"
        return interface.MambaSpec(**shape, mamba_cache_mode=mode, num_speculative_blocks=drafts)
    manager = MambaManager.config(enable_prefix_caching=caches, num_speculative_blocks=drafts)
    return interface.KVCacheLayerConfig(manager, interface.MambaSpec(**shape))

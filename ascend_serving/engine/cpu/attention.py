"""Our paged attention, as a vLLM attention backend."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from ascend_serving.engine.compat import cpu
from ascend_serving.engine.cpu.platform import BLOCK_SIZE
from ascend_serving.ops.paged_attention import Group, lay_out, paged_attention, write_kv


@dataclass(frozen=True)
class Batch:
    slots: Tensor
    block_size: int
    common: CommonAttentionMetadata
    # By sliding window: layers of one batch may differ in it.
    layouts: dict[int | None, list[Group]]

    def layout(self, window: int | None, dtype: torch.dtype) -> list[Group]:
        if window not in self.layouts:
            self.layouts[window] = lay_out(
                self.common.query_start_loc_cpu.tolist(),
                self.common.seq_lens.tolist(),
                self.common.block_table_tensor,
                self.block_size,
                dtype,
                window,
            )
        return self.layouts[window]


class BatchBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the base
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Batch:
        common = common_attn_metadata
        # A dummy run's tokens have slot -1. They go to block 0, which no request owns.
        slots = common.slot_mapping[: common.num_actual_tokens].clamp(min=0)
        return Batch(slots, self.kv_cache_spec.block_size, common, {})


class PagedAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        needs = {
            "ALiBi": alibi_slopes is not None,
            "soft-capped attention": bool(logits_soft_cap),
            "attention sinks": sinks is not None,
            "encoder attention": attn_type != AttentionType.DECODER,
            "KV sharing between layers": kv_sharing_target_layer_name is not None,
        }
        if missing := [name for name, needed in needs.items() if needed]:
            raise NotImplementedError(
                f"This model needs {' and '.join(missing)}, which the CPU platform lacks. "
                "Use a Qwen- or Llama-style model, an accelerator, or vLLM's own CPU build."
            )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale = scale
        self.window = sliding_window
        self.kv_cache_dtype = kv_cache_dtype

    def forward(
        self,
        layer: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # a dummy run
            return output.zero_()
        tokens = len(attn_metadata.slots)
        # vLLM indexes the cache by head before token. In memory the token comes first.
        kv_cache = kv_cache.transpose(1, 2).unflatten(-1, (2, self.head_size))
        write_kv(kv_cache, key[:tokens], value[:tokens], attn_metadata.slots)
        groups = attn_metadata.layout(self.window, query.dtype)
        paged_attention(query, kv_cache, groups, self.scale, output)
        return output


class PagedAttentionBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM's name for any out-of-tree backend

    @staticmethod
    def get_impl_cls() -> type[PagedAttention]:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return BLOCK_SIZE

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """Older versions ask the next two methods for the same layout."""
        return (cpu.KV_LAYOUTS.get().LBNHC,)

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        return (0, 1, 3, 2, 4) if include_num_layers_dimension else (0, 2, 1, 3)

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

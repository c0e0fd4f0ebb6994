"""The platform's attention backend. Its metadata is the model runner's own persistent buffers, passed on."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import get_dcp_group
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

from ascend_compile.integrations.vllm.cpu_platform.context_parallel import attend_to_own_keys, merge
from ascend_compile.targets.cpu.lowerings import paged


@dataclass
class Metadata:
    block_table: Tensor
    seq_lens: Tensor
    query_start_loc: Tensor
    slot_mapping: Tensor
    num_actual_tokens: int
    causal: bool


class Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Metadata:
        step = common_attn_metadata
        if not isinstance(step.causal, bool):
            raise NotImplementedError("ascend_compile's CPU attention cannot be causal for some requests only")
        return Metadata(
            step.block_table_tensor,
            step.seq_lens,
            step.query_start_loc,
            step.slot_mapping,
            step.num_actual_tokens,
            step.causal,
        )


def split_cache(kv_cache: Tensor, head_size: int) -> tuple[Tensor, Tensor]:
    """The keys and the values, [block, slot, head, channel], of vLLM's one tensor for both."""
    by_slot = kv_cache.transpose(1, 2)
    return by_slot[..., :head_size], by_slot[..., head_size:]


class Impl(AttentionImpl):
    """Runs where attention is outside our graph: between piecewise graphs, and under other backends."""

    supports_dcp = can_return_lse_for_decode = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if alibi_slopes is not None:
            raise NotImplementedError("ascend_compile's CPU attention has no ALiBi")
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_kv_heads, head_size, float(scale)
        self.kv_cache_dtype, self.attn_type, self.sinks = kv_cache_dtype, attn_type, sinks
        self.window, self.softcap = sliding_window or 0, float(logits_soft_cap or 0)
        self.run_length = get_current_vllm_config().parallel_config.cp_kv_cache_interleave_size
        if self.dcp_world_size > 1 and (self.window or sinks is not None or attn_type != AttentionType.DECODER):
            raise NotImplementedError("Context parallelism on the CPU serves causal attention with no window or sinks")
        self.cached = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)

    def scalars(self, metadata: Metadata) -> dict[str, Any]:
        causal = self.attn_type == AttentionType.DECODER and metadata.causal
        return {"scale": self.scale, "causal": causal, "window": self.window, "softcap": self.softcap}

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        if self.cached and kv_cache.numel():
            tokens = min(len(slots), len(key))
            paged.kv_write(key[:tokens], value[:tokens], *split_cache(kv_cache, self.head_size), slots[:tokens])

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        step = attn_metadata
        if step is None:
            return output.zero_()
        if self.dcp_world_size > 1:
            query, caches = get_dcp_group().all_gather(query.contiguous(), dim=1), split_cache(kv_cache, self.head_size)

            def attend(block_table: Tensor, lengths: Tensor, query_starts: Tensor, log_sums: Tensor) -> Tensor:
                pages = block_table, lengths, query_starts
                return paged.paged_attention(query, *caches, *pages, None, **self.scalars(step), log_sums=log_sums)

            return output.copy_(merge(*attend_to_own_keys(attend, query, step, self.run_length)))
        keys: tuple[Tensor, Tensor, Tensor | None] = (
            (*split_cache(kv_cache, self.head_size), step.block_table)
            if self.cached
            else (key[None], value[None], None)
        )
        attended = paged.paged_attention(
            query, *keys, step.seq_lens, step.query_start_loc, self.sinks, **self.scalars(step)
        )
        return output.copy_(attended)


class Backend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def _yes(cls, *_: Any) -> bool:
        return True

    supports_attn_type = supports_sink = supports_sliding_window = supports_non_causal = supports_head_size_v = _yes

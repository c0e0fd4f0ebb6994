"""The platform's attention backend. Its metadata is the model runner's own persistent buffers, passed on."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import get_dcp_group
from vllm.model_executor.layers.attention import ChunkedLocalAttention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

from ascend_compile.integrations.vllm.context_parallel import merge, own_keys_by_token
from ascend_compile.integrations.vllm.cpu_platform import quantized_cache
from ascend_compile.targets.cpu.lowerings import paged

_ONLY_PLAIN_UNDER_DCP = "Context parallelism on the CPU serves causal attention with no window, chunks, sinks or ALiBi"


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


def attend_to_own_keys(
    attend: Callable[..., Tensor], query: Tensor, step: Any, run_length: int
) -> tuple[Tensor, Tensor]:
    """This rank's part of causal attention under decode context parallelism, and its log-sum-exp."""
    table, lengths = own_keys_by_token(step.block_table, step.seq_lens, step.query_start_loc, len(query), run_length)
    starts, log_sums = torch.arange(len(query) + 1), torch.empty(query.shape[:2], dtype=torch.float32)
    return attend(block_table=table, lengths=lengths, query_starts=starts, log_sums=log_sums[None]), log_sums


class Impl(AttentionImpl):
    """Runs where attention is not our op: between piecewise graphs, under other backends, and for rarer features."""

    supports_dcp = can_return_lse_for_decode = supports_mtp_with_cp_non_trivial_interleave_size = True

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
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_kv_heads, head_size, float(scale)
        self.kv_cache_dtype, self.attn_type, self.sinks = kv_cache_dtype, attn_type, sinks
        self.window, self.softcap = sliding_window or 0, float(logits_soft_cap or 0)
        self.run_length = get_current_vllm_config().parallel_config.cp_kv_cache_interleave_size
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        is_plain = not self.window and sinks is None and alibi_slopes is None and attn_type == AttentionType.DECODER
        if self.dcp_world_size > 1 and not is_plain:
            raise NotImplementedError(_ONLY_PLAIN_UNDER_DCP)
        self.cached = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        is_quantized = self.cached and kv_cache_dtype in quantized_cache.DTYPES
        self.quantized = quantized_cache.QuantizedCache(kv_cache_dtype, head_size) if is_quantized else None

    def scalars(self, causal: bool) -> dict[str, Any]:
        causal = self.attn_type == AttentionType.DECODER and causal
        return {"scale": self.scale, "causal": causal, "window": self.window, "softcap": self.softcap}

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        if self.cached and kv_cache.numel():
            tokens = min(len(slots), len(key))
            if self.quantized:
                self.quantized.write(layer, key[:tokens], value[:tokens], kv_cache, slots[:tokens])
            else:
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
        if self.quantized:
            caches = self.quantized.operands(layer, kv_cache)
        else:
            keys, values = split_cache(kv_cache, self.head_size) if self.cached else (key[None], value[None])
            caches = {"key_cache": keys, "value_cache": values}
        settings: dict[str, Any] = caches | {
            "sinks": self.sinks,
            "alibi_slopes": self.alibi_slopes,
            "chunk": chunk_size(layer),
        }
        attend: Callable[..., Tensor] = partial(paged.paged_attention, **settings, **self.scalars(step.causal))
        if self.dcp_world_size == 1:
            table = step.block_table if self.cached else None
            return output.copy_(
                attend(query, block_table=table, lengths=step.seq_lens, query_starts=step.query_start_loc)
            )
        if chunk_size(layer):
            raise NotImplementedError(_ONLY_PLAIN_UNDER_DCP)
        query = get_dcp_group().all_gather(query.contiguous(), dim=1)
        return output.copy_(merge(*attend_to_own_keys(partial(attend, query), query, step, self.run_length)))


def chunk_size(layer: Any) -> int:
    """Of chunked local attention, or 0."""
    return layer.attention_chunk_size if isinstance(layer, ChunkedLocalAttention) else 0


class Backend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", *quantized_cache.DTYPES]

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if not spec.kv_quant_mode.is_per_token_head:
            return spec
        content_bytes = spec.head_size + spec.head_size_v + 2 * quantized_cache.SCALE_BYTES
        return dataclasses.replace(spec, state_content_bytes=content_bytes)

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

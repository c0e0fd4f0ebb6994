"""The platform's backend for multi-head latent attention. Every token takes the absorbed form."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import MLAAttentionImpl

from ascend_compile.integrations.vllm.cpu.attention import Backend, Metadata
from ascend_compile.targets.cpu import kernels


class LatentImpl(MLAAttentionImpl):
    """Runs where attention is outside our graph. The layer itself applies the up-projections."""

    def __init__(
        self, num_heads: int, head_size: int, scale: float, kv_lora_rank: int, sliding_window: int | None, **_: Any
    ) -> None:
        self.num_heads, self.head_size, self.scale, self.kv_lora_rank = num_heads, head_size, float(scale), kv_lora_rank
        self.window, self.sinks, self.dcp_world_size = sliding_window or 0, None, 1

    def scalars(self, metadata: Metadata) -> tuple[float, bool, int, float]:
        return self.scale, metadata.causal, self.window, 0.0

    def do_kv_cache_update(self, latent: Tensor, rotary_key: Tensor, kv_cache: Tensor, slots: Tensor, *_: Any) -> None:
        if kv_cache.numel():
            tokens = min(len(slots), len(latent))
            latents, keys = kv_cache[:, :, None].tensor_split([self.kv_lora_rank], dim=-1)
            kernels.kv_write(latent[:tokens, None], rotary_key[:tokens], latents, keys, slots[:tokens])

    def forward_mqa(self, query: Any, kv_cache: Tensor, step: Metadata, layer: Any) -> tuple[Tensor, None]:
        query, keys = torch.cat(query, dim=-1) if isinstance(query, tuple) else query, kv_cache[:, :, None]
        pages = (keys, keys[..., : self.kv_lora_rank], step.block_table, step.seq_lens, step.query_start_loc)
        return kernels.paged_attention(query, *pages, None, *self.scalars(step)), None

    def forward_mha(self, *_: Any, **__: Any) -> None:
        raise AssertionError("The metadata counts every token as a decode, so vLLM never asks for the expanded form")


class LatentBackend(Backend):
    @staticmethod
    def get_impl_cls() -> Any:
        return LatentImpl

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return False

"""The platform's MLA backend: absorbed, or expanded for requests with many new tokens."""

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import mla_attention
from vllm.v1.attention.backend import CommonAttentionMetadata, MLAAttentionImpl
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

from ascend_compile import ops
from ascend_compile.integrations.vllm.config import has_sparse_attention
from ascend_compile.integrations.vllm.cpu_platform.attention import Backend, Builder, Metadata, attend_to_own_keys
from ascend_compile.targets.cpu.lowerings import matmul, paged


class MlaMetadata(mla_attention.MLACommonMetadata):
    """KV connectors know a latent cache by this base class. vLLM's layer absorbs the decodes and expands the rest."""

    def __init__(self, step: Metadata) -> None:
        self.__dict__ = dict(vars(step))
        self.num_decodes, self.num_decode_tokens, self.num_prefills = len(step.seq_lens), step.num_actual_tokens, 0
        self.decode, self.prefill = step, None


class MlaBuilder(Builder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> MlaMetadata:
        step = self.build_for_cudagraph_capture(common_attn_metadata)
        if self.vllm_config.parallel_config.prefill_context_parallel_size > 1:
            # The ranks exchange the latents of the tokens that are not decodes.
            counts = split_decodes_and_prefills(
                common_attn_metadata, self.vllm_config.uniform_decode_query_len, treat_short_extends_as_decodes=False
            )
            step.num_decodes, step.num_prefills, step.num_decode_tokens, _ = counts
            return step
        decodes_only = common_attn_metadata.max_query_len <= self.vllm_config.uniform_decode_query_len
        if (
            decodes_only
            or has_sparse_attention(self.vllm_config)
            or self.vllm_config.parallel_config.decode_context_parallel_size > 1
        ):
            return step
        layer = self.vllm_config.compilation_config.static_forward_context[self.layer_names[0]]
        sizes = layer.kv_lora_rank, layer.qk_nope_head_dim, layer.qk_rope_head_dim, layer.v_head_dim
        starts, lengths = step.query_start_loc.tolist(), step.seq_lens.tolist()
        # The runner orders requests by their number of new tokens.
        for request in reversed(range(len(lengths))):
            tokens = starts[request + 1] - starts[request]
            if (
                tokens
                and lengths[request]
                and (tokens == 1 or ops.absorption_is_cheaper(tokens, lengths[request], *sizes))
            ):
                break
            step.num_decodes, step.num_decode_tokens = request, min(starts[request], step.num_actual_tokens)
        step.num_prefills = len(lengths) - step.num_decodes
        return step

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> MlaMetadata:
        return MlaMetadata(super().build(0, common_attn_metadata))


class MlaImpl(MLAAttentionImpl):
    """Runs where attention is outside our graph."""

    supports_dcp = can_return_lse_for_decode = supports_mtp_with_cp_non_trivial_interleave_size = True
    supports_dense_mha_prefill = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        sliding_window: int | None,
        kv_lora_rank: int,
        kv_b_proj: Any,
        topk_indices_buffer: Tensor | None = None,
        **_: Any,
    ) -> None:
        self.topk_indices, self.is_sparse = topk_indices_buffer, topk_indices_buffer is not None
        self.num_heads, self.head_size, self.scale, self.kv_lora_rank = num_heads, head_size, float(scale), kv_lora_rank
        self.window, self.sinks, self.kv_b_proj = sliding_window or 0, None, kv_b_proj
        self.run_length = get_current_vllm_config().parallel_config.cp_kv_cache_interleave_size

    def record_logical_topk_ready(self) -> None:
        """There is one stream, so nothing has to wait for the indexer."""

    def scalars(self, causal: bool) -> dict[str, Any]:
        return {"scale": self.scale, "causal": causal, "window": self.window}

    def split_cache(self, kv_cache: Tensor) -> tuple[Tensor, ...]:
        """The latents and the rotary keys."""
        return kv_cache[:, :, None].tensor_split([self.kv_lora_rank], dim=-1)

    def do_kv_cache_update(
        self, kv_c_normed: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, *_: Any
    ) -> None:
        if kv_cache.numel():
            tokens = min(len(slot_mapping), len(kv_c_normed))
            latents, rotary_keys = self.split_cache(kv_cache)
            paged.kv_write(kv_c_normed[:tokens, None], k_pe[:tokens], latents, rotary_keys, slot_mapping[:tokens])

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: MlaMetadata, layer: Any
    ) -> tuple[Tensor, Any]:
        """The layer itself applies the up-projections."""
        absorbed, rotary_query = q if isinstance(q, tuple) else q.tensor_split([self.kv_lora_rank], dim=-1)
        caches, step = self.split_cache(kv_c_and_k_pe_cache), attn_metadata
        settings = {"query": absorbed, "topk_indices": self.topk_indices, **self.scalars(step.causal)}
        attend = partial(paged.paged_latent_attention, rotary_query, *caches, **settings)
        if self.dcp_world_size > 1:
            return attend_to_own_keys(attend, absorbed, step, self.run_length)
        # Sparse attention is never expanded, so it is given the prefills too.
        lengths = step.seq_lens if self.is_sparse else step.seq_lens[: step.num_decodes]
        return attend(block_table=step.block_table, lengths=lengths, query_starts=step.query_start_loc), None

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: MlaMetadata,
        k_scale: Any,
        output: Tensor,
        **_: Any,
    ) -> None:
        query, kv_cache, step = q, kv_c_and_k_pe_cache, attn_metadata
        starts = (step.query_start_loc - step.num_decode_tokens).tolist()
        nope_dim = query.shape[-1] - k_pe.shape[-1]
        output.zero_()
        for request, length in list(enumerate(step.seq_lens.tolist()))[step.num_decodes :]:
            rows = slice(starts[request], starts[request + 1])
            if not length or not len(query[rows]):
                continue
            blocks = step.block_table[request, : -(-length // kv_cache.shape[1])]
            latents, rotary_keys = (each[blocks].flatten(0, 1)[:length] for each in self.split_cache(kv_cache))
            keys, values = self._up(latents[:, 0]).view(1, length, self.num_heads, -1).tensor_split([nope_dim], dim=-1)
            # The expanded keys are one block, and the queries the last of its positions.
            pages = torch.tensor([[0]]), torch.tensor([length]), torch.tensor([0, len(query[rows])])
            attended = paged.paged_attention(
                query[rows, :, :nope_dim],
                keys,
                values,
                *pages,
                sinks=None,
                softcap=0.0,
                **self.scalars(step.causal),
                rotary_query=query[None, rows, :, nope_dim:],
                rotary_keys=rotary_keys[None].expand(-1, -1, self.num_heads, -1),
            )
            output[rows] = attended.flatten(1)

    def _up(self, latents: Tensor) -> Tensor:
        layer = self.kv_b_proj
        if hasattr(layer, "base_layer"):
            return layer(latents)[0]
        # As in the absorbed form, the latents are not quantised.
        return matmul.linear(latents, mla_attention.get_and_maybe_dequant_weights(layer, latents.dtype), None)


class MlaBackend(Backend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto"]

    @staticmethod
    def get_impl_cls() -> Any:
        return MlaImpl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return MlaBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return False


class SparseMlaBackend(MlaBackend):
    @classmethod
    def is_sparse(cls) -> bool:
        return True

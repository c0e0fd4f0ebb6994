"""The indexer of DeepSeek's sparse attention. vLLM's own works in float8, and needs GPU kernels."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import get_dcp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.models import deepseek_v2
from vllm.utils.torch_utils import direct_register_custom_op
from vllm.v1.attention.ops.pcp import maybe_gather_indexer_k

from ascend_compile.integrations.vllm.context_parallel import own_keys_by_token
from ascend_compile.integrations.vllm.cpu_platform.mla import MlaBackend
from ascend_compile.targets.cpu.lowerings import paged


class IndexerCache(deepseek_v2.DeepseekV32IndexerCache):
    topk_indices: Tensor
    """The buffer from which attention reads each token's chosen positions."""

    def __init__(self, **settings: Any) -> None:
        config = get_current_vllm_config()
        in_floats = {"head_dim": config.model_config.hf_text_config.index_head_dim, "dtype": config.model_config.dtype}
        super().__init__(**settings | in_floats)
        self.parallel_config = config.parallel_config

    def get_attn_backend(self) -> Any:
        return MlaBackend


class Indexer(deepseek_v2.Indexer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.k_cache.topk_indices = self.topk_indices_buffer

    def forward(self, hidden_states: Tensor, qr: Tensor, positions: Tensor, rotary_emb: Any) -> None:
        query = self.wq_b(qr)[0].view(-1, self.n_head, self.head_dim)
        key, weights = self.wk_weights_proj(hidden_states)[0].split([self.head_dim, self.n_head], dim=-1)
        parts = query, self.k_norm(key)[:, None]
        rotated = rotary_emb(positions, *(each[..., : self.rope_dim] for each in parts))
        query, key = (
            torch.cat((rotary.reshape(*each.shape[:2], self.rope_dim), each[..., self.rope_dim :]), dim=-1)
            for rotary, each in zip(rotated, parts, strict=True)
        )
        # The scores' positive scale is left out, since it changes no choice.
        torch.ops.vllm.ascend_compile_indexer(query, key, weights, self.k_cache.prefix)


def _write_and_choose(query: Tensor, key: Tensor, weights: Tensor, layer_name: str) -> None:
    context = get_forward_context()
    if not context.attn_metadata:
        return
    step, cache = context.attn_metadata[layer_name], context.no_compile_layers[layer_name]
    parallel = cache.parallel_config
    is_pcp = parallel.prefill_context_parallel_size > 1
    key, slots = maybe_gather_indexer_k(
        key, context.slot_mapping[layer_name], step.num_decode_tokens, is_pcp, parallel.pcp_shard_decode_requests
    )
    tokens, keys = min(len(key), len(slots)), cache.kv_cache[:, :, None]
    paged.kv_write(key[:tokens], key[:tokens, :, :0], keys, keys[..., :0], slots[:tokens])
    pages = own_keys_by_token(
        step.block_table, step.seq_lens, step.query_start_loc, len(query), parallel.cp_kv_cache_interleave_size
    )
    indices = cache.topk_indices[: len(query)]
    scores = paged.indexer(indices, query, weights, cache.kv_cache, *pages)
    if (group := get_dcp_group()).world_size > 1:
        # Each rank keeps those of its choices that are among the best of all ranks'.
        everyone = group.all_gather(scores, dim=1)
        best = everyone.argsort(dim=1, descending=True, stable=True)[:, : scores.shape[1]]
        lost = torch.ones_like(everyone, dtype=torch.bool).scatter(1, best, False)
        own = indices.masked_fill(lost.chunk(group.world_size, dim=1)[group.rank_in_group], -1)
        indices.copy_(own.sort(dim=1, descending=True).values)


direct_register_custom_op("ascend_compile_indexer", _write_and_choose, fake_impl=lambda *_: None)
# Attention finds its results through the layer, so no graph shows that they are used.
torch.fx.node.has_side_effect(torch.ops.vllm.ascend_compile_indexer.default)

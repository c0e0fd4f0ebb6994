"""Attention over a paged KV cache, and the write to that cache."""

from typing import Any

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile.ops.paged import paged_attention_result
from ascend_compile.targets.cpu.graph import launch
from ascend_compile.targets.cpu.operands import dense_rows, native_lowering, never_copied

_CACHES = never_copied("key_cache", "value_cache")


@native_lowering(ops.kv_write, _CACHES)
def kv_write(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor) -> None:
    launch(
        "kv_write",
        key=dense_rows(key),
        value=dense_rows(value),
        key_cache=key_cache,
        value_cache=value_cache,
        slot_mapping=slot_mapping,
    )


@native_lowering(ops.paged_attention, _CACHES)
def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor | None,
    lengths: Tensor,
    query_starts: Tensor,
    sinks: Tensor | None,
    scale: float,
    causal: bool,
    window: int,
    softcap: float,
    **extras: Tensor | float | None,
) -> Tensor:
    """`extras` go to the kernel as they are. `Attention` in ops/attend.h lists them."""
    out = paged_attention_result(query, value_cache)
    launch(
        "paged_attention",
        out=out[None],
        query=dense_rows(query)[None],
        key_cache=key_cache,
        value_cache=value_cache,
        block_table=block_table,
        lengths=lengths,
        query_starts=query_starts,
        sinks=dense_rows(sinks),
        scale=scale,
        causal=causal,
        window=window,
        softcap=softcap,
        **extras,
    )
    return out


@native_lowering(ops.paged_attention_kv_write, _CACHES)
def paged_attention_kv_write(key: Tensor, value: Tensor, **operands: Any) -> Tensor:
    return paged_attention(key=dense_rows(key), value=dense_rows(value), **operands)


@native_lowering(ops.paged_latent_attention, never_copied("latent_cache", "rotary_cache"))
def paged_latent_attention(rotary_query: Tensor, latent_cache: Tensor, rotary_cache: Tensor, **operands: Any) -> Tensor:
    rotary = {"rotary_query": dense_rows(rotary_query)[None], "rotary_keys": rotary_cache}
    return paged_attention(
        key_cache=latent_cache, value_cache=latent_cache, sinks=None, softcap=0.0, **rotary, **operands
    )


def indexer(
    indices: Tensor, query: Tensor, weights: Tensor, key_cache: Tensor, block_table: Tensor, lengths: Tensor
) -> Tensor:
    """Write each token's best positions to `indices`, and give their scores. ops/indexer.cpp has the shapes."""
    scores = torch.empty(indices.shape, dtype=torch.float32, device=indices.device)
    pages = {"key_cache": key_cache, "block_table": block_table, "lengths": lengths}
    launch("indexer", indices=indices, scores=scores, query=dense_rows(query), weights=dense_rows(weights), **pages)
    return scores

"""Lowerings of attention over a paged cache, best first."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from sympy import Eq, Or
from torch import Tensor

from ascend_compile import ops
from ascend_compile.rewrite.inline import once_per_step
from ascend_compile.targets.limits import FLOAT16S, multiple_of, need, size_symbols
from ascend_compile.targets.lowering import Lowering, lowering
from ascend_compile.targets.npu import vendor
from ascend_compile.targets.npu.limits import CONTIGUOUS_CACHES, DENSE_PAGES, LARGE_CHIPS
from ascend_compile.targets.npu.lowerings import flash, triton_ops
from ascend_compile.targets.npu.lowerings.attention import FIA_DOCS, compressed_causal_mask
from ascend_compile.targets.npu.lowerings.by_token import (
    attend_to_gathered,
    from_first_visible_page,
    gather_for_each_token,
    hidden_keys,
    table_by_token,
    tokens_as_rows,
    visible_length,
)
from ascend_compile.targets.npu.lowerings.host_lengths import by_host_lengths

T, N, H, D, Dv, R, blocks, block, pages, softcap = size_symbols("T N H D Dv R blocks block pages softcap")

LONGEST_CONSTANT_LENGTH = 8192
"""Beyond it, paying for every position at every step is dearer than the host updates that it saves."""

GATHERING_NOTE = (
    "Attention gathers each token's keys and masks them on the device, which is slow: no fused operator fits."
)

_PAGED = need("a block table", lambda call: call["block_table"] is not None)
_NO_SINKS = need("no sinks", lambda call: call["sinks"] is None)
_ONE_QUERY_A_ROW: dict[str, Any] = {"chips": LARGE_CHIPS, "dtypes": FLOAT16S}
_ONE_QUERY_LIMITS = [
    Eq(softcap, 0),
    N <= 256,
    N <= 64 * H,
    D <= 512,
    multiple_of(D, 16),
    Eq(Dv, D),
    H * D <= 65535,
    multiple_of(block, 16),
    block <= 512,
    blocks * block * H * D <= vendor.UNLIMITED,
    pages * block <= 262144,
    T <= 65536,
]


@once_per_step
def _as_int32(metadata: Tensor) -> Tensor:
    return metadata.int().contiguous()


_shared_schedule = once_per_step(lambda *args: flash.schedule(*args))


@once_per_step
def _spaced(block_table: Tensor, spacing: int) -> Tensor:
    return _as_int32(block_table) if spacing == 1 else _as_int32(block_table) * spacing


def _has_evenly_spaced_blocks(call: ops.Call) -> bool:
    """The package's offsets into a cache are 32-bit."""
    caches = call["key_cache"], call["value_cache"]
    spacings = {flash.block_spacing(cache) for cache in caches}
    return len(spacings) == 1 and 0 not in spacings and len(caches[0]) * caches[0].stride(0) <= 2**32


def _flash_for(route: Lowering, longest_query: int) -> Lowering:
    run = route.op.by_name(functools.partial(flash_attn_with_kvcache, longest_query=longest_query))
    return dataclasses.replace(route, run=run, limits=[limit.subs(T, longest_query) for limit in route.limits])


@lowering(
    ops.paged_attention,
    chips=("A2", "A3"),
    modes=("aclgraph", "eager"),
    package=flash.PACKAGE,
    dtypes=FLOAT16S,
    needs=[_PAGED, DENSE_PAGES, need("blocks at whole multiples of their size", _has_evenly_spaced_blocks), _NO_SINKS],
    # Its workspace has 8 bytes a channel for every query token, head and 512 positions. vLLM keeps no room for it.
    limits=[D <= 256, Eq(Dv, D), Eq(block, 128), D * N * T * block * pages <= 2**34],
    for_longest_query=_flash_for,
    note="Attention reads lengths from the device. Its schedule is one launch a step outside the graph.",
    source="flash-attn-npu's source, flash_attn_with_kvcache; the page size is vllm-ascend's",
)
def flash_attn_with_kvcache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    scale: float,
    causal: bool,
    window: int,
    softcap: float,
    longest_query: int | None = None,
) -> Tensor:
    tokens, heads, _ = query.shape
    shared = (longest_query or tokens, scale, causal, window, softcap)
    sizes = (tokens, heads, *key_cache.shape[2:], key_cache.shape[1], block_table.shape[1], query.dtype)
    schedule = _shared_schedule(lengths, query_starts, -1, *sizes, *shared)
    metadata = (
        _spaced(block_table, flash.block_spacing(key_cache)),
        _as_int32(lengths),
        _as_int32(query_starts),
        schedule,
    )
    return flash.attention(query.contiguous(), key_cache, value_cache, *metadata, *shared)


def _one_query_a_row(
    operator: Callable[..., Any], query: Tensor, caches: Sequence[Tensor], scale: float, **rest: Any
) -> Tensor:
    attended = operator(
        query.reshape(query.shape[0], 1, query.shape[1] * query.shape[2]).contiguous(),
        *(cache.flatten(2) for cache in caches),
        num_query_heads=int(query.shape[1]),
        num_key_value_heads=int(caches[0].shape[2]),
        softmax_scale=scale,
        input_layout="BSH",
        **rest,
    )
    return attended[0].view(query.shape)


@lowering(
    ops.paged_attention,
    modes=["ge"],
    needs=[_PAGED, CONTIGUOUS_CACHES, _NO_SINKS],
    limits=_ONE_QUERY_LIMITS,
    note="Attention reads lengths from the device, and GE tiles it there.",
    source=f"torchair docs, ops.npu_fused_infer_attention_score_v2 and tiling_schedule_optimize; {FIA_DOCS}",
    **_ONE_QUERY_A_ROW,
)
def tensor_length_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    scale: float,
    causal: bool,
    window: int,
) -> Tensor:
    request, position, length = tokens_as_rows(lengths, query_starts, query.shape[0])
    table, block_size, mask = table_by_token(block_table, request), int(key_cache.shape[1]), None
    if window:
        # With one query the operator ignores its band mode, so a window is a mask.
        table, position, length = from_first_visible_page(table, position, length, window, block_size)
        mask = hidden_keys(position, length, table.shape[1] * block_size, causal, window)
    return _one_query_a_row(
        vendor.air_fused_infer_attention_score_v2,
        query,
        (key_cache, value_cache),
        scale,
        actual_seq_kvlen=visible_length(position) if causal else length,
        block_table=table,
        block_size=block_size,
        atten_mask=mask,
    )


@once_per_step
def _on_host(metadata: Tensor) -> Tensor:
    return metadata.cpu()


def host_length_attention(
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
) -> Tensor:
    mask = compressed_causal_mask(torch.bool, query.device) if causal or window else None
    metadata = (
        None if block_table is None else _as_int32(block_table),
        _on_host(lengths),
        _on_host(query_starts),
        mask,
    )
    sinks = None if sinks is None else sinks.bfloat16()
    return by_host_lengths(query.contiguous(), key_cache, value_cache, *metadata, sinks, scale, causal, window)


def _is_uncached_or_well_paged(call: ops.Call) -> Any:
    size = call["key_cache"].shape[1]
    return call["block_table"] is None or (not DENSE_PAGES(call) and size % 16 == 0 and size <= 1024)


_HOST_LENGTHS: dict[str, Any] = {
    "chips": LARGE_CHIPS,
    "dtypes": FLOAT16S,
    "needs": [
        need("contiguous blocks of a multiple of 16 slots, up to 1024", _is_uncached_or_well_paged),
        need("bfloat16 where there are sinks", lambda call: call["sinks"] is None or call.dtype == torch.bfloat16),
    ],
    "limits": [Eq(softcap, 0), N <= 256, N <= 64 * H, Or(Eq(D, 128), Eq(D, 64) & Eq(N, H)), Eq(Dv, D), R <= 4096],
    "source": FIA_DOCS,
}
lowering(ops.paged_attention, modes=["eager"], **_HOST_LENGTHS)(host_length_attention)


@lowering(
    ops.paged_attention,
    needs=[_PAGED, DENSE_PAGES],
    limits=[*(each for size in (D, Dv) for each in (size <= 256, multiple_of(size, 16))), multiple_of(block, 16)],
    note="Attention is our Triton kernel, which reads lengths and block tables on the device.",
    **triton_ops.ATTENTION,
)
def triton_attention(longest_query: int | None = None, **operands: Any) -> Tensor:
    return triton_ops.paged_attention(**triton_ops.with_dense_rows(operands), longest_query=longest_query)


@lowering(
    ops.paged_attention,
    modes=["aclgraph"],
    needs=[_PAGED, DENSE_PAGES, _NO_SINKS],
    # The last keeps the copy smaller than the cache.
    limits=[*_ONE_QUERY_LIMITS, pages * block <= LONGEST_CONSTANT_LENGTH, T * pages <= blocks],
    note="Attention masks a constant length on the device: each step copies and reads the whole block table's keys.",
    source=FIA_DOCS,
    **_ONE_QUERY_A_ROW,
)
def constant_length_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    scale: float,
    causal: bool,
    window: int,
) -> Tensor:
    hidden, keys, values = gather_for_each_token(
        query, block_table, lengths, query_starts, causal, window, key_cache, value_cache
    )
    # The operator masks scores by a select, but multiplies a hidden value by 0, which would not silence a NaN.
    values = values.masked_fill(hidden.permute(0, 3, 1, 2), 0)
    return _one_query_a_row(vendor.npu_fused_infer_attention_score_v2, query, (keys, values), scale, atten_mask=hidden)


@once_per_step
def _hidden_within_step(lengths: Tensor, query_starts: Tensor, tokens: int, causal: bool, window: int) -> Tensor:
    token = torch.arange(tokens, device=lengths.device)
    owner = (token[:, None] >= query_starts[None, 1 : lengths.shape[0] + 1]).sum(-1)
    hidden = hidden_keys(token, torch.full_like(token, tokens), tokens, causal, window)
    return hidden | (owner[:, None] != owner[None])[:, None, None]


@lowering(
    ops.paged_attention,
    limits=[T * pages * block * H * D <= 2**28],
    last_resort=True,
    note=GATHERING_NOTE,
    source="ATen",
)
def gathered_attention(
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
) -> Tensor:
    if block_table is not None:
        hidden, keys, values = gather_for_each_token(
            query, block_table, lengths, query_starts, causal, window, key_cache, value_cache
        )
    else:
        hidden = _hidden_within_step(lengths, query_starts, query.shape[0], causal, window)
        keys, values = (cache.expand(query.shape[0], -1, -1, -1) for cache in (key_cache, value_cache))
    return attend_to_gathered(query, keys, values, hidden, scale, sinks, softcap)


lowering(ops.paged_attention, modes=["aclgraph"], last_resort=True, **_HOST_LENGTHS)(host_length_attention)

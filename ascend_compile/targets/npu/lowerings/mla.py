"""Lowerings of MLA over a paged cache."""

import math
from typing import Any

import torch
from sympy import Eq
from torch import Tensor

from ascend_compile import ops
from ascend_compile._torch.symbolic import is_contiguous_or_false
from ascend_compile.rewrite.inline import once_per_step
from ascend_compile.targets.limits import FLOAT16S, multiple_of, need, one_of, size_symbols
from ascend_compile.targets.lowering import lowering
from ascend_compile.targets.npu import vendor
from ascend_compile.targets.npu.limits import LARGE_CHIPS, dense_pages
from ascend_compile.targets.npu.lowerings import by_token, triton_ops
from ascend_compile.targets.npu.lowerings import paged_attention as paged
from ascend_compile.targets.npu.lowerings.attention import FIA_DOCS

T, N, H, C, R, blocks, block, pages, window = size_symbols("T N H C R blocks block pages window")

CONTIGUOUS = need(
    "contiguous caches",
    lambda call: is_contiguous_or_false(call["latent_cache"]) and is_contiguous_or_false(call["rotary_cache"]),
)
DEEPSEEK_SIZES = [Eq(C, 512), Eq(R, 64)]
HEADS = one_of(N, 1, 2, 4, 8, 16, 32, 64, 128)
_PAGES = [*DEEPSEEK_SIZES, Eq(H, 1), multiple_of(block, 16), block <= 1024, Eq(window, 0)]


def _as_batch(query: Tensor) -> Tensor:
    return query[:, None].contiguous()


def _keys_of_each_token(
    query: Tensor, table: Tensor, lengths: Tensor, starts: Tensor, causal: bool
) -> tuple[Tensor, Tensor]:
    """Its row of the block table, and how many keys it sees."""
    request, position, length = by_token.tokens_as_rows(lengths, starts, query.shape[0])
    return by_token.table_by_token(table, request), by_token.visible_length(position) if causal else length


@lowering(
    ops.paged_latent_attention,
    chips=LARGE_CHIPS,
    modes=["ge"],
    dtypes=FLOAT16S,
    needs=[CONTIGUOUS],
    limits=[*_PAGES, HEADS, T <= 65536, pages * block <= 262144, blocks * block * C <= vendor.UNLIMITED],
    source=f"torchair docs, ops.npu_fused_infer_attention_score_v2; {FIA_DOCS}",
)
def tensor_length_latent_attention(
    query: Tensor,
    rotary_query: Tensor,
    latent_cache: Tensor,
    rotary_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    scale: float,
    causal: bool,
) -> Tensor:
    table, lengths = _keys_of_each_token(query, block_table, lengths, query_starts, causal)
    attended = vendor.air_fused_infer_attention_score_v2(
        _as_batch(query),
        latent_cache.flatten(2),
        latent_cache.flatten(2),
        query_rope=_as_batch(rotary_query),
        key_rope=rotary_cache.flatten(2),
        actual_seq_kvlen=lengths,
        block_table=table,
        num_query_heads=int(query.shape[1]),
        num_key_value_heads=1,
        softmax_scale=scale,
        input_layout="BSND",
        block_size=int(latent_cache.shape[1]),
    )
    return attended[0].view(query.shape)


_TRITON: dict[str, Any] = {
    "needs": [dense_pages("latent_cache", "rotary_cache")],
    "limits": [Eq(H, 1), C <= 512, multiple_of(C, 16), one_of(R, 16, 32, 64), multiple_of(block, 16)],
    "note": "MLA is our Triton kernel, which reads lengths and block tables on the device.",
}


@lowering(ops.paged_latent_attention, **_TRITON, **triton_ops.ATTENTION)
def triton_mla(longest_query: int | None = None, **operands: Any) -> Tensor:
    return triton_ops.paged_latent_attention(**triton_ops.with_dense_rows(operands), longest_query=longest_query)


@once_per_step
def _one_token_each(lengths: Tensor) -> Tensor:
    return torch.arange(lengths.shape[0] + 1, dtype=torch.int32, device=lengths.device)


@lowering(ops.partial_latent_attention, **_TRITON, **triton_ops.DECLARATION)
def triton_partial_mla(**operands: Any) -> tuple[Tensor, Tensor]:
    starts = _one_token_each(operands["lengths"])
    return triton_ops.partial_latent_attention(**triton_ops.with_dense_rows(operands), query_starts=starts)


@once_per_step
def _every_run(lengths: Tensor, positions: int, run: int) -> tuple[Tensor, Tensor]:
    """The lengths, and for each the runs of keys that it reaches, followed by -1."""
    runs = torch.arange(positions // run, device=lengths.device, dtype=torch.int32)
    return lengths.int(), torch.where(runs * run < lengths[:, None], runs, -1)[:, None, None]


def _sparse_attention(
    run: int,
    query: Tensor,
    rotary_query: Tensor,
    latent_cache: Tensor,
    rotary_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    scale: float,
    causal: bool,
    **_: Any,
) -> Tensor:
    table, lengths = _keys_of_each_token(query, block_table, lengths, query_starts, causal)
    lengths, chosen = _every_run(lengths, table.shape[1] * latent_cache.shape[1], run)
    attended = vendor.npu_sparse_flash_attention(
        _as_batch(query),
        latent_cache,
        latent_cache,
        chosen,
        scale,
        block_table=table,
        actual_seq_lengths_kv=lengths,
        query_rope=_as_batch(rotary_query),
        key_rope=rotary_cache,
        sparse_block_size=run,
        layout_kv="PA_BSND",
        attention_mode=2,
    )
    return attended[0].view(query.shape)


_SPARSE: dict[str, Any] = {
    "modes": ("aclgraph", "eager"),
    "dtypes": FLOAT16S,
    "needs": [CONTIGUOUS],
    "note": "MLA is the sparse operator with every key chosen, which reads its lengths from the device.",
    "source": "op-plugin docs, npu_sparse_flash_attention. No use of it as dense attention is known",
}


@lowering(ops.paged_latent_attention, chips=("A2", "A3"), limits=[*_PAGES, HEADS], **_SPARSE)
def sparse_attention_to_every_block(**operands: Any) -> Tensor:
    return _sparse_attention(math.gcd(int(operands["latent_cache"].shape[1]), 128), **operands)


@lowering(ops.paged_latent_attention, chips=["A5"], limits=[*_PAGES, N <= 128], **_SPARSE)
def sparse_attention_to_every_key(**operands: Any) -> Tensor:
    return _sparse_attention(1, **operands)


@lowering(
    ops.paged_latent_attention,
    limits=[T * pages * block * C <= 2**28],
    last_resort=True,
    note=paged.GATHERING_NOTE,
    source="ATen",
)
def gathered_latent_attention(
    query: Tensor,
    rotary_query: Tensor,
    latent_cache: Tensor,
    rotary_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    scale: float,
    causal: bool,
    window: int,
) -> Tensor:
    hidden, *keys = by_token.gather_for_each_token(
        query, block_table, lengths, query_starts, causal, window, latent_cache, rotary_cache
    )
    return by_token.attend_to_gathered(
        torch.cat((query, rotary_query), -1), torch.cat(keys, -1), keys[0], hidden, scale
    )

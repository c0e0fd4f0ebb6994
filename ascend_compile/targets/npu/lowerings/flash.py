"""Calls into flash-attn-npu, which reads lengths from the device by a schedule that is made once a step.

It does not install without CANN, so these calls follow its source. Its versions disagree on what a schedule holds,
and some give wrong numbers without an error, so only the one whose source was read is used.
"""

import importlib
from typing import Any

import torch
from torch import Tensor

from ascend_compile.ops.cost import Cost, paged_reads
from ascend_compile.targets.npu.vendor import define
from ascend_compile.targets.packages import Package

PACKAGE = Package("flash_attn_npu_3", "flash-attn-npu", versions=("0.4.2.post1",))


def block_spacing(cache: Tensor) -> int:
    """How many blocks' room lies between the starts of two blocks, or 0 if that is no whole number."""
    size = cache.shape[1:].numel()
    return 0 if cache.stride(0) % size else int(cache.stride(0) // size)


def _with_gaps_as_blocks(cache: Tensor) -> Tensor:
    """The package finds a block by its size and ignores strides. The lowering has scaled the block table to match."""
    blocks = (len(cache) - 1) * block_spacing(cache) + 1
    return cache.as_strided((blocks, *cache.shape[1:]), (cache.shape[1:].numel(), *cache.stride()[1:]))


def _shared_arguments(longest_query: int, scale: float, causal: bool, window: int, softcap: float) -> dict[str, Any]:
    """What the schedule and the attention must agree on."""
    return {
        "max_seqlen_q": longest_query,
        "softmax_scale": scale,
        "causal": causal,
        "window_size": (window - 1, 0 if causal else window - 1) if window else (-1, -1),
        "softcap": softcap,
        "num_splits": 0,
    }


def _schedule_result(
    lengths: Tensor,
    query_starts: Tensor,
    requests: int,
    tokens: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    block_size: int,
    pages: int,
    dtype: torch.dtype,
    longest_query: int,
    scale: float,
    causal: bool,
    window: int,
    softcap: float,
) -> Tensor:
    """`requests` is how many precede the padding, or -1 to read that from the device. `tokens` tells graphs apart."""
    return lengths.new_empty(1, dtype=torch.uint8)


def _schedule(lengths: Tensor, query_starts: Tensor, requests: int, _tokens: int, *rest: Any) -> Any:
    heads, kv_heads, head_size, block_size, pages, dtype, *shared = rest
    if requests < 0:
        requests = max((index + 1 for index, length in enumerate(lengths.tolist()) if length), default=1)
    return importlib.import_module(PACKAGE.name).get_scheduler_metadata(
        batch_size=requests,
        max_seqlen_k=pages * block_size,
        num_heads_q=heads,
        num_heads_kv=kv_heads,
        headdim=head_size,
        cache_seqlens=lengths[:requests].int(),
        qkv_dtype=dtype,
        cu_seqlens_q=query_starts[: requests + 1].int(),
        page_size=block_size,
        **_shared_arguments(*shared),
    )


def _attention_result(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    schedule: Tensor,
    longest_query: int,
    scale: float,
    causal: bool,
    window: int,
    softcap: float,
) -> Tensor:
    return query.new_empty(query.shape)


def _attention(query: Tensor, key_cache: Tensor, value_cache: Tensor, *rest: Any) -> Any:
    block_table, lengths, query_starts, schedule, *shared = rest
    arguments, block_size = _shared_arguments(*shared), key_cache.shape[1]
    # The package notes a schedule's arguments on the tensor, and checks them here. A graph reads a copy, without them.
    schedule._fa_scheduler_params = {
        **arguments,
        "varlen_q": True,
        "page_size": block_size,
        "max_seqlen_k": block_size * block_table.shape[1],
    }
    return importlib.import_module(PACKAGE.name).flash_attn_with_kvcache(
        query,
        _with_gaps_as_blocks(key_cache),
        _with_gaps_as_blocks(value_cache),
        cache_seqlens=lengths,
        page_table=block_table,
        cu_seqlens_q=query_starts,
        scheduler_metadata=schedule,
        **arguments,
    )


schedule = define("flash_schedule", _schedule_result, _schedule)
attention = define("flash_attention", _attention_result, _attention, cost=Cost(paged_reads("key_cache", "value_cache")))

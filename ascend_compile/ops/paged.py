"""Attention over a paged KV cache, with all its metadata in tensors.

Requests lie side by side along the token dimension: request r owns the tokens from `query_starts[r]` up to
`query_starts[r + 1]`, which are the last of its `lengths[r]` positions. Slot -1, a length of 0 and tokens that
no request owns are padding: they write nothing, and their output rows mean nothing (the CPU's are 0).
"""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ascend_compile.ops.cost import Cost, paged_reads
from ascend_compile.ops.definition import op, wide
from ascend_compile.ops.operands import INDEX

_CACHE_SHAPES: dict[str, Any] = {"key_cache": "blocks block H D", "value_cache": "blocks block H Dv"}
METADATA_DTYPES = dict.fromkeys(("block_table", "lengths", "query_starts"), INDEX)
_ATTENTION: dict[str, Any] = {
    "cost": Cost(paged_reads("key_cache", "value_cache")),
    "query": "T N D",
    "block_table": "R pages",
    "lengths": "R",
    "sinks": "N",
    **_CACHE_SHAPES,
}


def sample_step(
    dtype: torch.dtype,
    requests: list[tuple[int, int]],
    *,
    padding: int = 0,
    heads: tuple[int, int] = (4, 2),
    head_size: int = 128,
    block_size: int = 128,
) -> tuple[Tensor, ...]:
    """The tensors of `paged_attention_kv_write` for requests of (new tokens, length), in shuffled blocks."""
    pages = max(1, -(-max(length for _, length in requests) // block_size))
    table = 1 + torch.randperm(len(requests) * pages, dtype=torch.int32).view(len(requests), pages)
    slot_mapping = [
        int(table[request, position // block_size]) * block_size + position % block_size
        for request, (tokens, length) in enumerate(requests)
        for position in range(length - tokens, length)
    ] + [-1] * padding
    return (
        *(torch.randn(len(slot_mapping), count, head_size, dtype=dtype) for count in (heads[0], heads[1], heads[1])),
        *(torch.randn(table.numel() + 1, block_size, heads[1], head_size, dtype=dtype) for _ in range(2)),
        torch.tensor(slot_mapping, dtype=torch.int64),
        table,
        torch.tensor([length for _, length in requests], dtype=torch.int32),
        torch.tensor([0, *accumulate(tokens for tokens, _ in requests)], dtype=torch.int32),
    )


def _step_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    decode, prefill, mixed = [(1, 130), (1, 7), (0, 0)], [(9, 9), (4, 4)], [(1, 200), (6, 131), (3, 3)]
    yield *sample_step(dtype, decode, padding=1), None, 0.09, True, 0, 0.0
    yield *sample_step(dtype, prefill), None, 0.09, True, 0, 0.0
    yield *sample_step(dtype, mixed, padding=2), None, 0.09, True, 0, 0.0
    yield *sample_step(dtype, decode, padding=1), None, 0.09, True, 5, 0.0
    yield *sample_step(dtype, mixed), None, 0.09, True, 5, 0.0
    yield *sample_step(dtype, mixed), None, 0.3, True, 0, 2.0
    yield *sample_step(dtype, mixed), torch.randn(4, dtype=dtype), 0.09, True, 0, 0.0


def _write_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    _, key, value, key_cache, value_cache, slot_mapping, *_ = sample_step(dtype, [(1, 130), (3, 7)], padding=2)
    yield key, value, key_cache, value_cache, slot_mapping
    yield *torch.cat((key, value), dim=1).chunk(2, dim=1), key_cache.clone(), value_cache.clone(), slot_mapping


def _attention_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for query, _, _, key_cache, value_cache, _, *rest in _step_samples(dtype):
        yield query, key_cache, value_cache, *rest
    query, key, value, *_, lengths, starts = sample_step(dtype, [(9, 9), (4, 4)], padding=3)
    yield query, key[None], value[None], None, lengths, starts, None, 0.09, False, 0, 0.0


@op(
    fake=lambda: None,
    samples=_write_samples,
    writes=("key_cache", "value_cache"),
    dtypes={"slot_mapping": INDEX},
    key="T H D",
    slot_mapping="T",
    **_CACHE_SHAPES,
)
def kv_write(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor) -> None:
    """Write each token's key and value to its slot."""
    real = slot_mapping >= 0
    blocks, offsets = slot_mapping[real] // key_cache.shape[1], slot_mapping[real] % key_cache.shape[1]
    key_cache[blocks, offsets] = key[real]
    value_cache[blocks, offsets] = value[real]


def real_tokens(lengths: Tensor, query_starts: Tensor) -> Tensor:
    counts = query_starts[: len(lengths) + 1].diff()
    return (lengths > 0).repeat_interleave(counts).nonzero().flatten() + query_starts[0]


def paged_attention_result(query: Tensor, value_cache: Tensor) -> Tensor:
    return query.new_empty((*query.shape[:2], value_cache.shape[-1]))


@op(
    fake=paged_attention_result,
    samples=_attention_samples,
    real_rows=real_tokens,
    dtypes=METADATA_DTYPES,
    **_ATTENTION,
)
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
) -> Tensor:
    """Attend each request's queries to its keys.

    A query sees keys fewer than `window` positions away, scores are squashed to within `softcap`, and 0 turns
    either off. A head's sink is a logit that takes weight and has no value. Without a block table nothing is
    cached: the caches are one block that holds this step's tokens.
    """
    out = paged_attention_result(query, value_cache).zero_()
    block_size, group = key_cache.shape[1], query.shape[1] // key_cache.shape[2]
    starts = query_starts.tolist()
    for request, length in enumerate(lengths.tolist()):
        begin, end = starts[request : request + 2]
        if length == 0 or begin == end:
            continue
        length = end - begin if block_table is None else length
        first_query = length - (end - begin)
        first_key = max(0, first_query - window + 1) if window and causal else 0
        positions = torch.arange(first_key, length, device=query.device)
        if block_table is None:
            place = (torch.zeros_like(positions), begin + positions)
        else:
            place = (block_table[request, positions // block_size].long(), positions % block_size)
        keys, values = (wide(cache[place]).repeat_interleave(group, dim=1) for cache in (key_cache, value_cache))
        scores = torch.einsum("qnd,knd->nqk", wide(query[begin:end]), keys) * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        distance = torch.arange(first_query, length, device=query.device)[:, None] - positions
        if causal:
            scores = scores.masked_fill(distance < 0, -torch.inf)
        if window:
            scores = scores.masked_fill(distance.abs() >= window, -torch.inf)
        if sinks is not None:
            scores = torch.cat((scores, sinks.view(-1, 1, 1).expand(-1, end - begin, 1).to(scores.dtype)), dim=-1)
        out[begin:end] = torch.einsum("nqk,knd->qnd", scores.softmax(-1)[..., : len(positions)], values)
    return out


def _write_then_attend(
    run: Callable[..., Any], key: Tensor, value: Tensor, slot_mapping: Tensor, **operands: Any
) -> Any:
    run(kv_write, key, value, operands["key_cache"], operands["value_cache"], slot_mapping)
    return run(paged_attention, **operands)


@op(
    fake=paged_attention_result,
    samples=_step_samples,
    real_rows=real_tokens,
    writes=("key_cache", "value_cache"),
    decomposition=_write_then_attend,
    dtypes={**METADATA_DTYPES, "slot_mapping": INDEX},
    **_ATTENTION,
)
def paged_attention_kv_write(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    sinks: Tensor | None,
    scale: float,
    causal: bool,
    window: int,
    softcap: float,
) -> Tensor:
    """`kv_write`, then `paged_attention`."""
    kv_write.reference(key, value, key_cache, value_cache, slot_mapping)
    attended: Tensor = paged_attention.reference(
        query, key_cache, value_cache, block_table, lengths, query_starts, sinks, scale, causal, window, softcap
    )
    return attended

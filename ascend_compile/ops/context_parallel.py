"""Attention to the part of a context that one rank holds, under decode context parallelism."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_compile.ops.cost import Cost, paged_reads
from ascend_compile.ops.definition import op, wide
from ascend_compile.ops.operands import INDEX
from ascend_compile.ops.paged import sample_step


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for requests in ([(1, 9), (1, 40)], [(1, 300), (1, 7), (1, 1)]):
        query, _, _, keys, _, _, table, lengths, _ = sample_step(dtype, requests, heads=(4, 1), head_size=576)
        parts = [part.contiguous() for each in (query, keys) for part in each.split(512, dim=-1)]
        yield *parts, table, lengths - 1, 0.05


def partial_result(query: Tensor) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty((*query.shape[:2], 1), dtype=torch.float32)


@op(
    fake=partial_result,
    samples=_samples,
    dtypes={"block_table": INDEX, "lengths": INDEX},
    cost=Cost(paged_reads("latent_cache", "rotary_cache")),
    query="T N C",
    rotary_cache="blocks block H R",
    block_table="T pages",
    lengths="T",
)
def partial_latent_attention(
    query: Tensor,
    rotary_query: Tensor,
    latent_cache: Tensor,
    rotary_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Absorbed MLA of each token to its own `lengths` keys, and the log-sum-exp by which ranks merge their parts.

    A token with no key gives zeros, and a log-sum-exp of -inf.
    """
    attended, log_sums = partial_result(query)
    block_size = latent_cache.shape[1]
    for token, length in enumerate(lengths.tolist()):
        positions = torch.arange(length, device=query.device)
        place = block_table[token, positions // block_size].long(), positions % block_size, 0
        latents, rotary_keys = wide(latent_cache[place]), wide(rotary_cache[place])
        scores = (wide(query[token]) @ latents.T + wide(rotary_query[token]) @ rotary_keys.T) * scale
        attended[token], log_sums[token] = scores.softmax(-1) @ latents, scores.logsumexp(-1, keepdim=True)
    return attended, log_sums

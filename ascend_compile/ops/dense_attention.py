"""Attention over dense keys and values, as in a model with a static cache or with none."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_compile.ops.cost import Cost, paged_reads
from ascend_compile.ops.definition import op, wide
from ascend_compile.ops.operands import INDEX, MASK

ABSORBING_BIAS = 256
"""Added in 16 bits, a bias larger than this rounds the score away, as a finite mask value is meant to."""


def attention_result(query: Tensor, value: Tensor) -> Tensor:
    """Token-major, so that the transpose and reshape which models do next are views."""
    batch, heads, tokens, _ = query.shape
    return query.new_empty((batch, tokens, heads, value.shape[-1])).transpose(1, 2)


def _scores(
    query: Tensor, key: Tensor, mask: Tensor | None, scale: float, causal: bool, softcap: float, is_plain: bool
) -> Tensor:
    scores = query @ key.mT * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if causal:
        mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None and mask.is_floating_point():
        biased = scores + mask
        scores = torch.where(
            mask.abs() > ABSORBING_BIAS, biased.to(mask.dtype if is_plain else biased.dtype), biased
        ).to(scores.dtype)
    elif mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    return scores


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    def heads(count: int, tokens: int) -> Tensor:
        return torch.randn(2, count, tokens, 64, dtype=dtype)

    seen = torch.arange(32) < torch.tensor([20, 7]).view(2, 1, 1, 1)
    yield heads(4, 1), heads(2, 32), heads(2, 32), seen, 0.125, False
    yield heads(4, 9), heads(4, 9), heads(4, 9), None, 0.2, True
    yield heads(4, 5), heads(1, 11), heads(1, 11), None, 0.125, False
    yield heads(2, 3), heads(2, 7), heads(2, 7), torch.randn(1, 2, 3, 7, dtype=dtype), 0.125, False
    yield heads(4, 1), heads(2, 32), heads(2, 32), seen, 0.125, False, True, 2 * torch.randn(4, dtype=dtype)
    yield heads(4, 3), heads(2, 32), heads(2, 32), seen, 0.5, False, False, None, 2.0
    yield *(heads(9, 4).transpose(1, 2) for _ in range(3)), None, 0.2, True


@op(
    fake=attention_result,
    samples=_samples,
    dtypes={"mask": MASK},
    query="B N S D",
    key="B H L D",
    value="B H L Dv",
)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    causal: bool,
    plain_softmax: bool = False,
    sinks: Tensor | None = None,
    softcap: float = 0.0,
) -> Tensor:
    """torch's scaled_dot_product_attention with GQA. The mask has four dimensions and broadcasts.

    With `plain_softmax` it is attention as written out, which differs in three ways. A row whose keys are all hidden
    gives NaN, not zeros. A bool mask replaces hidden scores, so a NaN among them is lost. A score with a large bias
    is rounded to the mask's dtype.

    `sinks` has for each head a logit that takes weight and has no value. A `softcap` bounds the scores by tanh.
    """
    if plain_softmax or softcap or sinks is not None:
        key, value = (wide(each).repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
        scores = _scores(wide(query), key, mask, scale, causal, softcap, plain_softmax)
        if sinks is not None:
            scores = torch.cat((scores, sinks[:, None, None].expand(*scores.shape[:3], 1)), dim=-1)
        weights = scores.softmax(-1)[..., : key.shape[2]]
        if not plain_softmax:
            weights = weights.masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
        return attention_result(query, value).copy_(weights @ value)
    if mask is not None and mask.is_floating_point():
        mask = mask.to(wide(query).dtype)
    attended = F.scaled_dot_product_attention(
        wide(query), wide(key), wide(value), mask, scale=scale, is_causal=causal, enable_gqa=True
    )
    return attention_result(query, value).copy_(attended)


def _dense_write_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for _, key, value, key_cache, value_cache, positions, *_ in _write_samples(dtype):
        yield key, value, key_cache, value_cache, positions


@op(
    fake=lambda: None,
    samples=_dense_write_samples,
    dtypes={"positions": INDEX},
    writes=("key_cache", "value_cache"),
    key_cache="B H L D",
    value_cache="B H L Dv",
    positions="W",
)
def dense_write(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, positions: Tensor) -> None:
    """Write key and value at `positions` of the caches."""
    key_cache.index_copy_(2, positions.long(), key)
    value_cache.index_copy_(2, positions.long(), value)


def _write_then_attend(
    run: Callable[..., Any],
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    positions: Tensor,
    **operands: Any,
) -> Any:
    run(dense_write, key, value, key_cache, value_cache, positions)
    return run(attention, key=key_cache, value=value_cache, **operands)


def _write_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for positions in (torch.tensor([19]), torch.arange(3, 8)):
        query, key, value = (torch.randn(2, heads, len(positions), 64, dtype=dtype) for heads in (4, 2, 2))
        key_cache, value_cache = (torch.randn(2, 2, 32, 64, dtype=dtype) for _ in range(2))
        mask = (torch.arange(32) <= positions[:, None])[None, None]
        yield query, key, value, key_cache, value_cache, positions, mask, 0.125, False


@op(
    fake=attention_result,
    samples=_write_samples,
    decomposition=_write_then_attend,
    dtypes={"positions": INDEX, "mask": MASK},
    cost=Cost(paged_reads("key_cache", "value_cache")),
    writes=("key_cache", "value_cache"),
    query="B N S D",
    key_cache="B H L D",
    value_cache="B H L Dv",
    positions="W",
)
def attention_kv_write(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    positions: Tensor,
    mask: Tensor | None,
    scale: float,
    causal: bool,
    plain_softmax: bool = False,
    sinks: Tensor | None = None,
    softcap: float = 0.0,
) -> Tensor:
    """`dense_write`, then `attention` to the caches."""
    dense_write.reference(key, value, key_cache, value_cache, positions)
    attended: Tensor = attention.reference(
        query, key_cache, value_cache, mask, scale, causal, plain_softmax, sinks, softcap
    )
    return attended

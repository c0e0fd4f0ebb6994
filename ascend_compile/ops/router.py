"""The router of a mixture of experts: from a token's logits to its experts and their weights."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_compile.ops.definition import op, wide


def _result(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    return logits.new_empty(logits.shape[0], top_k), logits.new_empty(logits.shape[0], top_k, dtype=torch.int32)


def _distinct_logits(dtype: torch.dtype) -> Tensor:
    """Which of two equal scores wins is left open."""
    return (torch.rand(5, 16).argsort() / 4 - 2).to(dtype)


def _softmax_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    yield _distinct_logits(dtype), 2, False
    yield _distinct_logits(dtype), 4, True


@op(fake=_result, samples=_softmax_samples, logits="T E")
def topk_softmax(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """The `top_k` largest of each row's softmax, and their experts. With `renormalize` a row's weights sum to 1."""
    chosen, topk_ids = wide(logits).topk(top_k)
    topk_weights = chosen.softmax(-1) if renormalize else wide(logits).softmax(-1).gather(1, topk_ids)
    return topk_weights.to(logits.dtype), topk_ids.int()


def _grouped_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    yield _distinct_logits(dtype), torch.randn(16, dtype=dtype), 3, 4, 2, 2.5, 1e-20


@op(fake=_result, samples=_grouped_samples, logits="T E", bias="E")
def grouped_topk(
    logits: Tensor, bias: Tensor, top_k: int, groups: int, topk_groups: int, scale: float, eps: float
) -> tuple[Tensor, Tensor]:
    """DeepSeek-V3's router. Experts are chosen by sigmoid plus bias, from the groups whose best two score highest.

    Their weights are the sigmoids alone, made to sum to `scale`.
    """
    scores = wide(logits).sigmoid()
    by_group = (scores + bias).unflatten(1, (groups, -1))
    best_groups = by_group.topk(2).values.sum(-1).topk(topk_groups).indices
    left_out = torch.ones_like(by_group[..., 0], dtype=torch.bool).scatter(1, best_groups, False)
    topk_ids = by_group.masked_fill(left_out[..., None], -torch.inf).flatten(1).topk(top_k).indices
    chosen = scores.gather(1, topk_ids)
    return (chosen / (chosen.sum(-1, keepdim=True) + eps) * scale).to(logits.dtype), topk_ids.int()

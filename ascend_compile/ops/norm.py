"""RMSNorm and LayerNorm."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_compile.ops.definition import like_input, op, wide


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    yield torch.randn(5, 128, dtype=dtype), torch.randn(128, dtype=dtype), 1e-6, 0.0
    yield 1e-2 * torch.randn(2, 3, 64, dtype=dtype), torch.randn(64), 3e-4, 1.0
    yield torch.randn(3, 2, 70, dtype=dtype)[..., 3:36], None, 1e-5, 0.0


@op(fake=like_input, samples=_samples, x="... D", weight="D")
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * (weight_offset + weight), over the last dimension."""
    normed = wide(x) * torch.rsqrt(wide(x).square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        normed = normed * (wide(weight) + weight_offset)
    return normed.to(x.dtype).contiguous()


def _add_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for x, *rest in _samples(dtype):
        yield x, x.std() * torch.randn_like(x), *rest


@op(fake=lambda x: (like_input(x), like_input(x)), samples=_add_samples, x="... D", weight="D")
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float
) -> tuple[Tensor, Tensor]:
    """The norm of x + residual, and that sum."""
    total = wide(x) + residual
    return rms_norm.reference(total, weight, eps, weight_offset).to(x.dtype), total.to(x.dtype).contiguous()


def _router_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    yield *torch.randn(2, 5, 128, dtype=dtype), torch.randn(128, dtype=dtype), 1e-6


@op(
    fake=lambda x: (like_input(x), like_input(x), x.new_empty(x.shape, dtype=torch.float32)),
    samples=_router_samples,
    x="T D",
    weight="D",
)
def add_rms_norm_cast(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """`add_rms_norm`, and its first result again in float32."""
    normed, total = add_rms_norm.reference(x, residual, weight, eps, 0.0)
    return normed, total, normed.to(torch.float32, copy=True)


def _layer_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    yield 3 + torch.randn(5, 128, dtype=dtype), *torch.randn(2, 128, dtype=dtype), 1e-5
    yield torch.randn(3, 2, 70, dtype=dtype)[..., 3:36], None, None, 0.1


@op(fake=like_input, samples=_layer_samples, x="... D", weight="D", bias="D")
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """LayerNorm over the last dimension."""
    normed = F.layer_norm(wide(x), x.shape[-1:], eps=eps)
    normed = normed if weight is None else normed * weight
    return (normed if bias is None else normed + bias).to(x.dtype).contiguous()


def _add_layer_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for x, *rest in _layer_samples(dtype):
        yield x, torch.randn_like(x), *rest


@op(fake=lambda x: (like_input(x), like_input(x)), samples=_add_layer_samples, x="... D", weight="D", bias="D")
def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """The LayerNorm of x + residual, and that sum."""
    total = wide(x) + residual
    return layer_norm.reference(total, weight, bias, eps).to(x.dtype), total.to(x.dtype).contiguous()

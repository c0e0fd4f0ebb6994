"""Matmuls."""

from collections.abc import Iterator
from itertools import cycle
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_compile.ops.activation import ACTIVATIONS
from ascend_compile.ops.definition import op, wide


def linear_result(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    yield torch.randn(1, 128, dtype=dtype), torch.randn(96, 128, dtype=dtype), None
    yield torch.randn(2, 9, 70, dtype=dtype), torch.randn(53, 70, dtype=dtype), torch.randn(53, dtype=dtype)
    for rows in (2, 29):
        yield torch.randn(rows, 270, dtype=dtype), torch.randn(270, 75, dtype=dtype).T, torch.randn(75, dtype=dtype)


@op(fake=linear_result, samples=_samples, x="... K", weight="N K", bias="N")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x @ weight.T + bias."""
    return F.linear(wide(x), wide(weight), None if bias is None else wide(bias)).to(x.dtype).contiguous()


EPILOGUES = {**ACTIVATIONS, "relu": torch.relu}


def _activation_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    yield from ((*sample, activation) for activation, sample in zip(EPILOGUES, cycle(_samples(dtype))))


@op(fake=linear_result, samples=_activation_samples, x="... K", weight="N K", bias="N")
def linear_activation(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """An activation of `linear`."""
    return EPILOGUES[activation](linear.reference(wide(x), weight, bias)).to(x.dtype)


def _add_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for x, weight, _ in _samples(dtype):
        yield 5 * torch.randn(*x.shape[:-1], len(weight), dtype=dtype), x, weight, 0.75


@op(fake=linear_result, samples=_add_samples, base="... N", x="... K", weight="N K")
def add_linear(base: Tensor, x: Tensor, weight: Tensor, scale: float) -> Tensor:
    """base + scale * x @ weight.T, as the second matmul of a LoRA adapter is."""
    return (linear.reference(wide(x), weight, None) * scale + base).to(x.dtype).contiguous()


def joint_result(x: Tensor, first: Tensor, second: Tensor, third: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], sum(each.shape[0] for each in (first, second, third) if each is not None)))


def _joint_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    x, widths = torch.randn(2, 3, 70, dtype=dtype), (48, 16, 21)
    weights, biases = ([torch.randn(width, *rest, dtype=dtype) for width in widths] for rest in ([70], []))
    yield x, *weights, *biases, True
    yield x[0, :1], *weights[:2], None, None, None, None, True


@op(fake=joint_result, samples=_joint_samples, x="... K")
def joint_linear(
    x: Tensor,
    first: Tensor,
    second: Tensor,
    third: Tensor | None,
    first_bias: Tensor | None,
    second_bias: Tensor | None,
    third_bias: Tensor | None,
    frozen: bool,
) -> Tensor:
    """Two or three `linear`s of x, side by side. All have a bias, or none. A target may copy `frozen` weights."""
    parts = zip((first, second, third), (first_bias, second_bias, third_bias), strict=True)
    return torch.cat([linear.reference(x, weight, bias) for weight, bias in parts if weight is not None], dim=-1)


def _head_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    yield torch.randn(5, 4, 32, dtype=dtype), torch.randn(4, 32, 80, dtype=dtype)
    yield torch.randn(2, 1, 3, 70, dtype=dtype), torch.randn(3, 21, 70, dtype=dtype).mT


@op(
    fake=lambda x, weights: x.new_empty((*x.shape[:-1], weights.shape[-1])),
    samples=_head_samples,
    x="... N K",
    weights="N K M",
)
def head_linear(x: Tensor, weights: Tensor) -> Tensor:
    """A batched matmul: each head of x times that head's matrix."""
    return torch.einsum("...nk,nkm->...nm", wide(x), wide(weights)).to(x.dtype).contiguous()

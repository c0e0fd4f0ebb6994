"""Activations."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_compile.ops.definition import like_input, op, wide

QUICK_GELU_SLOPE = 1.702

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(QUICK_GELU_SLOPE * x),
}

CLAMPED_SWIGLU = "swigluoai"
"""gpt-oss's gate, which only experts have: see `clamped_swiglu`."""
GATES = (*ACTIVATIONS, CLAMPED_SWIGLU)


def clamped_swiglu(x: Tensor) -> Tensor:
    """Gates and their factors alternate along the last dimension."""
    return ACTIVATIONS["quick_gelu"](x[..., ::2].clamp(max=7)) * (x[..., 1::2].clamp(-7, 7) + 1)


def _quick_gelu_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    yield (3 * torch.randn(2, 5, 96, dtype=dtype),)
    yield (torch.randn(37, 3, dtype=dtype).T,)


@op(fake=like_input, samples=_quick_gelu_samples, x="... D")
def quick_gelu(x: Tensor) -> Tensor:
    """x * sigmoid(1.702 x)."""
    return ACTIVATIONS["quick_gelu"](wide(x)).to(x.dtype).contiguous()


def gated_result(x: Tensor, up: Tensor | None) -> Tensor:
    return x.new_empty(x.shape if up is not None else (*x.shape[:-1], x.shape[-1] // 2))


def _gated_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for activation in ACTIVATIONS:
        yield 3 * torch.randn(5, 192, dtype=dtype), None, activation
        yield 3 * torch.randn(2, 3, 40, dtype=dtype), torch.randn(2, 3, 40, dtype=dtype), activation


@op(fake=gated_result, samples=_gated_samples, x="... D")
def gated_activation(x: Tensor, up: Tensor | None, activation: str) -> Tensor:
    """activation(x) * up. Without `up`, the two are the first and the second half of x's last dimension."""
    gate, up = x.chunk(2, dim=-1) if up is None else (x, up)
    return (ACTIVATIONS[activation](wide(gate)) * up).to(x.dtype).contiguous()

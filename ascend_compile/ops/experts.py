"""A mixture of experts."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_compile.ops.activation import gated_activation
from ascend_compile.ops.definition import like_input, op, wide


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for tokens, activation in ((1, "silu"), (19, "silu"), (3, "gelu_tanh")):
        shares, experts = torch.randn(tokens, 6).softmax(-1).topk(2)
        gate_up, down = torch.randn(6, 96, 64, dtype=dtype) / 8, torch.randn(6, 64, 48, dtype=dtype) / 7
        yield torch.randn(tokens, 64, dtype=dtype), gate_up, down, experts, shares, activation


@op(fake=like_input, samples=_samples, x="T D", gate_up="E N D", down="E D I", experts="T K")
def moe(x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, shares: Tensor, activation: str) -> Tensor:
    """Each token goes through the gated MLPs that `experts` names, and their results are summed by `shares`."""
    total = torch.zeros_like(wide(x), memory_format=torch.contiguous_format)
    for expert in experts.unique().tolist():
        tokens, choices = torch.where(experts == expert)
        hidden = gated_activation.reference(wide(x[tokens]) @ wide(gate_up[expert]).T, None, activation)
        total.index_add_(0, tokens, hidden @ wide(down[expert]).T * shares[tokens, choices, None])
    return total.to(x.dtype)

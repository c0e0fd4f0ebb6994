"""A mixture of experts."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_compile.ops.activation import CLAMPED_SWIGLU, clamped_swiglu, gated_activation
from ascend_compile.ops.definition import like_input, op, wide
from ascend_compile.ops.quantized import PER_TOKEN, int8_linear, quantize, random_int8

PLAIN_EXPERTS = (None,) * 4
"""The last arguments of `moe`, for float weights without biases."""


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    def routed(tokens: int, *weights: Tensor) -> tuple[Tensor, ...]:
        shares, experts = torch.randn(tokens, 6).softmax(-1).topk(2)
        return torch.randn(tokens, 64, dtype=dtype), *weights, experts, shares

    gate_up, down = torch.randn(6, 96, 64, dtype=dtype) / 8, torch.randn(6, 64, 48, dtype=dtype) / 7
    for tokens, activation in ((1, "silu"), (19, "silu"), (3, "gelu_tanh")):
        yield *routed(tokens, gate_up, down), activation, *PLAIN_EXPERTS
    biases = torch.randn(6, 96, dtype=dtype), torch.randn(6, 64, dtype=dtype)
    yield *routed(3, 5 * gate_up, down), CLAMPED_SWIGLU, *biases, None, None
    scales = torch.rand(6, 96) / 300, torch.rand(6, 64) / 300
    yield *routed(3, random_int8(6, 96, 64), random_int8(6, 64, 48)), "silu", None, None, *scales


@op(fake=like_input, samples=_samples, int8=("gate_up", "down"), x="T D", gate_up="E N D", down="E D I", experts="T K")
def moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    experts: Tensor,
    shares: Tensor,
    activation: str,
    gate_up_biases: Tensor | None,
    down_biases: Tensor | None,
    gate_up_scales: Tensor | None,
    down_scales: Tensor | None,
) -> Tensor:
    """Each token goes through the gated MLPs that `experts` names, and their results are summed by `shares`.

    Weights with scales are int8, and what they multiply is quantised for each token.
    """

    def project(rows: Tensor, expert: int, weights: Tensor, biases: Tensor | None, scales: Tensor | None) -> Tensor:
        if scales is None:
            product = wide(rows) @ wide(weights[expert]).T
        else:
            steps = quantize.reference(rows, *PER_TOKEN)
            product = int8_linear.reference(*steps, weights[expert], scales[expert], None, torch.float32)
        return product if biases is None else product + biases[expert]

    total = torch.zeros_like(wide(x), memory_format=torch.contiguous_format)
    for expert in experts.unique().tolist():
        tokens, choices = torch.where(experts == expert)
        both = project(x[tokens], expert, gate_up, gate_up_biases, gate_up_scales)
        clamped = activation == CLAMPED_SWIGLU
        hidden = clamped_swiglu(both) if clamped else gated_activation.reference(both, None, activation)
        total.index_add_(
            0, tokens, project(hidden, expert, down, down_biases, down_scales) * shares[tokens, choices, None]
        )
    return total.to(x.dtype)


def _adapter_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    yield torch.randn(5, 64, dtype=dtype), torch.randn(3, 8, 64, dtype=dtype), torch.tensor([2, -1, 0, 2, 2])


@op(
    fake=lambda x, weights, adapters: x.new_empty(x.shape[0], weights.shape[1]),
    samples=_adapter_samples,
    x="T K",
    weights="E N K",
)
def adapter_linear(x: Tensor, weights: Tensor, adapters: Tensor) -> Tensor:
    """Each token times the transposed weight of its own adapter. Adapter -1 gives zeros."""
    product = torch.einsum("tk,tnk->tn", wide(x), wide(weights[adapters.clamp(min=0)]))
    return product.masked_fill(adapters[:, None] < 0, 0).to(x.dtype).contiguous()

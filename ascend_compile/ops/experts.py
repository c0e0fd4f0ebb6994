"""A mixture of experts."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_compile.ops.activation import CLAMPED_SWIGLU, clamped_swiglu, gated_activation
from ascend_compile.ops.cost import Cost, expert_reads
from ascend_compile.ops.definition import Call, like_input, op, wide
from ascend_compile.ops.operands import FLOAT_OR_INT8, INDEX
from ascend_compile.ops.quantized import PER_TOKEN, int8_linear, quantize, random_int8

PLAIN_EXPERTS = (None,) * 4
"""The last arguments of `moe`, for float weights without biases."""


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    def routed(tokens: int, *weights: Tensor) -> tuple[Tensor, ...]:
        topk_weights, topk_ids = torch.randn(tokens, 6).softmax(-1).topk(2)
        return torch.randn(tokens, 64, dtype=dtype), *weights, topk_ids, topk_weights

    gate_up, down = torch.randn(6, 96, 64, dtype=dtype) / 8, torch.randn(6, 64, 48, dtype=dtype) / 7
    for tokens, activation in ((1, "silu"), (19, "silu"), (3, "gelu_tanh")):
        yield *routed(tokens, gate_up, down), activation, *PLAIN_EXPERTS
    biases = torch.randn(6, 96, dtype=dtype), torch.randn(6, 64, dtype=dtype)
    yield *routed(3, 5 * gate_up, down), CLAMPED_SWIGLU, *biases, None, None
    scales = torch.rand(6, 96) / 300, torch.rand(6, 64) / 300
    for activation in ("silu", "gelu_tanh"):
        yield *routed(3, random_int8(6, 96, 64), random_int8(6, 64, 48)), activation, None, None, *scales


def _tolerance(call: Call) -> float | None:
    """int8 experts quantise their inner activations, where a rounding can move a value by a whole step."""
    return 5e-2 if call["gate_up"].dtype == torch.int8 else None


@op(
    fake=like_input,
    samples=_samples,
    dtypes={"gate_up": FLOAT_OR_INT8, "down": FLOAT_OR_INT8, "topk_ids": INDEX},
    cost=Cost(expert_reads(lambda operands: math.prod(operands["topk_ids"].shape), "gate_up", "down")),
    tolerance=_tolerance,
    x="T D",
    gate_up="E N D",
    down="E D I",
    topk_ids="T K",
)
def moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    activation: str,
    gate_up_biases: Tensor | None,
    down_biases: Tensor | None,
    gate_up_scales: Tensor | None,
    down_scales: Tensor | None,
) -> Tensor:
    """Each token goes through the gated MLPs that `topk_ids` names, and their results are summed by `topk_weights`.

    Weights with scales are int8, and what they multiply is quantised for each token.
    """

    def project(rows: Tensor, expert: int, weights: Tensor, biases: Tensor | None, scales: Tensor | None) -> Tensor:
        if scales is None:
            projected = wide(rows) @ wide(weights[expert]).T
        else:
            quantized = quantize.reference(rows, *PER_TOKEN)
            projected = int8_linear.reference(*quantized, weights[expert], scales[expert], None, torch.float32)
        return projected if biases is None else projected + biases[expert]

    total = torch.zeros_like(wide(x), memory_format=torch.contiguous_format)
    for expert in topk_ids.unique().tolist():
        tokens, choices = torch.where(topk_ids == expert)
        both = project(x[tokens], expert, gate_up, gate_up_biases, gate_up_scales)
        clamped = activation == CLAMPED_SWIGLU
        hidden = clamped_swiglu(both) if clamped else gated_activation.reference(both, None, activation)
        total.index_add_(
            0, tokens, project(hidden, expert, down, down_biases, down_scales) * topk_weights[tokens, choices, None]
        )
    return total.to(x.dtype)


def _combine_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for tokens, choices, width in ((1, 8, 2048), (37, 8, 7168), (5, 4, 2880), (19, 3, 64)):
        rows, places = torch.randn(tokens * choices, width, dtype=dtype), torch.randperm(tokens * choices).int()
        weights, addend = torch.randn(tokens, choices).softmax(-1), torch.randn(tokens, width, dtype=dtype)
        yield rows, places, weights, False, 1.0, None
        # No expert of this rank has written the later rows.
        written = tokens * choices // 3
        rows = torch.cat((rows[:written], torch.full_like(rows[written:], torch.nan)))
        yield rows, places.where(places < written, -1), weights, True, 2.5, addend


@op(
    fake=lambda rows, weights: rows.new_empty(weights.shape[0], rows.shape[1]),
    samples=_combine_samples,
    dtypes={"places": INDEX},
    rows="R D",
    places="R",
    weights="T K",
    addend="T D",
)
def combine_experts(
    rows: Tensor, places: Tensor, weights: Tensor, has_gaps: bool, scale: float, addend: Tensor | None
) -> Tensor:
    """For each token, the weighted sum of its experts' rows, times `scale`, plus `addend`.

    `places` gives the row of each of its choices. With `has_gaps` a place may be -1, for another rank's expert.
    """
    chosen = wide(rows)[places.clamp(min=0)].masked_fill(places[:, None] < 0, 0)
    total = (chosen.view(*weights.shape, rows.shape[1]) * weights[..., None]).sum(1) * scale
    return (total if addend is None else total + addend).to(rows.dtype).contiguous()


def _adapter_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    yield torch.randn(5, 64, dtype=dtype), torch.randn(3, 8, 64, dtype=dtype), torch.tensor([2, -1, 0, 2, 2])


@op(
    fake=lambda x, weights: x.new_empty(x.shape[0], weights.shape[1]),
    samples=_adapter_samples,
    dtypes={"adapters": INDEX},
    x="T K",
    weights="E N K",
)
def adapter_linear(x: Tensor, weights: Tensor, adapters: Tensor) -> Tensor:
    """Each token times the transposed weight of its own adapter. Adapter -1 gives zeros."""
    projected = torch.einsum("tk,tnk->tn", wide(x), wide(weights[adapters.clamp(min=0)]))
    return projected.masked_fill(adapters[:, None] < 0, 0).to(x.dtype).contiguous()

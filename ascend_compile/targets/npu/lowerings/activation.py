"""Lowerings of activations."""

import math

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile.targets.limits import multiple_of, need, size_symbols
from ascend_compile.targets.lowering import lowering
from ascend_compile.targets.npu import vendor
from ascend_compile.targets.npu.limits import AT_MOST_8_DIMENSIONS, LARGE_CHIPS

rows, D = size_symbols("rows D")


@lowering(ops.quick_gelu, needs=[AT_MOST_8_DIMENSIONS], source="op-plugin docs, npu_fast_gelu")
def fast_gelu(x: Tensor) -> Tensor:
    return vendor.npu_fast_gelu(x)


def gate_then_up(x: Tensor, up: Tensor | None) -> Tensor:
    both = x.contiguous() if up is None else torch.cat((x, up), dim=-1)
    return both.reshape(math.prod(x.shape[:-1]), both.shape[-1])


SILU_GATE = need("a SiLU gate", lambda call: call["activation"] == "silu")
_NOT_EMPTY = (rows > 0, D > 0)


@lowering(
    ops.gated_activation,
    chips=LARGE_CHIPS,
    needs=[SILU_GATE],
    limits=_NOT_EMPTY,
    source="op-plugin docs, npu_swiglu; on A3 and A5, vllm-ascend's use of it",
)
@lowering(
    ops.gated_activation,
    chips=["310P"],
    needs=[SILU_GATE],
    limits=(*_NOT_EMPTY, multiple_of(D, 32)),
    source="vllm-ascend's use of npu_swiglu on 310P",
)
def swiglu(x: Tensor, up: Tensor | None, activation: str) -> Tensor:
    return vendor.npu_swiglu(gate_then_up(x, up), -1).view(*x.shape[:-1], -1)


@lowering(
    ops.gated_activation,
    modes=("aclgraph", "eager"),
    needs=[
        need(
            "a GELU gate from one projection", lambda call: call["activation"].startswith("gelu") and call["up"] is None
        )
    ],
    limits=(*_NOT_EMPTY, D <= 1024, multiple_of(D, 32), rows <= 200_000),
    source="op-plugin docs, npu_gelu_mul, which has no GE converter",
)
def gelu_mul(x: Tensor, up: None, activation: str) -> Tensor:
    approximate = "tanh" if activation == "gelu_tanh" else "none"
    return vendor.npu_gelu_mul(gate_then_up(x, up), approximate=approximate).view(*x.shape[:-1], -1)


@lowering(ops.gated_activation, source="torch_npu's own implementations of ATen's activations")
def activation_then_mul(x: Tensor, up: Tensor | None, activation: str) -> Tensor:
    half = x.shape[-1] // 2
    gate, up = (x[..., :half], x[..., half:]) if up is None else (x, up)
    is_fast_gelu = activation == "quick_gelu" and gate.dim() <= 8
    return (vendor.npu_fast_gelu if is_fast_gelu else ops.ACTIVATIONS[activation])(gate) * up

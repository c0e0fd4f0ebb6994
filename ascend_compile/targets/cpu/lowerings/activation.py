"""Activations."""

from typing import Any

from torch import Tensor

from ascend_compile import ops
from ascend_compile.ops.activation import gated_result
from ascend_compile.targets.cpu.graph import launch
from ascend_compile.targets.cpu.operands import dense_rows, native_lowering

ACTIVATION_CODES = {name: code for code, name in enumerate((*ops.GATES, "relu"))}


def gate_operands(x: Tensor, up: Tensor | None, activation: str) -> dict[str, Any]:
    """What the kernel `activation` reads."""
    if activation == ops.CLAMPED_SWIGLU:
        x, up = x[..., ::2], x[..., 1::2]
    gate, up = dense_rows(x).tensor_split(2, dim=-1) if up is None else (dense_rows(x), dense_rows(up))
    return {"x": gate, "up": up, "activation": ACTIVATION_CODES[activation]}


@native_lowering(ops.quick_gelu)
def quick_gelu(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    launch("activation", out=out, x=dense_rows(x), activation=ACTIVATION_CODES["quick_gelu"])
    return out


@native_lowering(ops.gated_activation)
def gated_activation(x: Tensor, up: Tensor | None, activation: str) -> Tensor:
    out = gated_result(x, up)
    launch("activation", out=out, **gate_operands(x, up, activation))
    return out

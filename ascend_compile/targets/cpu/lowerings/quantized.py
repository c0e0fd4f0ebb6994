"""int8 quantisation, its fusions, and the matmul with int8 weights."""

from typing import Any

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile.ops.quantized import norm_quant_result, quantize_result
from ascend_compile.rewrite.sizes import is_one
from ascend_compile.targets.cpu.graph import launch
from ascend_compile.targets.cpu.lowerings.activation import gate_operands
from ascend_compile.targets.cpu.operands import dense_rows, native_lowering, never_copied
from ascend_compile.targets.limits import need

_SYMMETRIC = need(
    "one scale for all channels, and no zero point",
    lambda call: call["zero_point"] is None and (call["scale"] is None or is_one(call["scale"].numel())),
)


@native_lowering(ops.quantize, _SYMMETRIC)
def quantize(x: Tensor, scale: Tensor | None, quant_min: int, min_scale: float) -> tuple[Tensor, Tensor]:
    out, row_scales = quantize_result(x, scale)
    launch("quantize", out=out, x=dense_rows(x), **_scheme(row_scales, scale, quant_min, min_scale))
    return out, row_scales


def _scheme(row_scales: Tensor, scale: Tensor | None, quant_min: int, min_scale: float) -> dict[str, Any]:
    """The operands that make a kernel quantise what it writes."""
    return {"row_scales": row_scales, "scale": scale, "quant_min": quant_min, "min_scale": min_scale}


@native_lowering(ops.norm_quant, _SYMMETRIC, need("a norm without a bias", lambda call: call["bias"] is None))
def norm_quant(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    scale: Tensor | None,
    quant_min: int,
    min_scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    out, row_scales, total = norm_quant_result(x, residual, scale)
    x, residual, weight = map(dense_rows, (x, residual, weight))
    norm = {"x": x, "residual": residual, "weight": weight, "eps": eps, "weight_offset": weight_offset}
    launch("rms_norm", out=out, total=total, **norm, **_scheme(row_scales, scale, quant_min, min_scale))
    return out, row_scales, total


@native_lowering(ops.activation_quant, _SYMMETRIC)
def activation_quant(
    x: Tensor, up: Tensor | None, activation: str, scale: Tensor | None, quant_min: int, min_scale: float
) -> tuple[Tensor, Tensor]:
    gate = gate_operands(x, up, activation)
    out, row_scales = quantize_result(gate["x"], scale)
    launch("activation", out=out, **gate, **_scheme(row_scales, scale, quant_min, min_scale))
    return out, row_scales


@native_lowering(ops.int8_linear, never_copied("weight"))
def int8_linear(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    out = x.new_empty((*x.shape[:-1], len(weight)), dtype=dtype)
    scales = {"x_scales": x_scales.expand(*x.shape[:-1], 1), "weight_scales": weight_scales.expand(len(weight))}
    launch("linear", out=out, x=dense_rows(x), weight=weight, bias=dense_rows(bias), **scales)
    return out

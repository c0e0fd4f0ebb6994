"""Lowerings of int8 quantisation, its fusions and the matmul with int8 weights."""

from typing import Any

import torch
from sympy import Eq
from torch import Tensor

from ascend_compile import ops
from ascend_compile._torch.symbolic import is_contiguous_or_false
from ascend_compile.rewrite.sizes import is_one
from ascend_compile.targets.limits import FLOAT16S, multiple_of, need, size_symbols
from ascend_compile.targets.lowering import lowering
from ascend_compile.targets.npu import vendor
from ascend_compile.targets.npu.limits import RESIDUAL_LIKE_X
from ascend_compile.targets.npu.lowerings import triton_ops
from ascend_compile.targets.npu.lowerings.activation import SILU_GATE, gate_then_up
from ascend_compile.targets.npu.lowerings.matmul import as_matrix, matmul
from ascend_compile.targets.npu.lowerings.norm import derives_gamma, gamma
from ascend_compile.targets.npu.runtime.derived import from_weights

rows, D, K, N, quant_min, min_scale = size_symbols("rows D K N quant_min min_scale")

_CHIPS = ("A2", "A3")
_STATIC = need("a given scale", lambda call: call["scale"] is not None)
_DYNAMIC = need("a scale for each token", lambda call: call["scale"] is None and call["zero_point"] is None)
_NO_NORM = {"weight": None, "bias": None, "eps": 0.0, "weight_offset": 0.0}
# The operators have no floor. One this low only keeps a row of zeros from dividing by 0.
_NO_FLOOR = min_scale <= 1e-7


def _shaped_like(x: Tensor, quantized: Tensor, scales: Tensor | None = None) -> tuple[Tensor, Tensor]:
    scales = x.new_empty(0, dtype=torch.float32) if scales is None else scales.view(*x.shape[:-1], 1)
    return quantized.view(*x.shape[:-1], quantized.shape[-1]), scales


@lowering(
    ops.quantize,
    chips=_CHIPS,
    dtypes=FLOAT16S,
    needs=[_DYNAMIC],
    limits=[_NO_FLOOR, rows > 0],
    source="op-plugin docs, npu_dynamic_quant",
)
def dynamic_quant(x: Tensor) -> tuple[Tensor, Tensor]:
    return _shaped_like(x, *vendor.npu_dynamic_quant(as_matrix(x)))


@from_weights
def _spread(values: Tensor, width: float, dtype: torch.dtype) -> Tensor:
    return values.to(dtype).expand(int(width)).contiguous()


def _is_by_channel(values: Tensor, x: Tensor, dtype: torch.dtype) -> bool:
    return values.dtype == dtype and values.shape == x.shape[-1:] and is_contiguous_or_false(values)


def _for_each_channel(values: Tensor | None, x: Tensor, dtype: torch.dtype) -> Tensor | None:
    return values if values is None or _is_by_channel(values, x, dtype) else _spread(values, float(x.shape[-1]), dtype)


def _scheme_dtypes(x: Tensor, scale: Tensor) -> tuple[torch.dtype, ...]:
    """The operators take scales and zero points in bfloat16, or float32 scales with int32 zero points."""
    return (torch.bfloat16,) * 2 if scale.dtype == x.dtype == torch.bfloat16 else (torch.float32, torch.int32)


def _static_scheme(x: Tensor, scale: Tensor, zero_point: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    dtypes = _scheme_dtypes(x, scale)
    return _for_each_channel(scale, x, dtypes[0]), _for_each_channel(zero_point, x, dtypes[1])


def _derives_operands(call: ops.Call) -> bool:
    x, scale, is_norm = call["x"], call["scale"], call.op is ops.norm_quant
    wanted = [(call["bias"], x.dtype)] if is_norm else []
    if scale is not None:
        wanted += zip((scale, call["zero_point"]), _scheme_dtypes(x, scale), strict=True)
    is_ready = all(values is None or _is_by_channel(values, x, dtype) for values, dtype in wanted)
    return not is_ready or (is_norm and derives_gamma(call))


# Our kernel reads them as they are, so that no copy is made at each step, and none is kept that could go stale.
_DERIVED_OPERANDS = need("a weight or a scale that the vendor's operator would need a copy of", _derives_operands)


@lowering(
    ops.quantize,
    chips=(*_CHIPS, "310P"),
    modes=("aclgraph", "eager"),
    needs=[_STATIC],
    limits=[Eq(quant_min, -128)],
    source="op-plugin docs, npu_quantize. torchair converts only the form that multiplies by a 16-bit scale",
)
def static_quant(x: Tensor, scale: Tensor, zero_point: Tensor | None) -> tuple[Tensor, Tensor]:
    scheme = _static_scheme(x, scale, zero_point)
    return _shaped_like(x, vendor.npu_quantize(as_matrix(x), *scheme, vendor.DTYPE_CODES[torch.qint8], 1, True))


@lowering(ops.quantize, source="ATen")
def divide_and_round(
    x: Tensor, scale: Tensor | None, quant_min: int, min_scale: float, zero_point: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    found = (x.abs().max(-1, keepdim=True).values.float() / 127).clamp(min=min_scale) if scale is None else None
    divisor: Any = found.clamp(min=torch.finfo(torch.float32).tiny) if found is not None else scale
    steps = x.float() / divisor if zero_point is None else x.float() / divisor + zero_point
    return _shaped_like(x, steps.round().clamp(quant_min, 127).to(torch.int8).contiguous(), found)


@lowering(
    ops.norm_quant,
    chips=_CHIPS,
    dtypes=FLOAT16S,
    needs=[RESIDUAL_LIKE_X, _DYNAMIC],
    limits=[_NO_FLOOR, rows > 0, D > 0],
    source="op-plugin docs, npu_add_rms_norm_dynamic_quant",
)
def add_rms_norm_dynamic_quant(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float, bias: Tensor | None
) -> tuple[Tensor, ...]:
    operands = as_matrix(x), as_matrix(residual), gamma(x, weight, weight_offset, x.dtype)
    quantized, _, total, scales, _ = vendor.npu_add_rms_norm_dynamic_quant(
        *operands, beta=_for_each_channel(bias, x, x.dtype), epsilon=eps, output_mask=[True, False]
    )
    return *_shaped_like(x, quantized, scales), total.view(x.shape)


@lowering(
    ops.norm_quant,
    chips=_CHIPS,
    modes=("aclgraph", "eager"),
    dtypes=FLOAT16S,
    needs=[
        RESIDUAL_LIKE_X,
        _STATIC,
        need(
            "float16, or a scale that is bfloat16 already",
            lambda call: call.dtype == torch.float16 or call["scale"].dtype == call.dtype,
        ),
    ],
    limits=[Eq(quant_min, -128), rows > 0, D > 0],
    source="op-plugin docs, npu_add_rms_norm_quant, which has no GE converter, and on 310P takes no inf or NaN",
)
def add_rms_norm_quant(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    scale: Tensor,
    zero_point: Tensor | None,
    bias: Tensor | None,
) -> tuple[Tensor, ...]:
    operands = as_matrix(x), as_matrix(residual), gamma(x, weight, weight_offset, x.dtype)
    quantized, _, total = vendor.npu_add_rms_norm_quant(
        *operands, *_static_scheme(x, scale, zero_point), _for_each_channel(bias, x, x.dtype), epsilon=eps
    )
    return *_shaped_like(x, quantized), total.view(x.shape)


@lowering(
    ops.activation_quant,
    chips=_CHIPS,
    dtypes=FLOAT16S,
    needs=[SILU_GATE, _DYNAMIC],
    limits=[_NO_FLOOR, multiple_of(D, 128), rows > 0, D > 0],
    source="op-plugin docs, npu_dequant_swiglu_quant",
)
def swiglu_quant(x: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    return _shaped_like(x, *vendor.npu_dequant_swiglu_quant(gate_then_up(x, up), activate_left=True, quant_mode=1))


@lowering(ops.quantize, priority=1, needs=[_DERIVED_OPERANDS], limits=[rows > 0], **triton_ops.DECLARATION)
def triton_quantize(x: Tensor, **scheme: Any) -> tuple[Tensor, ...]:
    return _in_triton(x, None, kind="identity", **_NO_NORM, **scheme)[:2]


@lowering(ops.norm_quant, priority=1, needs=[_DERIVED_OPERANDS], limits=[rows > 0], **triton_ops.DECLARATION)
@lowering(ops.norm_quant, limits=[rows > 0], **triton_ops.DECLARATION)
def triton_norm_quant(x: Tensor, residual: Tensor | None, **operands: Any) -> tuple[Tensor, ...]:
    quantized, scales, total = _in_triton(x, residual, kind="rms_norm", **operands)
    return quantized, scales, total if residual is None else total.view(x.shape)


@lowering(ops.activation_quant, limits=[rows > 0], **triton_ops.DECLARATION)
def triton_activation_quant(x: Tensor, up: Tensor | None, activation: str, **scheme: Any) -> tuple[Tensor, ...]:
    gate, up = x.chunk(2, dim=-1) if up is None else (x, up)
    return _in_triton(gate, up, kind=activation, **_NO_NORM, **scheme)[:2]


def _in_triton(x: Tensor, other: Tensor | None, **operands: Any) -> tuple[Tensor, ...]:
    matrices = {"x": as_matrix(x), "other": None if other is None else as_matrix(other)}
    quantized, scales, total = triton_ops.produce_and_quantize(**triton_ops.with_dense_rows(matrices | operands))
    return *_shaped_like(x, quantized, scales if operands["scale"] is None else None), total


@from_weights
def _joint_scales(x_scale: Tensor, weight_scales: Tensor) -> Tensor:
    return x_scale.float() * weight_scales.float()


@lowering(
    ops.int8_linear,
    chips=_CHIPS,
    dtypes=FLOAT16S,
    needs=[
        need(
            "at most 65535 outputs, or a contiguous weight",
            lambda call: is_contiguous_or_false(call["weight"]) or call["weight"].shape[0] <= 65535,
        )
    ],
    limits=[K <= 65535, rows * K * N > 0],
    source="op-plugin docs, npu_quant_matmul; ops-nn docs, aclnnQuantMatmulV4, on transposed weights and biases",
)
def quant_matmul(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    flat, scales, per_token = as_matrix(x), weight_scales, None
    # For float16 it takes float32 scales only beside per-token ones.
    if is_one(x_scales.numel()) and x_scales.dim() == 1 and dtype == torch.bfloat16:
        scales = _joint_scales(x_scales, scales)
    else:
        per_token = x_scales.float().flatten().expand(flat.shape[0]).contiguous()
    bias = bias if bias is None or bias.dtype == dtype else bias.float()
    projected = vendor.npu_quant_matmul(
        flat, weight.t(), scales.float(), pertoken_scale=per_token, bias=bias, output_dtype=vendor.DTYPE_CODES[dtype]
    )
    return projected.view(*x.shape[:-1], weight.shape[0])


@lowering(
    ops.int8_linear,
    last_resort=True,
    note="An int8 matmul runs in floats, which is slow: npu_quant_matmul does not fit.",
    source="ATen",
)
def dequantized_matmul(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    projected = matmul(x.float(), weight.float(), None) * x_scales * weight_scales
    return (projected if bias is None else projected + bias).to(dtype)

"""Lowerings of the matmul with a weight of 4- or 8-bit codes."""

from typing import Any

import torch
from sympy import Eq
from torch import Tensor

from ascend_compile import ops
from ascend_compile._torch.symbolic import is_contiguous_or_false, statically_known_true
from ascend_compile.ops import Call
from ascend_compile.ops.weight_only import ATEN, HIGH_FIRST, LOW_FIRST, UNPACKED, dequantize, unpack
from ascend_compile.targets.limits import FLOAT16S, multiple_of, need, size_symbols
from ascend_compile.targets.lowering import lowering
from ascend_compile.targets.npu import vendor
from ascend_compile.targets.npu.lowerings.matmul import as_matrix, matmul
from ascend_compile.targets.npu.runtime.derived import from_weights

rows, K, N, groups = size_symbols("rows K N groups")

_PACKINGS = (UNPACKED, LOW_FIRST, HIGH_FIRST)


def _tables_fit(call: Call) -> bool:
    """The operator takes both in the input's dtype. float16 would flush a small scale, and either rounds a sum."""
    zero_points, is_shifted = call["zero_points"], call["zero_point"] or not call["signed"]
    are_whole = zero_points is None or not zero_points.is_floating_point()
    zero_points_fit = (
        float(call["zero_point"]).is_integer() if are_whole else zero_points.dtype == call.dtype and not is_shifted
    )
    return bool(zero_points_fit and call.dtype in (torch.bfloat16, call["scales"].dtype))


@from_weights
def _signed_codes(weight: Tensor, packing: float, signed: float, run: float) -> Tensor:
    """As the operator reads them: int8, or eight in an int32 from its low end."""
    codes = unpack(weight, _PACKINGS[int(packing)], bool(signed), int(run)).to(torch.int32)
    if _PACKINGS[int(packing)] == UNPACKED:
        return (codes - (0 if signed else 128)).to(torch.int8).contiguous()
    fields = (codes - (0 if signed else 8)).unflatten(1, (-1, 8)) & 15
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=weight.device)
    return (fields << shifts).sum(-1, dtype=torch.int32).contiguous()


@from_weights
def _flipped(words: Tensor, sign_bits: float) -> Tensor:
    return words ^ int(sign_bits)


def _as_the_operator_reads_it(weight: Tensor, packing: str, signed: bool, run: int) -> Tensor:
    is_whole = is_contiguous_or_false(weight) and statically_known_true(weight.storage_offset() % 4 == 0)
    if packing == HIGH_FIRST or run > 1 or not is_whole:
        return _signed_codes(weight, float(_PACKINGS.index(packing)), float(signed), float(run))
    dtype, sign_bits = (torch.int8, -0x80) if packing == UNPACKED else (torch.int32, -0x77777778)
    words = weight if weight.dtype == dtype else weight.view(dtype)
    return words if signed else _flipped(words, float(sign_bits))


@from_weights
def _dense_table(table: Tensor, dtype: torch.dtype) -> Tensor:
    return table.to(dtype).contiguous()


@from_weights
def _antiquant_offsets(zero_points: Tensor, shift: float, dtype: torch.dtype) -> Tensor:
    return (shift - zero_points.float()).to(dtype).contiguous()


@from_weights
def _constant_offsets(scales: Tensor, shift: float, dtype: torch.dtype) -> Tensor:
    return scales.new_full(scales.shape, shift, dtype=dtype)


def _as_table(table: Tensor, dtype: torch.dtype) -> Tensor:
    return table if table.dtype == dtype and is_contiguous_or_false(table) else _dense_table(table, dtype)


@lowering(
    ops.weight_only_linear,
    chips=("A2", "A3"),
    dtypes=FLOAT16S,
    needs=[
        need(
            "no offsets, and no weight in ATen's layout",
            lambda call: call["offsets"] is None and call["packing"] != ATEN,
        ),
        need("scales and zero points that the input's dtype holds", _tables_fit),
    ],
    limits=[
        K <= 65535,
        N <= 65535,
        multiple_of(K, 8),
        Eq(groups, 1) | multiple_of(K, 32 * groups),
        # It cannot tell which way a weight of one word lies.
        K * N > 8,
        rows > 0,
    ],
    source="op-plugin docs, npu_weight_quant_batchmatmul",
)
def weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    bias: Tensor | None,
    packing: str,
    signed: bool,
    zero_point: float,
    run: int,
) -> Tensor:
    shift = (0 if signed else 128 if packing == UNPACKED else 8) - float(zero_point)
    offsets = _constant_offsets(scales, shift, x.dtype) if shift and zero_points is None else None
    offsets = offsets if zero_points is None else _antiquant_offsets(zero_points, shift, x.dtype)
    outputs, count = scales.shape
    projected = vendor.npu_weight_quant_batchmatmul(
        as_matrix(x).contiguous(),
        _as_the_operator_reads_it(weight, packing, signed, run).t(),
        _as_table(scales, x.dtype).t(),
        None if offsets is None else offsets.t(),
        None,
        None,
        None if bias is None else _as_table(bias, torch.float32 if x.dtype == torch.bfloat16 else x.dtype),
        x.shape[-1] // count if count > 1 else 0,
    )
    return projected.view(*x.shape[:-1], outputs)


_EXPANDED: dict[str, Any] = {
    "last_resort": True,
    "note": "A quantised weight is expanded at each step, which is slow: npu_weight_quant_batchmatmul does not fit.",
}


@lowering(ops.weight_only_linear, **_EXPANDED, modes=("aclgraph", "eager"), source="ATen")
def dequantize_and_matmul(x: Tensor, bias: Tensor | None, scales_last: bool = False, **weight: Any) -> Tensor:
    return matmul(x, dequantize(**weight).to(x.dtype), None if bias is None else bias.to(x.dtype))


@lowering(
    ops.weight_only_linear,
    **_EXPANDED,
    modes=("ge",),
    needs=[need("one code in each byte", lambda call: call["packing"] == UNPACKED)],
    source="ATen. torchair has no converter for the shifts that unpack a word",
)
def dequantize_bytes_and_matmul(**operands: Any) -> Tensor:
    return dequantize_and_matmul(**operands)

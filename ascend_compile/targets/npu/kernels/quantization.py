"""An RMSNorm or a gated activation that quantises what it writes, for the forms that no vendor operator has.

A row of any width is taken tile by tile. Where its mean square or its largest magnitude is needed first, its values
are computed again, which costs less than a trip through memory. Every tensor has unit stride in its last dimension.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ascend_compile.ops.activation import QUICK_GELU_SLOPE
from ascend_compile.targets.npu.kernels.norm import inverse_rms, load_tile, normed_tile, tile_for

_SLOPE = tl.constexpr(QUICK_GELU_SLOPE)


@triton.jit
def _activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "gelu":
        return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":  # noqa: RET505 - Triton compiles what follows a return
        return x / (1.0 + tl.exp(x * (-1.5957691216057308 - 0.07135481627260025 * x * x)))
    elif KIND == "quick_gelu":
        return x / (1.0 + tl.exp(x * -_SLOPE))
    else:
        return x / (1.0 + tl.exp(-x))


@triton.jit
def _values(
    x: tl.tensor, other: tl.tensor, weight: tl.tensor, bias: tl.tensor, start: tl.tensor, factor: tl.tensor,
    weight_offset: tl.tensor, KIND: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One tile of what is quantised, rounded as the unfused op would store it. It is 0 past the row's end."""
    if KIND == "rms_norm":
        values = normed_tile(x, other, weight, start, factor, weight_offset, WIDTH, TILE)
        if bias is not None:
            values += load_tile(bias + start, WIDTH - start, TILE)
    else:
        values = load_tile(x + start, WIDTH - start, TILE)
        if KIND != "identity":
            values = _activate(values, KIND) * load_tile(other + start, WIDTH - start, TILE)
    return values.to(x.dtype.element_ty).to(tl.float32)


@triton.jit
def _nearest_even(x: tl.tensor) -> tl.tensor:
    """Triton has no such rounding that every backend knows."""
    below = tl.floor(x)
    fraction, parity = x - below, below - 2.0 * tl.floor(below * 0.5)
    return below + tl.where(fraction == 0.5, parity, tl.where(fraction > 0.5, 1.0, 0.0))


@triton.jit(do_not_specialize=["rows"])
def quantize_rows(
    x: tl.tensor, other: tl.tensor, weight: tl.tensor, bias: tl.tensor, scale: tl.tensor, zero_point: tl.tensor,
    out: tl.tensor, row_scales: tl.tensor, total: tl.tensor, rows: tl.tensor, eps: tl.tensor,
    weight_offset: tl.tensor, min_scale: tl.tensor,
    X_STRIDE: tl.constexpr, OTHER_STRIDE: tl.constexpr, KIND: tl.constexpr, WIDTH: tl.constexpr,
    QUANT_MIN: tl.constexpr, ONE_SCALE: tl.constexpr, ONE_ZERO_POINT: tl.constexpr, TILE: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """`other` is a norm's residual, or the factor of a gate. A row is one task, or one for each of its tiles."""
    column = tl.arange(0, TILE)
    for task in range(tl.program_id(0), rows * PARTS, tl.num_programs(0)):
        row = tl.cast(task // PARTS, tl.int64)
        x_row, other_row = x + row * X_STRIDE, other
        if other is not None:
            other_row = other + row * OTHER_STRIDE

        factor = 1.0
        if KIND == "rms_norm":
            factor = inverse_rms(x_row, other_row, total, row, eps, WIDTH, TILE)

        if scale is None:
            largest = tl.full([TILE], 0.0, tl.float32)
            for start in range(0, WIDTH, TILE):
                tile = _values(x_row, other_row, weight, bias, start, factor, weight_offset, KIND, WIDTH, TILE)
                largest = tl.maximum(largest, tl.abs(tile), propagate_nan=tl.PropagateNan.ALL)
            # A reduction may drop a NaN, and a sum keeps it. A scale of NaN is how the row's NaN reaches the matmul.
            row_scale = tl.max(largest, 0) / 127.0
            row_scale = tl.maximum(row_scale, min_scale) + tl.sum(tl.where(largest == largest, 0.0, largest), 0)
            tl.store(row_scales + row, row_scale)

        for start in range(task % PARTS * TILE, WIDTH, PARTS * TILE):
            steps = _values(x_row, other_row, weight, bias, start, factor, weight_offset, KIND, WIDTH, TILE)
            if scale is None:
                steps /= row_scale
            elif ONE_SCALE:
                steps /= tl.load(scale).to(tl.float32)
            else:
                steps /= load_tile(scale + start, WIDTH - start, TILE)
            if zero_point is not None:
                if ONE_ZERO_POINT:
                    steps += tl.load(zero_point).to(tl.float32)
                else:
                    steps += load_tile(zero_point + start, WIDTH - start, TILE)
            steps = tl.minimum(tl.maximum(tl.where(steps == steps, steps, 0.0), QUANT_MIN * 1.0), 127.0)
            # The vector unit casts to int8 from float16, which holds these integers exactly.
            rounded = _nearest_even(steps).to(tl.float16).to(tl.int8)
            tl.store(out + (row * WIDTH + start) + column, rounded, mask=column < WIDTH - start)


def produce_and_quantize(
    x: Tensor,
    other: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    zero_point: Tensor | None,
    kind: str,
    eps: float,
    weight_offset: float,
    quant_min: int,
    min_scale: float,
    *,
    vector_cores: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Of a matrix. `kind` is "rms_norm" for `ops.norm_quant`, "identity" for `ops.quantize`, or a gate's activation."""
    rows, width = x.shape
    has_total = kind == "rms_norm" and other is not None
    out, total = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape if has_total else (0,))
    row_scales = x.new_empty((rows, 1) if scale is None else (0,), dtype=torch.float32)
    tile = tile_for(width)
    parts = 1 if kind == "rms_norm" or scale is None else triton.cdiv(width, tile)
    if out.numel():
        quantize_rows[(min(rows * parts, vector_cores),)](
            *(x, other, weight, bias, scale, zero_point),
            *(out, row_scales if scale is None else None, total if has_total else None),
            *(rows, float(eps), float(weight_offset), float(min_scale)),
            X_STRIDE=x.stride(0),
            OTHER_STRIDE=0 if other is None else other.stride(0),
            KIND=kind,
            WIDTH=width,
            QUANT_MIN=quant_min,
            ONE_SCALE=scale is not None and scale.numel() == 1,
            ONE_ZERO_POINT=zero_point is not None and zero_point.numel() == 1,
            TILE=tile,
            PARTS=parts,
        )
    return out, row_scales, total

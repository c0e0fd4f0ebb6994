"""An RMSNorm of a sum that reads its weight as the model holds it, where the vendor's would need a derived copy.

A row of any width is taken tile by tile, once for its mean square and once for its values. Every tensor has unit
stride in its last dimension.
"""

import triton
import triton.language as tl
from torch import Tensor

_TILE_ELEMENTS, _MIN_TILE = 2048, 32


def tile_for(width: int) -> int:
    return int(max(min(triton.next_power_of_2(width), _TILE_ELEMENTS), _MIN_TILE))


@triton.jit
def load_tile(start: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, TILE)
    return tl.load(start + column, mask=column < count, other=0.0).to(tl.float32)


@triton.jit
def inverse_rms(
    x: tl.tensor, residual: tl.tensor, total: tl.tensor, row: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of the row at `x`, or of its sum with the one at `residual`, which is stored as that `row` of `total`."""
    column, squares = tl.arange(0, TILE), tl.full([TILE], 0.0, tl.float32)
    for start in range(0, WIDTH, TILE):
        summed = load_tile(x + start, WIDTH - start, TILE)
        if residual is not None:
            summed += load_tile(residual + start, WIDTH - start, TILE)
            place = total + (row * WIDTH + start) + column
            tl.store(place, summed.to(total.dtype.element_ty), mask=column < WIDTH - start)
        squares += summed * summed
    return 1.0 / tl.sqrt(tl.sum(squares, 0) * (1 / WIDTH) + eps)


@triton.jit
def normed_tile(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, start: tl.tensor, factor: tl.tensor,
    weight_offset: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    values = load_tile(x + start, WIDTH - start, TILE)
    if residual is not None:
        values += load_tile(residual + start, WIDTH - start, TILE)
    values *= factor
    if weight is not None:
        values *= load_tile(weight + start, WIDTH - start, TILE) + weight_offset
    return values


@triton.jit(do_not_specialize=["rows"])
def add_rms_norm_rows(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, out: tl.tensor, total: tl.tensor, rows: tl.tensor,
    eps: tl.tensor, weight_offset: tl.tensor,
    X_STRIDE: tl.constexpr, RESIDUAL_STRIDE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, TILE)
    for task in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(task, tl.int64)
        x_row, residual_row = x + row * X_STRIDE, residual + row * RESIDUAL_STRIDE
        factor = inverse_rms(x_row, residual_row, total, row, eps, WIDTH, TILE)
        for start in range(0, WIDTH, TILE):
            normed = normed_tile(x_row, residual_row, weight, start, factor, weight_offset, WIDTH, TILE)
            tl.store(out + (row * WIDTH + start) + column, normed.to(out.dtype.element_ty), mask=column < WIDTH - start)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float, *, vector_cores: int
) -> tuple[Tensor, Tensor]:
    """Compute `ops.add_rms_norm` of a matrix."""
    (rows, width), out, total = x.shape, x.new_empty(x.shape), x.new_empty(x.shape)
    if out.numel():
        add_rms_norm_rows[(min(rows, vector_cores),)](
            *(x, residual, weight, out, total, rows, float(eps), float(weight_offset)),
            X_STRIDE=x.stride(0),
            RESIDUAL_STRIDE=residual.stride(0),
            WIDTH=width,
            TILE=tile_for(width),
        )
    return out, total

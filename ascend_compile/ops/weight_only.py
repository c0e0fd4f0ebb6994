"""The matmul of floats with a weight that is stored as 4- or 8-bit codes."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_compile._torch.operators import PrivateAten, outside_dispatch_modes
from ascend_compile.ops.definition import op, wide
from ascend_compile.ops.matmul import linear_result
from ascend_compile.ops.operands import DtypeKind

UNPACKED, LOW_FIRST, HIGH_FIRST, ATEN = "unpacked", "low_first", "high_first", "aten"
"""The packings: one code in each byte, 4-bit codes from either end of a word, or ATen's own layout for the CPU."""

WORD_DTYPES = (torch.int8, torch.uint8, torch.int32)

_WORDS = DtypeKind("int8, uint8 or int32", False, WORD_DTYPES)
_NUMBERS = DtypeKind("a float or an integer", True, (*WORD_DTYPES, torch.int64))
_PROBED_OUTPUTS = 64


@functools.cache
def aten_block() -> int:
    """In ATen's layout, a byte holds two outputs that are half of this apart. It depends on the instruction set."""
    with outside_dispatch_modes():
        outputs = torch.arange(_PROBED_OUTPUTS, dtype=torch.int32, device="cpu")[:, None].expand(-1, 32)
        first_byte = int(PrivateAten.pack_int4((outputs // 16).contiguous(), 1)[0, 0])
    return 2 * 16 * (first_byte >> 4)


def codes_per_word(weight: Tensor, packing: str) -> int:
    return 1 if packing == UNPACKED else 2 * weight.dtype.itemsize


def unpack(weight: Tensor, packing: str, signed: bool, run: int) -> Tensor:
    """The codes, as [outputs, channels]."""
    if packing == UNPACKED:
        return weight.view(torch.int8 if signed else torch.uint8)
    if packing == ATEN:
        depth = 2 * weight.shape[1]
        table = torch.tensor([1.0, 8.0], device=weight.device).repeat(depth // 32, len(weight), 1)
        return PrivateAten.int4_mm(torch.eye(depth, device=weight.device), weight, 32, table).T.to(torch.int8)
    shifts = torch.arange(0, 8 * weight.dtype.itemsize, 4, dtype=weight.dtype, device=weight.device)
    shifts = shifts.flip(0) if packing == HIGH_FIRST else shifts
    codes = (weight.unflatten(1, (-1, 1, run)) >> shifts[:, None] & 15).flatten(1).to(torch.int8)
    return (codes ^ 8) - 8 if signed else codes


def dequantize(
    weight: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    offsets: Tensor | None,
    packing: str,
    signed: bool,
    zero_point: float,
    run: int,
) -> Tensor:
    """The weight that `weight_only_linear` multiplies by, in float32 or better."""
    scales = wide(scales)
    values = unpack(weight, packing, signed, run).unflatten(1, (scales.shape[1], -1)).to(scales.dtype) - zero_point
    values = (values if zero_points is None else values - zero_points[..., None]) * scales[..., None]
    return (values if offsets is None else values + offsets[..., None]).flatten(1)


def random_words(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape).to(dtype)


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    def rows(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype)

    def table(outputs: int, groups: int) -> Tensor:
        return ((1 + torch.rand(outputs, groups)) / 99).to(dtype)

    int8, uint8, int32 = (functools.partial(random_words, each) for each in WORD_DTYPES)
    yield rows(1, 128), int8(96, 128), table(96, 1), None, None, None, UNPACKED, True, 0.0, 1
    yield rows(2, 5, 70), int8(70, 53).T, table(53, 1), None, None, rows(53), UNPACKED, True, 0.0, 1, True
    yield rows(3, 96), uint8(50, 96), table(50, 3), uint8(50, 3), None, rows(50), UNPACKED, False, 0.0, 1
    yield rows(3, 192), int32(64, 24), table(64, 6), None, None, None, LOW_FIRST, True, 0.0, 1
    yield rows(1, 192), int32(24, 40).T, table(3, 40).T, uint8(40, 3) % 16, None, None, LOW_FIRST, False, 1.0, 1
    yield rows(9, 96), uint8(21, 48), table(21, 3), None, table(21, 3), rows(21), HIGH_FIRST, False, 8.0, 16
    yield rows(2, 128), uint8(32, 64), table(32, 4), None, None, None, LOW_FIRST, False, 8.0, 64
    yield rows(5, 64), uint8(128, 32), table(2, 128).T, None, table(2, 128).T, None, ATEN, False, 8.0, 1


@op(
    fake=linear_result,
    samples=_samples,
    dtypes={"weight": _WORDS, "zero_points": _NUMBERS},
    x="... K",
    weight="N words",
    scales="N groups",
    zero_points="N groups",
    offsets="N groups",
    bias="N",
)
def weight_only_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    offsets: Tensor | None,
    bias: Tensor | None,
    packing: str,
    signed: bool,
    zero_point: float,
    run: int,
    scales_last: bool = False,
) -> Tensor:
    """x @ ((codes - zero_point - zero_points) * scales + offsets).T + bias, for groups of adjacent channels.

    The codes of one word belong to channels that are `run` apart. With `scales_last`, there is one group and no
    offset, and the scales multiply the sums. That differs only where one is not finite.
    """
    inner = torch.ones_like(scales) if scales_last else scales
    values = dequantize(weight, inner, zero_points, offsets, packing, signed, zero_point, run).to(wide(x).dtype)
    sums = F.linear(wide(x), values) * (scales[:, 0] if scales_last else 1)
    return (sums if bias is None else sums + bias).to(x.dtype).contiguous()

"""The matmul with a weight of 4- or 8-bit codes."""

from torch import Tensor

from ascend_compile import ops
from ascend_compile._torch.symbolic import is_contiguous_or_false
from ascend_compile.ops import Call
from ascend_compile.ops.matmul import linear_result
from ascend_compile.ops.weight_only import ATEN, HIGH_FIRST, UNPACKED, aten_block, codes_per_word
from ascend_compile.rewrite.sizes import is_one
from ascend_compile.targets.cpu.graph import launch
from ascend_compile.targets.cpu.operands import dense_rows, native_lowering

_FEWEST_COLUMNS, _WIDEST_ATEN_BLOCK = 16, 64


def _readable_in_place(call: Call) -> str | None:
    weight, packing, run = call["weight"], call["packing"], call["run"]
    (outputs, words), groups = weight.shape, call["scales"].shape[1]
    if packing == ATEN:
        is_whole = is_contiguous_or_false(weight) and outputs % _WIDEST_ATEN_BLOCK == 0
        return None if is_whole else f"needs a multiple of {_WIDEST_ATEN_BLOCK} outputs in ATen's layout"
    if packing == UNPACKED and weight.dtype.itemsize > 1:
        return "needs each unpacked code to be one byte"
    fields = codes_per_word(weight, packing)
    group_size = words * fields // groups
    within_groups = group_size % (run * fields) == 0
    if not is_one(weight.stride(1)) and not is_one(words):
        if not is_one(weight.stride(0)) or outputs < _FEWEST_COLUMNS:
            return "needs the rows of weight to be contiguous"
        return None if within_groups else "needs the codes of a word to be in one group"
    # Four bytes of codes share a scale. A row that is cut into one part for each field is read once for each.
    in_parts = run == words and run % group_size == 0 and group_size % 4 == 0
    if groups == 1 or in_parts or (within_groups and group_size // fields * weight.dtype.itemsize % 4 == 0):
        return None
    return "needs every four bytes of codes to be in one group"


@native_lowering(ops.weight_only_linear, _readable_in_place)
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
    if packing == ATEN and not aten_block():
        # Without AVX2, ATen has another layout. The choice is made here, since a cached graph may move between CPUs.
        return ops.weight_only_linear.reference(**locals())
    out = linear_result(x, weight)
    launch(
        "weight_only_linear",
        out=out,
        x=dense_rows(x),
        weight=weight,
        scales=scales,
        zero_points=zero_points,
        offsets=offsets,
        bias=dense_rows(bias),
        bits=8 if packing == UNPACKED else 4,
        signed=signed,
        zero_point=zero_point,
        run=run,
        scales_last=scales_last,
        high_first=packing == HIGH_FIRST,
        aten_block=aten_block() if packing == ATEN else 0,
    )
    return out

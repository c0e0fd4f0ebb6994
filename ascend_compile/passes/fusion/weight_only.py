"""Recognise a matmul whose weight is dequantised from 4- or 8-bit codes at each call."""

import math

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile._torch.operators import PrivateAten
from ascend_compile.ops.weight_only import ATEN, UNPACKED
from ascend_compile.passes.fusion.dequantized import Dequantized, Term, Weight
from ascend_compile.passes.fusion.matching import by_channel
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.formulas import reshape
from ascend_compile.rewrite.nodes import calls, tensor
from ascend_compile.rewrite.pattern import Argument, Call, Value
from ascend_compile.rewrite.rule import Stage, rule
from ascend_compile.rewrite.sizes import is_one

aten = torch.ops.aten

_x, _bias = Argument("x"), Argument("bias")
_columns, _weight = Dequantized("weight", by_rows=False), Dequantized("weight", by_rows=True)
_product = (Call(aten.mm.default, _x, _columns) | Call(ops.linear, _x, _weight, None)).named("product")
_rows = _product | reshape(_product)
_scaled = _rows * Value("output_scales")
_scaled |= reshape(_scaled)
_with_bias = (Call(aten.addmm.default, _bias, _x, _columns, 1, 1) | Call(ops.linear, _x, _weight, _bias)).named(
    "product"
)


@rule((_scaled | _rows) + Value("bias") | _scaled | _product | _with_bias, stage=Stage.RECOGNISE, priority=1)
def weight_only_linear(
    emit: Emit, x: Node, weight: Weight, product: Node, output_scales: Node | None, bias: Node | None
) -> Node:
    assert weight.codes
    require(weight.scales or output_scales, "the integers have no scales")
    require(not (output_scales and (weight.scales or weight.offsets)), "the weight and the result are both scaled")
    require(tensor(x).dtype == tensor(product).dtype, "the dtypes differ")
    shape = tensor(emit.root).shape
    require(shape and emit.sizes.holds(shape[-1] == weight.outputs), "the matmul's result is regrouped")
    require(emit.sizes.holds(math.prod(shape) == math.prod(tensor(product).shape)), "the result is broadcast")

    def table(term: Term | None, name: str) -> Node | None:
        return weight.table(emit, term, name) if term else None

    scales, offsets = table(weight.scales, "scales"), table(weight.offsets, "offsets")
    zero_points = table(weight.zero_points, "zero points")
    if output_scales:
        scales = _for_each_output(emit, output_scales, product)
    assert scales
    require(tensor(scales).is_floating_point(), "the scales are no floats")
    if weight.scales and calls(weight.scales.step, aten.div.Tensor):
        scales = emit(aten.reciprocal.default, emit.cast(scales, torch.promote_types(emit.dtype, torch.float32)))
    if offsets and weight.offsets and calls(weight.offsets.step, aten.sub.Tensor):
        require(tensor(offsets).is_floating_point(), "the offsets are no floats")
        offsets = emit(aten.neg.default, offsets)
    tables = _for_each_group(emit, scales, zero_points, offsets)
    words, run = weight.words(emit)
    scales_last = output_scales is not None and (zero_points is None or is_one(tensor(zero_points).shape[1]))
    codes = weight.codes.packing, weight.codes.signed, weight.codes.zero_point, run, scales_last
    return _project(emit, x, words, *tables, bias and by_channel(emit, bias, emit.root, "bias"), *codes)


def _for_each_output(emit: Emit, scales: Node, product: Node) -> Node:
    outputs = tensor(product).shape[-1]
    require(tensor(scales).device == tensor(product).device, "the scales are on another device")
    if is_one(tensor(scales).numel()):
        return emit(aten.expand.default, emit.reshape(scales, [1, 1]), [outputs, 1])
    return emit.reshape(by_channel(emit, scales, emit.root, "scale"), [outputs, 1])


def _for_each_group(emit: Emit, *tables: Node | None) -> list[Node | None]:
    counts = {tensor(each).shape[1] for each in tables if each}
    require(len(counts - {1}) <= 1, "the scales and zero points have groups of different sizes")
    return [
        emit(aten.expand.default, each, [tensor(each).shape[0], max(counts)])
        if each and tensor(each).shape[1] < max(counts)
        else each
        for each in tables
    ]


def _project(emit: Emit, x: Node, *operands: object) -> Node:
    projected = emit(ops.weight_only_linear, *emit.promoted(x), *operands)
    return emit.reshape(projected, tensor(emit.root).shape)


@rule(
    Call(PrivateAten.int8_mm.default, _x, Argument("words"), Argument("scales")),
    name="weight_only_linear",
    stage=Stage.RECOGNISE,
)
def aten_int8(emit: Emit, x: Node, words: Node, scales: Node) -> Node:
    require(is_one(tensor(x).stride(-1)), "PyTorch rejects an input whose rows are not contiguous")
    scales = emit.reshape(scales, [tensor(words).shape[0], 1])
    return _project(emit, x, words, scales, None, None, None, UNPACKED, True, 0.0, 1, True)


@rule(
    Call(PrivateAten.int4_mm.default, _x, Argument("words"), Argument("group_size"), Argument("table")),
    name="weight_only_linear",
    stage=Stage.RECOGNISE,
)
def aten_int4(emit: Emit, x: Node, words: Node, group_size: int, table: Node) -> Node:
    """The table is [groups, outputs, 2], with a scale and an offset."""
    require(emit.sizes.holds(tensor(table).shape[0] * group_size == tensor(x).shape[1]), "the groups do not fit")
    scales, offsets = (emit.permute(emit(aten.select.int, table, 2, index), [1, 0]) for index in (0, 1))
    return _project(emit, x, words, scales, None, offsets, None, ATEN, False, 8.0, 1)

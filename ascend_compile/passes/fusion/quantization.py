"""Recognise symmetric int8 quantisation and the matmul that follows, and fuse the former with what precedes it."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile._torch.operators import PrivateAten, outside_dispatch_modes
from ascend_compile.passes.fusion.matching import result_of
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.formulas import reshape
from ascend_compile.rewrite.nodes import aliases, arguments, calls, is_tensor, operand, operands, tensor
from ascend_compile.rewrite.pattern import Argument, Call, Pattern, Scalar, Value
from ascend_compile.rewrite.rule import Stage, rule
from ascend_compile.rewrite.sizes import is_one

aten = torch.ops.aten


def _at_least(x: Pattern, name: str) -> Pattern:
    return (Call(aten.clamp.default, x, Scalar(name), None) | Call(aten.clamp_min.default, x, Scalar(name))).named(
        f"{name}_clamp"
    ) | x


def _saturated(x: Pattern) -> Pattern:
    return Call(aten.clamp.default, x, Scalar("lowest"), Scalar("highest"))


def _rounded(x: Pattern) -> Pattern:
    return Call(aten.round.default, x)


x = Value("x")
_magnitude = Call(aten.abs.default, x)
_largest = Call(aten.amax.default, _magnitude, [Argument("dim")], True) | Call(
    operator.getitem, Call(aten.max.dim, _magnitude, Argument("dim"), True), 0
)
_bounded = _at_least(_largest, "floor")
_per_row = _at_least(_bounded / Scalar("levels") | _bounded * Scalar("step"), "smallest").named("scales")
_ratio = x / (_per_row | Scalar("number") | Value("scale"))


@rule(
    Call(PrivateAten.to_copy.default, _saturated(_rounded(_ratio)) | _rounded(_saturated(_ratio) | _ratio)),
    stage=Stage.FUSE,
)
def quantize(
    emit: Emit,
    x: Node,
    lowest: float | None,
    highest: float | None,
    scale: Node | None,
    number: float | None,
    scales: Node | None,
    dim: int,
    levels: float | None,
    step: float,
    floor: float | None,
    floor_clamp: Node,
    smallest: float | None,
) -> Node:
    require(emit.dtype == torch.int8, f"the result is {emit.dtype}, not int8")
    require(tensor(emit.root).device == tensor(x).device, "the result is on another device")
    require(tensor(x).is_floating_point() and tensor(x).dim() > 0, "the input is not rows of floats")
    require(lowest is not None or scales is not None, "values out of range are not clamped")
    require(lowest is None or (lowest in (-128, -127) and highest == 127), f"the range is {lowest} to {highest}")
    if scales is None:
        scale = scale or emit(aten.full.default, [1], number, dtype=torch.float32, device=tensor(x).device)
        require(is_one(tensor(scale).numel()), "there is neither one scale, nor a row's largest magnitude over 127")
        require(
            tensor(scale).is_floating_point() and tensor(scale).device == tensor(x).device,
            "the scale is no float beside the input",
        )
        return emit.unpack(emit(ops.quantize, x, emit.reshape(scale, [1]), int(lowest or 0), 0.0))[0]
    require(dim % tensor(x).dim() == tensor(x).dim() - 1, f"the scales are over dimension {dim}, not the last")
    require(levels == 127 or (levels is None and math.isclose(step * 127, 1, rel_tol=1e-6)), "the largest is not 127")
    with outside_dispatch_modes():
        floor = 0.0 if floor is None else torch.tensor(floor, dtype=tensor(floor_clamp).dtype).item()
    quantized, found = emit.unpack(emit(ops.quantize, x, None, -128, max(floor / 127, smallest or 0.0)))
    emit.replace(scales, found)
    return quantized


def _in_int32(name: str) -> Pattern:
    return Call(PrivateAten.to_copy.default, Argument(name))


_columns = Call(aten.permute.default, _in_int32("weight"), [1, 0]) | _in_int32("columns")
_sums = (
    Call(PrivateAten.int_mm.default, Argument("x"), Argument("columns"))
    | Call(aten.mm.default, _in_int32("x"), _columns)
).named("sums")
_as_floats = _sums | reshape(_sums)
_as_floats |= Call(PrivateAten.to_copy.default, _as_floats).named("floats")
_scaled = _as_floats * Value("first") * Value("second")


@rule(_scaled + Value("bias") | _scaled, stage=Stage.FUSE)
def int8_linear(
    emit: Emit,
    x: Node,
    weight: Node | None,
    columns: Node,
    sums: Node,
    floats: Node | None,
    first: Node,
    second: Node,
    bias: Node | None,
) -> Node:
    weight = weight or emit.permute(columns, (1, 0))
    require(tensor(emit.root).dim() > 0, "the result has no dimensions, and the kernel gives rows")
    *leading, width = tensor(emit.root).shape
    require(tensor(x).dtype == tensor(weight).dtype == torch.int8, "the operands are not int8")
    require(tensor(sums).dtype == torch.int32, "the sums are not int32")
    require(floats is None or tensor(floats).is_floating_point(), "the sums are cast to other integers")
    as_floats = [tensor(user).dtype for each in aliases(sums) for user in each.users if is_tensor(user)]
    require(torch.float16 not in as_floats, "the sums can overflow float16, and the kernel scales them in float32")
    require(emit.sizes.equal((math.prod(leading), width), tensor(sums).shape), "the matmul's result is regrouped")
    require(
        all(each is None or tensor(each).is_floating_point() for each in (first, second, bias)),
        "a scale or the bias is no float",
    )
    require(
        all(each is None or tensor(each).device == tensor(x).device for each in (first, second, bias)),
        "a scale is on the host",
    )

    def varies_within(node: Node, shape: Sequence[Any]) -> bool:
        given = [1] * (len(shape) - tensor(node).dim()) + list(tensor(node).shape)
        return is_one(tensor(node).numel()) or emit.sizes.equal(given, shape)

    by_row, by_column = (*leading, 1), (*[1] * len(leading), width)
    if not (varies_within(first, by_row) and varies_within(second, by_column)):
        first, second = second, first
    require(
        varies_within(first, by_row) and varies_within(second, by_column), "the scales are not by row and by column"
    )
    require(
        bias is None or (varies_within(bias, by_column) and emit.sizes.holds(tensor(bias).numel() == width)),
        "the bias is not by column",
    )
    x_scales = emit.reshape(first, [1] if is_one(tensor(first).numel()) else by_row)
    weight_scales, bias = (each and emit.reshape(each, [tensor(each).numel()]) for each in (second, bias))
    return emit(
        ops.int8_linear,
        emit.reshape(x, (*leading, tensor(x).shape[-1])),
        x_scales,
        weight,
        weight_scales,
        bias,
        emit.dtype,
    )


def _quantized(source: Pattern) -> Pattern:
    source = source.named("source")
    return Call(operator.getitem, Call(ops.quantize, source | reshape(source)).named("call"), 0)


def _fuse(emit: Emit, op: ops.Op, call: Node, source: Node, fused: dict[str, Any]) -> list[Node]:
    """The fused op's results, after putting its scales in the place of the quantisation's."""
    given = operand(call)
    require(
        (operand(given) if calls(given, aten.reshape.default) else given) is source,
        "the value is cast before it is quantised",
    )
    require(emit.sizes.holds(tensor(given).shape[-1] == tensor(source).shape[-1]), "the rows are regrouped")
    quantized, scales, *rest = emit.unpack(emit(op, **operands(call) | fused))
    if old := result_of(call, 1):
        emit.replace(old, emit.reshape(scales, tensor(old).shape))
    return [emit.reshape(quantized, tensor(given).shape), *rest]


def _normed_result(norm: Pattern) -> Pattern:
    return Call(operator.getitem, norm.named("norm"), 0)


_normed = Call(ops.rms_norm).named("norm") | _normed_result(Call(ops.add_rms_norm))


# ModelSlim moves the outliers of activations into a bias of the norm.
@rule(_quantized(_normed | _normed + Value("bias")), stage=Stage.COMBINE)
def norm_quant(emit: Emit, call: Node, source: Node, norm: Node, bias: Node | None) -> Node:
    fused = {"residual": None, **operands(norm), "bias": bias}
    if bias:
        require(emit.sizes.equal(tensor(bias).shape, tensor(source).shape[-1:]), "the bias is not by channel")
        require(tensor(bias).dtype == tensor(source).dtype == tensor(fused["x"]).dtype, "the bias has another dtype")
        require(emit.sizes.equal(tensor(source).shape, tensor(fused["x"]).shape), "the norm's result broadcasts")
    quantized, total = _fuse(emit, ops.norm_quant, call, source, fused)
    if fused["residual"] and (old := result_of(norm, 1)):
        emit.replace(old, total)
    return quantized


@rule(
    _quantized(_normed_result(Call("_C_ascend.npu_add_rms_norm_bias.default"))), name="norm_quant", stage=Stage.COMBINE
)
def vendor_norm_quant(emit: Emit, call: Node, source: Node, norm: Node) -> Node:
    """With a bias, vllm-ascend's operator is one launch where our ops are two, so it is imported only here."""
    fused = dict(zip(("x", "residual", "weight", "bias", "eps"), arguments(norm), strict=True), weight_offset=0.0)
    quantized, total = _fuse(emit, ops.norm_quant, call, source, fused)
    if old := result_of(norm, 2):
        emit.replace(old, total)
    return quantized


@rule(_quantized(Call(ops.gated_activation)), stage=Stage.COMBINE)
def activation_quant(emit: Emit, call: Node, source: Node) -> Node:
    return _fuse(emit, ops.activation_quant, call, source, operands(source))[0]

"""Fuse LayerNorm, and the residual add before it."""

import operator
from typing import Any

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile.passes.fusion.matching import by_channel
from ascend_compile.passes.fusion.rms_norm import fuse_residual
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.formulas import rsqrt
from ascend_compile.rewrite.nodes import operands, tensor
from ascend_compile.rewrite.pattern import Argument, Call, Scalar, Value
from ascend_compile.rewrite.rule import Stage, rule

aten = torch.ops.aten

x, dims = Value("x"), Argument("dims")


@rule(
    Call(operator.getitem, Call(aten.native_layer_norm.default, x).named("call"), 0),
    stage=Stage.RECOGNISE,
)
def layer_norm(emit: Emit, x: Node, call: Node) -> Node:
    _, shape, weight, bias, eps = operands(call).values()
    require(len(shape) == 1, f"the norm is over {len(shape)} dimensions, and the kernel takes the last")
    require(isinstance(eps, int | float), "eps is not a constant")
    return emit(ops.layer_norm, *emit.promoted(x), weight, bias, float(eps))


def _require_last(x: Node, dims: list[int] | None) -> None:
    rank = tensor(x).dim()
    require(
        rank and [dim % rank for dim in dims or ()] == [rank - 1], f"the mean is over dimensions {dims}, not the last"
    )


_mean = Call(aten.mean.dim, x, dims, True, None)
_both = Call(aten.var_mean.correction, x, dims, Argument("correction"), True)
_variance = Call(aten.var.correction, x, dims, Argument("correction"), True) | Call(operator.getitem, _both, 0)


@rule(
    (x - (_mean | Call(operator.getitem, _both, 1))) * rsqrt(_variance + Scalar("eps")),
    name="layer_norm",
    stage=Stage.RECOGNISE,
)
def from_variance(emit: Emit, x: Node, dims: list[int] | None, correction: Any, eps: float) -> Node:
    _require_last(x, dims)
    require(correction == 0, "the variance is the unbiased one, and LayerNorm divides by the width")
    return emit(ops.layer_norm, *emit.promoted(x), None, None, eps)


@rule(Call(ops.rms_norm, x - _mean, weight_offset=0.0).named("norm"), name="layer_norm", stage=Stage.FUSE, priority=3)
def from_rms_norm(emit: Emit, x: Node, dims: list[int] | None, norm: Node) -> Node:
    _require_last(x, dims)
    return emit(ops.layer_norm, *emit.promoted(x), operands(norm)["weight"], None, operands(norm)["eps"])


_plain = Call(ops.layer_norm, weight=None, bias=None).named("norm") * Value("weight")
_unbiased = Call(ops.layer_norm, bias=None).named("norm")


@rule((_plain | _unbiased) + Value("bias") | _plain, name="layer_norm", counted=False, stage=Stage.FUSE, priority=2)
def weight_and_bias(emit: Emit, norm: Node, weight: Node | None, bias: Node | None) -> Node:
    given = operands(norm)
    found = {
        name: by_channel(emit, each, given["x"], name) for name, each in (("weight", weight), ("bias", bias)) if each
    }
    return emit(ops.layer_norm, **given | found | {"x": emit.promoted(given["x"])[0]})


@rule(
    Call(ops.layer_norm, Call(aten.add.Tensor, x, Value("residual"), 1).named("total")).named("norm"),
    stage=Stage.FUSE,
    priority=1,
)
def add_layer_norm(emit: Emit, x: Node, residual: Node, total: Node, norm: Node) -> Node:
    return fuse_residual(emit, ops.add_layer_norm, x, residual, total, norm)

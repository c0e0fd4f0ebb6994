"""Fuse RMSNorm, and the residual add before it."""

import math
from typing import Any

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile.passes.fusion.matching import by_channel
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.formulas import reshape, rsqrt, square
from ascend_compile.rewrite.nodes import fake, holds_exactly, is_cast, operands, tensor
from ascend_compile.rewrite.pattern import Argument, Call, Scalar, Value, constant_of
from ascend_compile.rewrite.rule import Stage, rule

aten = torch.ops.aten

x, weight, eps, dims = Value("x"), Value("weight"), Argument("eps"), Argument("dims")
total = Call(aten.sum.dim_IntList, square(x), dims, ..., None)
mean = Call(aten.mean.dim, square(x), dims, ..., None) | total / Argument("count") | total * Scalar("inverse_count")
statistic = (mean | reshape(mean)).named("statistic")
variance = statistic + eps | statistic
inverse_root = rsqrt(variance)


@rule(
    x * inverse_root * (Scalar("offset") + weight) | x * inverse_root * weight | x * inverse_root, stage=Stage.RECOGNISE
)
def rms_norm(
    emit: Emit,
    x: Node,
    weight: Node | None,
    offset: float | None,
    eps: Any,
    statistic: Node,
    dims: list[int] | None,
    count: Any,
    inverse_count: float | None,
) -> Node:
    *leading, width = tensor(x).shape or (None,)
    over_last = width is not None and [dim % tensor(x).dim() for dim in dims or ()] == [len(leading)]
    require(over_last, f"the mean is over dimensions {dims}, not the last")
    require(emit.sizes.equal(tensor(statistic).shape, (*leading, 1)), "the mean does not keep its dimension")
    if count is not None:
        count = constant_of(count) if isinstance(count, Node) else count
        require(count is not None and emit.sizes.holds(count == width), "the sum is not divided by the width")
    if inverse_count is not None:
        require(
            isinstance(width, int) and math.isclose(inverse_count * width, 1, rel_tol=1e-6), "the sum is not averaged"
        )
    eps = 0.0 if eps is None else constant_of(eps)
    require(eps is not None, "eps is not a constant")
    weight = weight and by_channel(emit, weight, x, "weight")
    return emit(ops.rms_norm, *emit.promoted(x), weight, float(eps), offset or 0.0)


# It goes before `int8_linear`, which could take the residual for a bias.
@rule(
    Call(ops.rms_norm, Call(aten.add.Tensor, Value("x"), Value("residual"), 1).named("total")).named("norm"),
    stage=Stage.FUSE,
    priority=1,
)
def add_rms_norm(emit: Emit, x: Node, residual: Node, total: Node, norm: Node) -> Node:
    return fuse_residual(emit, ops.add_rms_norm, x, residual, total, norm)


def fuse_residual(emit: Emit, op: ops.Op, x: Node, residual: Node, total: Node, norm: Node) -> Node:
    """`op` takes the residual and the norm's operands, and gives the norm and the sum."""
    require(emit.sizes.equal(*(each.shape for each in fake((x, residual)))), "the residual broadcasts")
    x, residual = emit.promoted(x, residual)
    others = [user for user in total.users if user is not norm]
    # vLLM adds in float32 and hands on the sum rounded, so the wide sum need not exist.
    if all(is_cast(user) and tensor(user).dtype == tensor(x).dtype for user in others):
        sums = others
    else:
        require(holds_exactly(tensor(total).dtype, tensor(x).dtype), "the sum is narrower than its terms")
        sums, x, residual = [total], emit.cast(x, tensor(total).dtype), emit.cast(residual, tensor(total).dtype)
    normed, added = emit.unpack(emit(op, **operands(norm) | {"x": x, "residual": residual}))
    for index, each in enumerate(sums):
        emit.replace(each, added if index == 0 else emit(aten.clone.default, added))
    return normed

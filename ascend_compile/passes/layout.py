"""Which users can tell what strides their operand has."""

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile.rewrite.nodes import operands

aten = torch.ops.aten

_IGNORE_EVERY_OPERAND = {aten.mm.default, aten.bmm.default, aten.addmm.default}
# The first operand of these gives the result its strides; the others are only read.
_IGNORE_ALL_BUT_FIRST = {
    aten.copy.default,
    aten.copy_.default,
    aten.index_copy.default,
    aten.index_put.default,
    aten.select_scatter.default,
    aten.slice_scatter.default,
}


def ignores_layout(user: Node, operand: Node) -> bool:
    if user.target is aten.clone.default:
        return user.kwargs.get("memory_format") is torch.contiguous_format
    if user.target in _IGNORE_ALL_BUT_FIRST:
        return user.args[0] is not operand
    if op := ops.OPS.get(user.target):
        return all(op.ignores_layout(name) for name, each in operands(user).items() if each is operand)
    return user.target in _IGNORE_EVERY_OPERAND

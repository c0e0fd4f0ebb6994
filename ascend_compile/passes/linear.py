"""Recognise a product with a transposed weight, where it is not written as F.linear."""

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.nodes import tensor
from ascend_compile.rewrite.pattern import Argument, Call
from ascend_compile.rewrite.rule import rule

aten = torch.ops.aten

x, bias = Argument("x"), Argument("bias")
transposed = Call(aten.permute.default, Argument("weight"), [1, 0])


@rule(Call(aten.mm.default, x, transposed) | Call(aten.addmm.default, bias, x, transposed, 1, 1), counted=False)
def linear(emit: Emit, x: Node, weight: Node, bias: Node | None) -> Node:
    require(tensor(x).dtype == tensor(weight).dtype == emit.dtype, "the dtypes differ")
    require(bias is None or emit.sizes.equal(tensor(bias).shape, tensor(weight).shape[:1]), "the bias broadcasts")
    return emit(ops.linear, x, weight, bias)

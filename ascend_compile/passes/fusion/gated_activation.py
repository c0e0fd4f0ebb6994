"""Fuse an activation with the product that gates by it: SwiGLU and GeGLU, from one projection or two."""

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile.passes.fusion.matching import joined_halves, sigmoid, silu
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.nodes import tensor
from ascend_compile.rewrite.pattern import Argument, Call, Value
from ascend_compile.rewrite.rule import rule

aten = torch.ops.aten

gate, up = Value("gate"), Value("up")
gelu = Call(aten.gelu.default, gate, Argument("approximation"))


@rule((silu(gate) | gelu) * up | gate * sigmoid(gate) * up)
def gated_activation(emit: Emit, gate: Node, up: Node, approximation: str | None) -> Node:
    activation = {None: "silu", "none": "gelu", "tanh": "gelu_tanh"}[approximation]
    require(emit.sizes.equal(tensor(gate).shape, tensor(up).shape), "the gate and its factor differ in shape")
    if both := joined_halves(emit, gate, up):
        return emit(ops.gated_activation, *emit.promoted(both), None, activation)
    return emit(ops.gated_activation, *emit.promoted(gate, up), activation)

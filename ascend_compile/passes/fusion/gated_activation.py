"""Fuse an activation with the multiplication that it gates: SwiGLU and GeGLU, from one projection or two."""

from torch.fx import Node

from ascend_compile import ops
from ascend_compile.passes.fusion.matching import joined_halves
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.formulas import gelu, sigmoid, silu
from ascend_compile.rewrite.nodes import tensor
from ascend_compile.rewrite.pattern import Argument, Value
from ascend_compile.rewrite.rule import Stage, rule

gate, up = Value("gate"), Value("up")


@rule((silu(gate) | gelu(gate, Argument("approximation"))) * up | gate * sigmoid(gate) * up, stage=Stage.FUSE)
def gated_activation(emit: Emit, gate: Node, up: Node, approximation: str | None) -> Node:
    activation = {None: "silu", "none": "gelu", "tanh": "gelu_tanh"}[approximation]
    require(emit.sizes.equal(tensor(gate).shape, tensor(up).shape), "the gate and its factor differ in shape")
    if both := joined_halves(emit, gate, up):
        return emit(ops.gated_activation, *emit.promoted(both), None, activation)
    return emit(ops.gated_activation, *emit.promoted(gate, up), activation)

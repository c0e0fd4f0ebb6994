"""Fuse the sum of the routed experts' results with its scale and with the shared experts' results."""

from torch.fx import Node

from ascend_compile import ops
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.nodes import operands, tensor
from ascend_compile.rewrite.pattern import Call, Scalar, Value
from ascend_compile.rewrite.rule import Stage, rule

_routed = Call(ops.combine_experts).named("routed")
_scaled = _routed * Scalar("scale")


@rule((_scaled | _routed) + Value("shared") | _scaled, stage=Stage.FUSE, only_for=ops.combine_experts)
def expert_combine(emit: Emit, routed: Node, shared: Node | None, scale: float = 1.0) -> Node:
    given = operands(routed)
    require(given["addend"] is None, "the sum has an addend already")
    if shared:
        require(tensor(shared).dtype == tensor(routed).dtype, "the addend has another dtype")
        require(emit.sizes.equal(tensor(shared).shape, tensor(routed).shape), "the addend broadcasts")
    return emit(ops.combine_experts, **given | {"scale": given["scale"] * scale, "addend": shared})

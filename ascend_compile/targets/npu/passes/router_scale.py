"""Scale the routed experts' results by the factor that the vendor's router has for its weights."""

import operator

from torch.fx import Node

from ascend_compile import ops
from ascend_compile.rewrite.emit import Context
from ascend_compile.rewrite.nodes import calls, operand, operands

_FACTOR = "routed_scaling_factor"


def scale_in_the_router(context: Context) -> bool:
    changed = False
    for combine in context.graph.find_nodes(op="call_function", target=ops.combine_experts.functional):
        given = operands(combine)
        if given["scale"] != 1 and (router := _router_of(given["weights"])):
            router.update_kwarg(_FACTOR, operands(router)[_FACTOR] * given["scale"])
            combine.args, combine.kwargs, changed = tuple((given | {"scale": 1.0}).values()), {}, True
    return changed


def _router_of(weights: Node) -> Node | None:
    """If it gives these weights to one reader alone."""
    if not calls(weights, operator.getitem) or str(operand(weights).target) != "npu.npu_moe_gating_top_k.default":
        return None
    readers = [user for each in operand(weights).users if each.args[1] == 0 for user in each.users]
    return operand(weights) if weights.args[1] == 0 and len(readers) == 1 else None

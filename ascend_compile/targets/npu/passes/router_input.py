"""Let the norm before a router that computes in float32 give both dtypes in one launch."""

import operator

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile.rewrite.emit import Context, Emit, Refused
from ascend_compile.rewrite.nodes import calls, is_cast, operands, tensor


def widen_in_the_norm(context: Context) -> bool:
    changed = False
    for norm in context.graph.find_nodes(op="call_function", target=ops.add_rms_norm.functional):
        casts = [user for each in norm.users if each.args[1] == 0 for user in each.users if _widens_for_a_matmul(user)]
        if casts:
            changed |= _fuse(Emit(context, norm), casts)
    return changed


def _widens_for_a_matmul(node: Node) -> bool:
    """Any other cast may join a chain."""
    is_wide = is_cast(node) and tensor(node).dtype == torch.float32
    return is_wide and all(calls(user, ops.linear.functional) for user in node.users)


def _fuse(emit: Emit, casts: list[Node]) -> bool:
    given = operands(emit.root)
    if given["weight"] is None or given["weight_offset"]:
        return False
    try:
        fused = emit(ops.add_rms_norm_cast, given["x"], given["residual"], given["weight"], given["eps"])
        for old in casts:
            emit.replace(old, emit(operator.getitem, fused, 2))
        for old in emit.root.users:
            emit.replace(old, emit(operator.getitem, fused, old.args[1]))
    except Refused:
        # The operator does not take these operands, or the program can see strides that it does not give.
        emit.abandon()
        return False
    emit.commit()
    return True

"""Let the norm before a router that computes in float32 give both dtypes in one launch."""

import operator

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile.rewrite.emit import Context, Emit, Refused
from ascend_compile.rewrite.nodes import calls, is_cast, operands, tensor
from ascend_compile.targets.limits import FLOAT16S
from ascend_compile.targets.npu import vendor


def widen_in_the_norm(context: Context) -> bool:
    changed = False
    for norm in context.graph.find_nodes(op="call_function", target=ops.add_rms_norm.functional):
        casts = [user for each in norm.users if each.args[1] == 0 for user in each.users if _widens_for_a_matmul(user)]
        if casts and _fits(context, norm):
            changed |= _fuse(Emit(context, norm), casts)
    return changed


def _widens_for_a_matmul(node: Node) -> bool:
    """Any other cast may join a chain."""
    is_wide = is_cast(node) and tensor(node).dtype == torch.float32
    return is_wide and all(calls(user, ops.linear.functional) for user in node.users)


def _fits(context: Context, norm: Node) -> bool:
    """The limits of aclnnAddRmsNormCast, in the docs of ops-nn."""
    given = operands(norm)
    if given["weight"] is None or given["weight_offset"]:
        return False
    x, residual, weight = (tensor(given[name]) for name in ("x", "residual", "weight"))
    are_alike = x.dtype == residual.dtype == weight.dtype and context.sizes.equal(x.shape, residual.shape)
    return are_alike and x.dtype in FLOAT16S and x.dim() == 2 and context.sizes.holds(x.numel() > 0)


def _fuse(emit: Emit, casts: list[Node]) -> bool:
    given = operands(emit.root)
    fused = emit(vendor.npu_add_rms_norm_cast, given["x"], given["residual"], given["weight"], given["eps"])
    try:
        for old in casts:
            emit.replace(old, emit(operator.getitem, fused, 0))
        for old in emit.root.users:
            emit.replace(old, emit(operator.getitem, fused, 3 if old.args[1] else 1))
    except Refused:
        # The program can see strides that the operator does not give.
        emit.abandon()
        return False
    emit.commit()
    return True

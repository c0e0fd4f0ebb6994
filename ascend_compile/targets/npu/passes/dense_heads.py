"""Make the copies that attention's operator needs into nodes, so that one fused launch makes them all."""

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile._torch.symbolic import is_contiguous_or_false
from ascend_compile.rewrite.emit import Context, Emit
from ascend_compile.rewrite.nodes import operand, tensor
from ascend_compile.rewrite.sizes import is_one, provably_equal
from ascend_compile.rewrite.storage import current_value
from ascend_compile.targets.lowering import Lowering
from ascend_compile.targets.npu.lowerings.attention import fused_infer_attention, is_token_major
from ascend_compile.targets.npu.lowerings.elementwise import matmuls_and_softmax
from ascend_compile.targets.target import Target

aten = torch.ops.aten

_SWAP = (0, 2, 1, 3)


def copy_heads_that_have_gaps(context: Context, target: Target) -> bool:
    """As the parts of a joint projection do."""
    changed = False
    for node in context.graph.find_nodes(op="call_function", target=ops.attention.functional):
        route = (call := ops.Call.of(node)) and target.choose(call)
        heads = [current_value(operand(node, index)) for index in range(3)]
        if isinstance(route, Lowering) and route.function is fused_infer_attention and is_token_major(*heads):
            for index in (at for at, each in enumerate(heads) if not is_contiguous_or_false(each.transpose(1, 2))):
                node.update_arg(index, _dense(Emit(context, node), operand(node, index)))
                changed = True
        elif isinstance(route, Lowering) and route.function is matmuls_and_softmax:
            for index in (at for at, each in enumerate(heads) if not _is_a_batch_of_matrices(each)):
                emit = Emit(context, node)
                node.update_arg(
                    index, emit(aten.clone.default, operand(node, index), memory_format=torch.contiguous_format)
                )
                changed = True
    return changed


def _is_a_batch_of_matrices(heads: torch.Tensor) -> bool:
    """A batched matmul takes any strides, if batch and heads make one dimension."""
    return is_one(heads.shape[0]) or provably_equal([heads.stride(0)], [heads.shape[1] * heads.stride(1)])


def _dense(emit: Emit, heads: Node) -> Node:
    by_token = emit.permute(heads, _SWAP)
    shape = tensor(by_token).shape
    # With its heads as one row, a query has the rows of a key that has fewer.
    are_adjacent = emit.sizes.holds(tensor(by_token).stride(2) == shape[3] * tensor(by_token).stride(3))
    rows = emit.reshape(by_token, (*shape[:2], shape[2] * shape[3])) if are_adjacent else by_token
    copy = emit(aten.clone.default, rows, memory_format=torch.contiguous_format)
    return emit.permute(emit.reshape(copy, shape), _SWAP)

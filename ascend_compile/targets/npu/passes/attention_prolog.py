"""What follows the rules `rope_kv_write`, `decode_attention` and `qkv_rope`."""

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile._torch.symbolic import is_contiguous_or_false
from ascend_compile.rewrite.emit import Context, Emit, erase_if_unused
from ascend_compile.rewrite.nodes import arguments, calls, fake, operand, operands, tensor
from ascend_compile.rewrite.sizes import provably_equal
from ascend_compile.rewrite.storage import current_value
from ascend_compile.targets.lowering import Lowering
from ascend_compile.targets.target import Target

aten = torch.ops.aten


def copy_unfused_heads(context: Context) -> bool:
    """Where no rule has taken `contiguous_qkv`, only the operands that are strided are copied."""
    marks = context.graph.find_nodes(op="call_function", target=ops.contiguous_qkv.functional)
    for mark in marks:
        for result in list(mark.users):
            heads = arguments(mark)[result.args[1]]
            if not is_contiguous_or_false(current_value(heads)):
                heads = Emit(context, mark)(aten.clone.default, heads, memory_format=torch.contiguous_format)
            result.replace_all_uses_with(heads)
            erase_if_unused(result)
    return bool(marks)


def look_up_angles(context: Context, target: Target) -> bool:
    """Let the kernel read each token's cos and sin from the model's table.

    vLLM compiles the parts between its attentions one by one, so each layer would launch the look-up again. Like
    vllm-ascend's kernels, ours trusts the engine's positions to lie inside the table.
    """
    changed = False
    for op in (ops.decode_attention, ops.rope_kv_write, ops.qkv_rope):
        for node in context.graph.find_nodes(op="call_function", target=op.functional):
            given, emit = operands(node), Emit(context, node)
            cos, sin = (_look_up(given[name], given["rope_style"]) for name in ("cos", "sin"))
            if given["positions"] is not None or not cos or not sin or cos[0] is not sin[0]:
                continue
            table, _, positions = arguments(cos[0])
            tables = {
                name: emit(aten.slice.Tensor, table, 1, *each[1:], 1) for name, each in (("cos", cos), ("sin", sin))
            }
            args = op.bind(**given | tables | {"positions": positions})
            route = target.choose(ops.Call(op, fake(args)))
            # An extension's lowering may know nothing of positions.
            if isinstance(route, Lowering) and route.is_built_in:
                node.args, node.kwargs, changed = args, {}, True
    context.graph.eliminate_dead_code()
    return changed


def _look_up(angles: Node, rope_style: int) -> tuple[Node, int, int] | None:
    """The look-up of a row for each token, and the columns of it that `angles` gives to both channels of each pair."""
    tokens, joined = tensor(angles).shape[0], _behind_views(angles)
    if not calls(joined, aten.stack.default if rope_style == ops.INTERLEAVED else aten.cat.default):
        return None
    (pairs, *twins), dim = arguments(joined)
    if twins != [pairs] or dim != tensor(joined).dim() - 1 or not calls(pairs, aten.slice.Tensor):
        return None
    source, dim, start, end, step = arguments(pairs)
    rows = _behind_views(source)
    if dim != tensor(source).dim() - 1 or step != 1 or not calls(rows, aten.index_select.default):
        return None
    _, dim, positions = arguments(rows)
    found = dim, *tensor(positions).shape, *tensor(rows).shape, 2 * tensor(pairs).shape[-1]
    wanted = 0, tokens, tokens, tensor(source).shape[-1], tensor(angles).shape[-1]
    return (rows, start, end) if provably_equal(found, wanted) else None


def _behind_views(node: Node) -> Node:
    """Those that keep every element, in order."""
    while calls(node, aten.reshape.default, aten.expand.default) and provably_equal(
        [tensor(node).numel()], [tensor(operand(node)).numel()]
    ):
        node = operand(node)
    return node

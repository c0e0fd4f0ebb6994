"""Undo functionalisation where it matters: write an input, such as a KV cache, where it lies.

AOTAutograd turns `cache[i] = x` into an updated copy of the cache and a final copy back. An update becomes
a write again if nothing reads the old contents afterwards.
"""

import operator
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import has_side_effect

from ascend_compile import ops
from ascend_compile._torch.aot import auto_functionalized_v2, auto_functionalized_v2_dense
from ascend_compile._torch.dynamo import is_erased
from ascend_compile._torch.operators import schema
from ascend_compile.diagnostics.report import Fallback
from ascend_compile.rewrite.emit import Context
from ascend_compile.rewrite.nodes import (
    aliases,
    arguments,
    base_of,
    calls,
    escapes,
    fake,
    is_view,
    operand,
    packet,
    tensor,
)
from ascend_compile.rewrite.sizes import inverse, provably_equal, same_layout
from ascend_compile.rewrite.storage import is_addressed

aten = torch.ops.aten

_WRITES: dict[Any, Any] = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.index_fill.int_Scalar: aten.index_fill_.int_Scalar,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
    aten.scatter_add.default: aten.scatter_add_.default,
    aten.copy.default: aten.copy_.default,
}
# Such as a counter's step. Worth undoing only where the result goes straight back.
_ARITHMETIC: dict[Any, Any] = {
    aten.add.Tensor: aten.add_.Tensor,
    aten.sub.Tensor: aten.sub_.Tensor,
    aten.mul.Tensor: aten.mul_.Tensor,
}
_VIEW_OF_SCATTER: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}
# Once it writes its operands in place, nothing uses its results.
_CUSTOM_WRITE = has_side_effect(auto_functionalized_v2_dense)


def write_inputs_last(context: Context, aliasing_outputs: Collection[int]) -> None:
    """Before any pass. Only views of the written inputs follow the final copies, so all else is functional."""
    graph, output = context.graph, context.graph.output_node()
    # Later, sharing equal values may make one operand of two.
    for node in graph.find_nodes(op="call_function", target=auto_functionalized_v2):
        node.meta["uses_of_bases"] = [_uses(node, base) for _, base, _ in _updates(node)]
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    for copy in copies:
        copy.meta["is_final_copy"] = True
        if set(copy.users) <= {output}:
            output.prepend(copy)
    # AOTAutograd rebuilds a view of an input from the strides and offset of what we return. Those of the
    # updated copy would be wrong, so the view is taken of the input itself.
    outputs, copy_of = _outputs(graph), {copy.args[1]: copy for copy in copies}
    for index in aliasing_outputs:
        views, node = [], outputs[index]
        while node not in copy_of and is_view(node):
            views.append(node)
            node = operand(node)
        if node not in copy_of:
            continue
        outputs[index] = copy_of[node]
        for view in reversed(views):
            args = (outputs[index], *view.args[1:])
            with graph.inserting_before(output), context.fake_mode:
                outputs[index] = graph.call_function(view.target, args, view.kwargs)
                outputs[index].meta.update(view.meta, val=view.target(*fake(args), **fake(view.kwargs)))
    output.args = (tuple(outputs),)


def _final_copies(graph: Graph) -> dict[Node, Node]:
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return {operand(node): node for node in copies if node.meta.get("is_final_copy")}


def reinplace(context: Context, callers_ops: Collection[str]) -> list[Fallback]:
    """Returns each update of an input that must stay a copy, with the reason.

    `callers_ops` are custom ops that keep no operand, so they may also write the graph's own values in place.
    """
    graph, fallbacks = context.graph, []
    final_copies = _final_copies(graph)
    for node in list(graph.nodes):
        if is_erased(node) or node.op != "call_function":
            continue
        if node.target in _ARITHMETIC:
            _update_counter(context, node, final_copies)
        allowed: dict[int, tuple[Node, Node | None, dict[Node, Node]]] = {}
        for index, base, result in _updates(node):
            final_copy = final_copies.get(base_of(base))
            if final_copy is None:
                if _is_one_of(node, callers_ops) and _may_overwrite(context, node, base, result):
                    allowed[index] = base, result, {}
                continue
            undone = _undone_views(base, result) if result else {}
            # A copy that the caller gets is one that the program itself makes.
            if result and any(map(escapes, (result, *undone))):
                continue
            if reason := _reason_to_copy(context, node, base, result, undone, final_copy):
                name = base_of(base).meta.get("input_name", "an input")
                fallbacks.append(Fallback(str(node.target), f"copies all of {name} to update it: {reason}"))
            else:
                allowed[index] = base, result, undone
        if allowed:
            _write(node, allowed)
    _tidy_final_copies(graph, final_copies)
    return fallbacks


def _is_one_of(node: Node, custom_ops: Collection[str]) -> bool:
    return node.target is auto_functionalized_v2 and arguments(node)[0].name() in custom_ops


def _may_overwrite(context: Context, node: Node, base: Node, result: Node | None) -> bool:
    is_own_value = base.op == "call_function" and not is_view(base)
    return is_own_value and not _reason_to_copy(context, node, base, result, {}, None)


def write_to_copies(graph: Graph) -> None:
    """Targets lower only the in-place form of an op, so each update that is left writes a copy of its operand."""
    for node in list(graph.nodes):
        op = ops.OPS.get(node.target)
        if node.target is auto_functionalized_v2 or (op and node.target is not op.in_place):
            _write(node, {})
    _tidy_final_copies(graph, _final_copies(graph))


def _update_counter(context: Context, node: Node, final_copies: dict[Node, Node]) -> None:
    base = node.args[0]
    if not isinstance(base, Node) or (final_copy := final_copies.get(base)) is None or final_copy.args[1] is not node:
        return
    same_kind = tensor(node).dtype == tensor(base).dtype and provably_equal(tensor(node).shape, tensor(base).shape)
    if same_kind and not escapes(node) and not _reason_to_copy(context, node, base, node, {}, final_copy):
        node.replace_all_uses_with(base)
        node.target = _ARITHMETIC[node.target]


def _outputs(graph: Graph) -> list[Any]:
    return list(arguments(graph.output_node())[0])


def _updates(node: Node) -> Iterator[tuple[int, Node, Node | None]]:
    """For each tensor that the node returns an updated copy of: its place, the tensor, and the copy if used."""
    items = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    if node.target in _WRITES or node.target in _VIEW_OF_SCATTER:
        yield 0, operand(node), node
    elif op := ops.OPS.get(node.target):
        for item, index in enumerate(op.written, op.result_count):
            yield index, arguments(node)[index], items.get(item)
    elif node.target is auto_functionalized_v2:
        first = max(1, len(schema(arguments(node)[0]).returns))
        bases: Any = node.kwargs.get("_all_bases", ())
        yield from ((index, base, items.get(first + index)) for index, base in enumerate(bases) if base)


def _undone_views(view: Node, updated: Node) -> dict[Node, Node]:
    """The nodes that carry an updated view back into what it is a view of, each with that tensor."""
    undone = {}
    while is_view(view) and (back := next((user for user in updated.users if _undoes(user, updated, view)), None)):
        updated, view = back, operand(view)
        undone[back] = view
    return undone


def _undoes(node: Node, updated: Node, view: Node) -> bool:
    parent = operand(view)
    if _VIEW_OF_SCATTER.get(node.target) is view.target:
        base, source, dim, *place = arguments(node)
        if base is not parent or source is not updated or dim % tensor(base).dim() != view.args[1]:
            return False
        with tensor(base).fake_mode:  # type: ignore[attr-defined]
            region = view.target(tensor(base), dim, *place) if not node.all_input_nodes[2:] else None
        wanted = tensor(view)
        return region is not None and provably_equal(_geometry(region), _geometry(wanted))
    if calls(node, aten.reshape.default) and calls(view, aten.reshape.default):
        return provably_equal(tensor(node).shape, tensor(parent).shape)
    if calls(node, aten.permute.default) and calls(view, aten.permute.default):
        return list(arguments(node)[1]) == inverse(arguments(view)[1])
    return False


def _geometry(value: torch.Tensor) -> tuple[Any, ...]:
    return (*value.shape, *value.stride(), value.storage_offset())


def _reason_to_copy(
    context: Context, node: Node, base: Node, result: Node | None, undone: dict[Node, Node], final_copy: Node | None
) -> str | None:
    memory = base_of(base)
    if _uses(node, base) > 1 and not _was_given_twice(node):
        return "the new values come from the same tensor"
    if _may_overlap_itself(base):
        return "its elements overlap"
    for alias in aliases(memory):
        for user in alias.users:
            if user > node and user not in undone and not (user is final_copy and alias is not user.args[1]):
                return "its old contents are read after the write"
    for copy, original in {**undone, **({result: base} if result else {})}.items():
        only_carried = set(copy.users) <= undone.keys()
        if not (only_carried or same_layout(tensor(copy), tensor(original)) or context.layout_is_free(copy)):
            return "a later op depends on the copy's strides"
        if original is not memory and is_addressed(copy):
            return "a later op depends on the copy's storage offset"
    return None


def _uses(node: Node, value: Node) -> int:
    """How many of the node's operands lie in this value's memory."""
    operands: list[Node] = []
    torch.fx.map_arg((node.args, node.kwargs), operands.append)
    return sum(base_of(each) is base_of(value) for each in operands)


def _was_given_twice(node: Node) -> bool:
    """Whether the program itself let a custom op read what it writes, as vLLM does with its block of experts."""
    return node.meta.get("uses_of_bases") == [_uses(node, base) for _, base, _ in _updates(node)]


def _may_overlap_itself(view: Node) -> bool:
    if any(stride == 0 for stride in tensor(view).stride() if isinstance(stride, int)):
        return True
    while is_view(view) and packet(view) not in (aten.as_strided, aten.unfold):
        view = operand(view)
    return is_view(view)


def _write(node: Node, allowed: dict[int, tuple[Node, Node | None, dict[Node, Node]]]) -> None:
    graph = node.graph
    for base, result, undone in allowed.values():
        for copy, original in reversed([*([(result, base)] if result else []), *undone.items()]):
            copy.replace_all_uses_with(original)
            if copy is not node:
                graph.erase_node(copy)
    if node.target is auto_functionalized_v2:
        copied = tuple(index for index, _, _ in _updates(node) if index not in allowed)
        node.target, node.args = _CUSTOM_WRITE, (*node.args, copied)
    elif (op := ops.OPS.get(node.target)) and op.writes:
        _call_in_place(node, op, allowed.keys())
    elif node.target in _WRITES:
        node.target = _WRITES[node.target]
    else:
        base, source, *place = arguments(node)
        region = _add_before(node, _VIEW_OF_SCATTER[node.target], base, *place, like=source)
        node.target, node.args, node.kwargs = aten.copy_.default, (region, source), {}


def _call_in_place(node: Node, op: ops.Op, allowed: Collection[int]) -> None:
    node.args, node.kwargs = tuple(arguments(node)), {}
    for index, base, result in list(_updates(node)):
        if index not in allowed:
            copy = _add_before(node, aten.clone.default, base, like=result or base)
            node.update_arg(index, copy)
            if result:
                result.replace_all_uses_with(copy)
                node.graph.erase_node(result)
    results = node.meta["val"][: op.result_count]
    node.target, node.meta["val"] = op.in_place, results[0] if op.result_count == 1 else results or None
    for item in list(node.users) if op.result_count == 1 else ():
        item.replace_all_uses_with(node)
        node.graph.erase_node(item)


def _add_before(node: Node, target: Any, *args: Any, like: Node) -> Node:
    with node.graph.inserting_before(node):
        added = node.graph.call_function(target, args)
    added.meta["val"] = like.meta["val"]
    return added


def _tidy_final_copies(graph: Graph, final_copies: dict[Node, Node]) -> None:
    """Drop those that are now idle. One that reads a written input takes its values before any is overwritten."""
    first_copy = min(final_copies.values(), default=graph.output_node())
    for destination, copy in final_copies.items():
        source = operand(copy, 1)
        if source is not destination and base_of(source) in final_copies:
            copy.update_arg(1, _add_before(first_copy, aten.clone.default, source, like=source))
    for destination, copy in final_copies.items():
        if copy.args[1] is destination:
            copy.replace_all_uses_with(destination)
            graph.erase_node(copy)

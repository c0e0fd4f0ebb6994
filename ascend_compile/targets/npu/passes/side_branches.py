"""Run each branch that is marked as independent on a second stream, until its result is needed."""

from collections.abc import Collection
from typing import Any

from torch.fx import Node

from ascend_compile._torch.aot import auto_functionalized_v2_dense
from ascend_compile.rewrite.emit import Context
from ascend_compile.rewrite.nodes import base_of, is_tensor, launches_kernel, nodes_between, operand, written_operands
from ascend_compile.targets.npu.runtime import derived, side_stream


def overlap_branches(context: Context) -> bool:
    marks = context.graph.find_nodes(op="call_function", target=side_stream.independent)
    for mark in marks:
        branch, result = _needed_only_by(mark), operand(mark)
        launches = sorted(filter(_launches, branch))
        # A branch whose launches do not follow each other stays on the main stream.
        if launches and all(each in branch for each in nodes_between(launches[0], mark) if _launches(each)):
            given = sorted({each for node in branch for each in node.all_input_nodes if is_tensor(each)} - branch)
            _call_before(launches[0], side_stream.enter)
            _call_before(mark, side_stream.leave)
            _call_before(_first_to_wait(mark, given), side_stream.wait, given)
        mark.replace_all_uses_with(result)
        context.graph.erase_node(mark)
    return bool(marks)


def _launches(node: Node) -> bool:
    return launches_kernel(node) and node.target is not derived.derive


def _needed_only_by(mark: Node) -> set[Node]:
    branch, pending = {mark}, [mark]
    while pending:
        for node in pending.pop().all_input_nodes:
            if node not in branch and node.op == "call_function" and branch.issuperset(node.users):
                branch.add(node)
                pending.append(node)
    return branch - {mark}


def _first_to_wait(mark: Node, given: Collection[Node]) -> Node:
    """The first that uses the branch's result or overwrites one of its operands."""
    memory, node = set(map(base_of, given)), mark.next
    while node.op != "output" and mark not in node.all_input_nodes:
        written: Any = node.kwargs["_all_bases"] if node.target is auto_functionalized_v2_dense else None
        if not memory.isdisjoint(map(base_of, written or written_operands(node))):
            return node
        node = node.next
    called = node.args[0] if node.target is auto_functionalized_v2_dense else node.target
    return node.next if called in side_stream.WAIT_BY_THEMSELVES else node


def _call_before(node: Node, target: Any, *args: Any) -> None:
    with node.graph.inserting_before(node):
        node.graph.call_function(target, args).meta["val"] = None

"""Move what a target cannot capture, and what it need compute only once, in front of the graph."""

from collections.abc import Collection, Sequence
from typing import Any, cast

from torch.fx import Graph, GraphModule, Node, map_arg

from ascend_compile._torch.operators import OpOverload
from ascend_compile.rewrite.emit import erase_if_unused
from ascend_compile.rewrite.nodes import base_of, is_tensor, written_operands
from ascend_compile.runtime.prologue import Hoisted


def hoist(graph: Graph, derivations: Collection[Any], uncapturable: Collection[Any], others: Sequence[Node]) -> Hoisted:
    """Calls of `uncapturable` operators move only if they depend on nothing but inputs that are not written."""
    derived = [node for node in graph.nodes if node.target in derivations]
    written = {base_of(each) for node in graph.nodes for each in written_operands(node)}
    movable = [node for node in graph.nodes if node.target in uncapturable and _reads_only_inputs(node, written)]
    each_step = [*movable, *others]
    nodes = [*derived, *each_step]
    if not nodes:
        return Hoisted()
    prologue = Graph()
    copies = {node: prologue.node_copy(node) for node in graph.find_nodes(op="placeholder")}
    last_input = list(copies)[-1]

    def copy(node: Node) -> Node:
        if node not in copies:
            copies[node] = prologue.node_copy(node, copy)
        return copies[node]

    results = [(node.target, node.args) if isinstance(node.target, OpOverload) else node for node in nodes]
    prologue.output(map_arg(cast(Any, results), copy))
    for node in nodes:
        with graph.inserting_after(last_input):
            last_input = graph.placeholder(f"{node.name}_input")
        node.replace_all_uses_with(last_input, propagate_meta=True)
        erase_if_unused(node)
    return Hoisted(GraphModule({}, prologue), derived, each_step)


def _reads_only_inputs(node: Node, written: Collection[Node]) -> bool:
    return all(each.op == "placeholder" and each not in written for each in node.all_input_nodes if is_tensor(each))

"""Move what a target cannot capture in front of the graph. Its results become the graph's last inputs."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from ascend_compile._torch import OpOverload
from ascend_compile.rewrite.emit import erase_if_unused
from ascend_compile.rewrite.nodes import is_tensor

Prepare = Callable[[OpOverload, Sequence[Any]], Tensor]
"""Makes one of the prologue's calls, or knows its result already."""


def call_now(op: OpOverload, args: Sequence[Any]) -> Tensor:
    result: Tensor = op(*args)
    return result


def can_hoist(node: Node, written: Collection[Node]) -> bool:
    return all(each.op == "placeholder" and each not in written for each in node.all_input_nodes if is_tensor(each))


def hoist(graph: Graph, nodes: Sequence[Node]) -> GraphModule | None:
    """The prologue, a module of the graph's inputs. It returns each op as (op, arguments), and computes the rest."""
    if not nodes:
        return None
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
    return GraphModule({}, prologue)


def with_prologue(run: Callable[..., Any], prologue: GraphModule, prepare: Prepare) -> Callable[..., Any]:
    def run_after_prologue(*args: Any) -> Any:
        return run(*args, *(prepare(*each) if isinstance(each, tuple) else each for each in prologue.forward(*args)))

    return run_after_prologue

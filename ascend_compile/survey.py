"""Find what keeps a graph from being compiled, or captured."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ascend_compile._torch import HigherOrderOperator, OpOverload, auto_functionalized_v2_dense, tree_leaves
from ascend_compile.ops import OPS
from ascend_compile.report import Report
from ascend_compile.rewrite.emit import Context
from ascend_compile.rewrite.nodes import example, fake, is_aten, is_tensor, packet
from ascend_compile.runtime.replay import Inputs
from ascend_compile.runtime.target import Target

aten = torch.ops.aten

_UNCAPTURED = ", so the graph runs uncaptured"
# These address an operand's whole storage, which a copy of the operand would lack.
_ADDRESS_STORAGE = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter)


def records_gradients(module: GraphModule) -> bool:
    """Of Dynamo's graph."""
    nodes = [node for node in module.graph.nodes if node.op != "placeholder" or torch.is_grad_enabled()]
    values = tree_leaves(example(nodes))
    return any(isinstance(value, Tensor) and value.grad_fn is not None for value in values)


def can_capture(context: Context, target: Target, report: Report, *, by_us: bool) -> bool:
    """Of a lowered graph. Also reports the ops that we know nothing of, and counts host updates."""
    obstacles = []
    for node in context.graph.nodes:
        op = node.args[0] if node.target is auto_functionalized_v2_dense else node.target
        if reason := _obstacle(node, op, context, target):
            obstacles.append((str(op), reason))
            report.host_updates += target.needs_host(node) and target.options.graph_mode != "eager"
        elif (
            isinstance(op, OpOverload)
            and not is_aten(node)
            and op not in OPS
            and not _is_collective(op)
            and not target.knows(op)
        ):
            if op.name() not in target.expected_ops:
                report.fall_back(str(op), "is unknown to us, and runs its own implementation")
            if not target.replays_python:
                obstacles.append((str(op), "may do more than launch kernels"))
    tensors = _tensors(list(context.graph.nodes))
    if len({each.device for each in tensors}) > 1 and not obstacles:
        obstacles.append(("the whole graph", "has tensors on the host, which a replay would not read again"))
    if any(each.layout != torch.strided or each.is_nested or each.is_quantized for each in tensors):
        obstacles.append(("the whole graph", "has sparse, nested or quantised tensors"))
    inputs, outputs = _tensors(context.graph.find_nodes(op="placeholder")), _tensors(context.graph.output_node().args)
    if any(each.is_conj() or each.is_neg() for each in (*inputs, *outputs)):
        obstacles.append(("the whole graph", "takes or gives a lazily conjugated tensor"))
    for op, reason in obstacles if by_us else ():
        report.fall_back(op, reason + _UNCAPTURED)
    return not obstacles


def _is_collective(op: OpOverload) -> bool:
    return "c10d" in op.namespace


def _tensors(nodes: Any) -> list[Tensor]:
    return [each for each in tree_leaves(fake(nodes)) if isinstance(each, Tensor)]


def _obstacle(node: Node, op: object, context: Context, target: Target) -> str | None:
    if isinstance(op, HigherOrderOperator):
        return "has control flow or effects"
    if target.needs_host(node):
        return "takes lengths from the host"
    if op in target.outside_graph:
        return "depends on what the graph computes"
    depends_on_data = context.sizes.depends_on_data
    if isinstance(op, OpOverload) and depends_on_data(node) and not any(map(depends_on_data, node.all_input_nodes)):
        return "gives a shape or a number that depends on data"
    return None


def input_roles(graph: Graph, fixed: set[int], prepared: int) -> Inputs:
    """The last `prepared` inputs come from the prologue, and may have any shape."""
    placeholders, output = graph.find_nodes(op="placeholder"), graph.output_node()
    values = fake(placeholders)
    numbers = {node: index for index, node in enumerate(placeholders) if not is_tensor(node)}
    tensors = [index for index, value in enumerate(values) if isinstance(value, Tensor)]
    if any(packet(node) in _ADDRESS_STORAGE for node in graph.nodes):
        fixed = set(tensors)

    def varies(index: int) -> bool:
        geometry = (*values[index].shape, *values[index].stride())
        return index >= len(values) - prepared or not all(isinstance(size, int) for size in geometry)

    return Inputs(
        scalars=tuple(index for node, index in numbers.items() if set(node.users) - {output}),
        returned={place: numbers[each] for place, each in enumerate(tree_leaves(output.args)) if each in numbers},
        fixed=tuple(index for index in tensors if index in fixed),
        movable=tuple(index for index in tensors if index not in fixed),
        resizable=tuple(filter(varies, tensors)),
    )

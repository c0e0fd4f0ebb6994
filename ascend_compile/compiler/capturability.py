"""Find what keeps a graph from being compiled, or captured."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ascend_compile._torch.aot import auto_functionalized_v2_dense, view_offsets
from ascend_compile._torch.dynamo import is_weight
from ascend_compile._torch.operators import HigherOrderOperator, OpOverload, is_triton_launch
from ascend_compile._torch.symbolic import statically_known_true
from ascend_compile._torch.tensors import is_plain, tree_leaves
from ascend_compile.compiler.request import Request
from ascend_compile.diagnostics.costs import rough_totals
from ascend_compile.diagnostics.report import Fallback
from ascend_compile.ops import OPS, Call
from ascend_compile.ops.library import is_extension
from ascend_compile.rewrite.emit import Context
from ascend_compile.rewrite.nodes import (
    arguments,
    base_of,
    escapes,
    example,
    fake,
    is_aten,
    is_tensor,
    operand,
    source_line,
    tensor,
)
from ascend_compile.rewrite.storage import (
    addresses_storage,
    is_foreign,
    placement_shows,
    storage_is_inherited,
    storage_origin,
)
from ascend_compile.runtime.guard import InputGuard
from ascend_compile.runtime.replay import Inputs
from ascend_compile.targets.target import Target

_UNCAPTURED = "{}, so the graph runs uncaptured"
# What can be copied in the time that a replay saves: on any call, and on each launch. Beyond that a step that moves
# much memory may spend a share of it, which reusing the pool's warm pages wins back.
_COPY_BUDGET_BYTES = 1 << 20
_COPY_BUDGET_BYTES_PER_LAUNCH = 1 << 16
_COPY_BUDGET_SHARE = 0.1


def records_gradients(module: GraphModule) -> bool:
    """Of Dynamo's graph."""
    nodes = [node for node in module.graph.nodes if node.op != "placeholder" or torch.is_grad_enabled()]
    values = tree_leaves(example(nodes))
    return any(isinstance(value, Tensor) and value.grad_fn is not None for value in values)


@dataclass(frozen=True)
class Survey:
    can_capture: bool
    host_updates: int
    fallbacks: list[Fallback]


def survey(context: Context, request: Request) -> Survey:
    """Of a lowered graph. Its fallbacks also name the operators that we know nothing of."""
    target, unknown, uncapturable, host_updates = request.target, [], [], 0
    for node in context.graph.nodes:
        op = node.args[0] if node.target is auto_functionalized_v2_dense else node.target
        if is_triton_launch(op):
            unknown.append(Fallback("a Triton kernel", f"is launched as it is ({source_line(node)})"))
        elif reason := _capture_refusal(node, op, context, target):
            uncapturable.append((_label(node, op), reason))
            host_updates += target.needs_host(node) and target.options.graph_mode != "eager"
        elif isinstance(op, OpOverload) and not _is_known(node, op, target):
            if op.name() not in request.expected_ops:
                unknown.append(Fallback(str(op), "is unknown to us, and runs its own implementation"))
            if not target.replays_python:
                uncapturable.append((str(op), "may do more than launch kernels"))
    tensors = _tensors(list(context.graph.nodes))
    if len(devices := {each.device for each in tensors}) > 1 and not uncapturable:
        is_on_host = torch.device("cpu") in devices
        place = "on the host, which a replay would not read again" if is_on_host else "on several cards"
        uncapturable.append(("the whole graph", f"has tensors {place}"))
    if any(each.layout != torch.strided or each.is_nested or each.is_quantized for each in tensors):
        uncapturable.append(("the whole graph", "has sparse, nested or quantised tensors"))
    inputs, outputs = _tensors(context.graph.find_nodes(op="placeholder")), _tensors(context.graph.output_node().args)
    if any(each.is_conj() or each.is_neg() for each in (*inputs, *outputs)):
        uncapturable.append(("the whole graph", "takes or gives a lazily conjugated tensor"))
    uncaptured = [Fallback(op, _UNCAPTURED.format(reason)) for op, reason in uncapturable if request.captures]
    return Survey(not uncapturable, host_updates, unknown + uncaptured)


def _is_known(node: Node, op: OpOverload, target: Target) -> bool:
    if is_extension(op):
        return "lowering" in node.meta
    return is_aten(node) or op in OPS or _is_collective(op) or target.knows(op)


def _label(node: Node, op: object) -> str:
    return node.meta["lowering"].name if is_extension(op) and "lowering" in node.meta else str(op)


def _is_collective(op: OpOverload) -> bool:
    return "c10d" in op.namespace


def _tensors(nodes: Any) -> list[Tensor]:
    return [each for each in tree_leaves(fake(nodes)) if isinstance(each, Tensor)]


def _capture_refusal(node: Node, op: object, context: Context, target: Target) -> str | None:
    if isinstance(op, HigherOrderOperator):
        return "has control flow or effects"
    if target.needs_host(node):
        return "takes lengths from the host"
    if op in target.outside_graph:
        return "depends on what the graph computes"
    if is_extension(op) and (lowering := node.meta.get("lowering")):
        return target.capture_refusal(lowering, Call(lowering.op, tuple(fake(arguments(node)))))
    depends_on_data = context.sizes.depends_on_data
    if isinstance(op, OpOverload) and depends_on_data(node) and not any(map(depends_on_data, node.all_input_nodes)):
        return "gives a shape or a number that depends on data"
    return None


def input_guard(graph: Graph, written: Collection[int]) -> InputGuard | None:
    """Of the functional graph, before any pass. None if it writes no input, and so holds wherever they lie."""
    if not written:
        return None
    placeholders = graph.find_nodes(op="placeholder")
    # Meta and empty inputs share nothing. An empty one may stand for an effect's token, which is no tensor at run time.
    dense = {
        node: index
        for index, node in enumerate(placeholders)
        if is_plain(fake(node))
        and tensor(node).device.type != "meta"
        and not statically_known_true(tensor(node).numel() == 0)
    }
    addressing = [node for node in graph.nodes if addresses_storage(node)]
    by_offset = {storage_origin(each) for node in addressing if view_offsets(node) for each in _tensor_operands(node)}
    offsets = {dense[node]: tensor(node).storage_offset() for node in by_offset if node in dense}
    as_strided = {storage_origin(operand(node)) for node in addressing if not view_offsets(node)}
    whole = [index for node, index in dense.items() if index in written and _is_or_feeds(node, as_strided)]
    return InputGuard(
        names={index: node.meta.get("input_name", f"number {index}") for node, index in dense.items()},
        written=frozenset(written),
        offsets={index: offset for index, offset in offsets.items() if isinstance(offset, int)},
        whole=frozenset(whole),
    )


def _is_or_feeds(written_input: Node, values: Collection[Node]) -> bool:
    """Whether any of the values may be the input, or an updated copy of it. Such a copy has as many bytes."""
    return any(
        each is written_input
        or (each.op != "placeholder" and not statically_known_true(_nbytes(each) != _nbytes(written_input)))
        for each in values
    )


def _nbytes(node: Node) -> Any:
    return tensor(node).numel() * tensor(node).element_size()


def _tensor_operands(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if is_tensor(each)]


def input_roles(
    graph: Graph, target: Target, static: Collection[int], written: Collection[int], prepared: int
) -> Inputs:
    """The last `prepared` inputs come from the prologue, and may have any shape."""
    placeholders, output = graph.find_nodes(op="placeholder"), graph.output_node()
    values = fake(placeholders)
    numbers = {node: index for index, node in enumerate(placeholders) if not is_tensor(node)}
    tensors = [index for index, value in enumerate(values) if isinstance(value, Tensor)]
    addressed = {
        storage_origin(each) for node in graph.nodes if addresses_storage(node) for each in _tensor_operands(node)
    }
    foreign = [node for node in graph.nodes if is_foreign(node.target) and target.replays_python]
    exposed = {base_of(each) for node in foreign for each in _tensor_operands(node)}
    constant = [index for index in tensors if index in static and index not in written]
    weights = [index for index in constant if is_weight(placeholders[index])] or constant
    kept = {*static, *written, *(index for index in tensors if placeholders[index] in addressed)}
    others = sorted(set(tensors).difference(weights))
    totals = rough_totals(graph)

    def shows_strides(index: int) -> bool:
        node = placeholders[index]
        return escapes(node) or placement_shows(node) or storage_is_inherited(node)

    def varies(index: int) -> bool:
        geometry = (*values[index].shape, *values[index].stride())
        return index >= len(values) - prepared or not all(isinstance(size, int) for size in geometry)

    return Inputs(
        scalars=tuple(index for node, index in numbers.items() if set(node.users) - {output}),
        returned={place: numbers[each] for place, each in enumerate(tree_leaves(output.args)) if each in numbers},
        weights=tuple(weights),
        resident=tuple(index for index in others if index in kept),
        transient=tuple(index for index in others if index not in kept),
        written=frozenset(written),
        resizable=tuple(filter(varies, tensors)),
        addressed=tuple(index for index in tensors if placeholders[index] in addressed),
        exposed=frozenset(index for index in tensors if placeholders[index] in exposed),
        strided=frozenset(index for index in others if index in written or shows_strides(index)),
        copy_budget=_COPY_BUDGET_BYTES
        + _COPY_BUDGET_BYTES_PER_LAUNCH * totals.launches
        + int(_COPY_BUDGET_SHARE * totals.bytes_moved),
    )

"""Keep integer arguments that are only values, such as a position, out of what a captured graph freezes."""

from typing import Any

import sympy
import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node

from ascend_compile._torch.symbolic import free_symbols
from ascend_compile._torch.tensors import tree_leaves
from ascend_compile.rewrite.emit import Context, Emit
from ascend_compile.rewrite.nodes import arguments, calls, fake, is_tensor, packet, tensor

aten = torch.ops.aten

_ARITHMETIC = (aten.add, aten.sub, aten.mul, aten.remainder, aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)


def integer(value: int, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=torch.int64, device=device)


def read_from_tensors(context: Context) -> None:
    """Of a lowered graph. Only int64 arithmetic is changed, where a tensor and a number promote alike."""
    if not (symbols := _value_symbols(context.graph)):
        return
    for node in list(context.graph.nodes):
        args, emit = arguments(node), Emit(context, node)
        if packet(node) in _ARITHMETIC and _is_int64(args[0]) and _is_made_of(symbols, args[1]):
            node.target = packet(node).Tensor
            node.update_arg(1, emit(integer, args[1], tensor(node).device))
        elif calls(node, aten.scalar_tensor.default, aten.full.default, aten.arange.start, aten.arange.start_step):
            value = args[packet(node) is aten.full]
            if not _is_int64(node) or not _is_made_of(symbols, value) or context.sizes.depends_on_data(node):
                continue
            if offsets := _offsets(emit, node):
                emit.replace(node, emit(aten.add.Tensor, offsets, emit(integer, value, tensor(node).device)))
                emit.commit()


def computed_on_the_host(graph: Graph) -> list[Node]:
    """Once sizes are nodes again: the tensors made of such integers, and the results computed from them."""
    symbols = _value_symbols(graph)
    results = [node for node in graph.output_node().all_input_nodes if node.op == "call_function"]
    numbers = [node for node in results if symbols and _is_made_of(symbols, fake(node))]
    return [*graph.find_nodes(op="call_function", target=integer), *numbers]


def _value_symbols(graph: Graph) -> set[sympy.Symbol]:
    """The integer arguments on which no shape, stride or offset depends."""
    integers = [each for each in fake(graph.find_nodes(op="placeholder")) if isinstance(each, SymInt)]
    if not integers:
        return set()
    tensors = [each for each in tree_leaves(fake(list(graph.nodes))) if isinstance(each, Tensor)]
    return set(free_symbols(integers)) - set(free_symbols(tensors))


def _is_made_of(symbols: set[sympy.Symbol], value: Any) -> bool:
    return isinstance(value, SymInt) and set(free_symbols(value)) <= symbols


def _is_int64(node: Any) -> bool:
    return is_tensor(node) and tensor(node).dtype == torch.int64


def _offsets(emit: Emit, node: Node) -> Node | None:
    """What the factory would make if its value, or its start, were 0."""
    result = tensor(node)
    like = {"dtype": torch.int64, "device": result.device}
    if packet(node) is not aten.arange:
        return emit(aten.zeros.default, list(result.shape), **like)
    step = arguments(node)[2] if node.target is aten.arange.start_step else 1
    return emit(aten.arange.start_step, 0, result.shape[0] * step, step, **like) if isinstance(step, int) else None

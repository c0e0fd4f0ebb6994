"""Symbolic sizes. While passes run they are plain values in a node's arguments, not nodes of their own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from ascend_compile._torch.symbolic import expression_of, free_symbols, guard_or_false, hint_of, statically_known_true
from ascend_compile._torch.tensors import tree_leaves


class Sizes:
    """Decides conditions on one graph's sizes."""

    def __init__(self, graph: Graph, *, guarded: bool) -> None:
        """`guarded` says that the caller checks Dynamo's guards. vLLM drops them, so there only proofs count."""
        self.guarded = guarded
        sizes = [
            size
            for node in graph.find_nodes(op="placeholder")
            for value in [node.meta.get("val")]
            for size in (value.shape if isinstance(value, Tensor) else [value])
        ]
        self._sizes = [size for size in sizes if isinstance(size, SymInt)]
        self._given = {expression_of(size) for size in self._sizes}

    def varying(self) -> int:
        """How many of the inputs' sizes vary. A guard that pins one down lowers this."""
        return sum(not expression_of(size).is_number for size in self._sizes)

    def holds(self, condition: Any) -> bool:
        return guard_or_false(condition) if self.guarded else statically_known_true(condition)

    def equal(self, first: Sequence[Any], second: Sequence[Any]) -> bool:
        return len(first) == len(second) and all(self.holds(a == b) for a, b in zip(first, second, strict=True))

    def broadcasts(self, shape: Sequence[Any], target: Sequence[Any]) -> bool:
        pairs = zip(reversed(shape), reversed(target), strict=False)
        return len(shape) <= len(target) and all(is_one(size) or self.holds(size == wanted) for size, wanted in pairs)

    def depends_on_data(self, node: Node) -> bool:
        """Whether the node's value or shape is known only once the graph runs."""
        symbolic = (Tensor, SymInt, torch.SymFloat, torch.SymBool)
        values = [value for value in tree_leaves(node.meta.get("val")) if isinstance(value, symbolic)]
        sizes = [size for value in values for size in (value.shape if isinstance(value, Tensor) else [value])]
        varying = [size for size in sizes if not isinstance(size, int)]
        return bool(varying) and any(symbol not in self._given for symbol in free_symbols(varying))

    def inline(self, graph: Graph) -> None:
        known = {
            node: plain(node.meta["val"])
            for node in graph.nodes
            if isinstance(node.meta.get("val"), SymInt) and not self.depends_on_data(node)
        }
        for user in {user for node in known for user in node.users}:
            user.args, user.kwargs = torch.fx.map_arg((user.args, user.kwargs), lambda node: known.get(node, node))
        graph.eliminate_dead_code()


def materialise(graph: Graph) -> None:
    """Compute each symbolic size from the inputs again, so that the graph can run."""
    found: dict[Any, SymInt] = {}
    users = []
    for node in graph.nodes:
        sizes = [each for each in tree_leaves((node.args, node.kwargs)) if isinstance(each, SymInt)]
        found.update((expression_of(size), size) for size in sizes)
        users += [node] if sizes else []
    if not users:
        return
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        nodes = dict(zip(found, graph.materialize_symints(list(found.values())), strict=True))
    for user in users:
        user.args, user.kwargs = map_aggregate(
            (user.args, user.kwargs), lambda each: nodes[expression_of(each)] if isinstance(each, SymInt) else each
        )


def plain(size: Any) -> Any:
    """An int where a symbolic size has turned out constant."""
    return int(expression_of(size)) if isinstance(size, SymInt) and expression_of(size).is_number else size


def is_one(size: Any) -> bool:
    return statically_known_true(size == 1)


def provably_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in zip(first, second, strict=True))


def same_layout(first: Tensor, second: Tensor, holds: Callable[[Any], bool] = statically_known_true) -> bool:
    """Whether two tensors of one shape have the same strides wherever a stride matters."""
    strides = zip(first.shape, first.stride(), second.stride(), strict=True)
    return all(is_one(size) or holds(a == b) for size, a, b in strides)


def memory_order(value: Tensor) -> list[int]:
    """The dimensions from outermost to innermost."""
    hints = [hint_of(stride) or 0 if isinstance(stride, SymInt) else stride for stride in value.stride()]
    return sorted(range(value.dim()), key=lambda dim: -hints[dim])


def inverse(permutation: Sequence[int]) -> list[int]:
    return sorted(range(len(permutation)), key=permutation.__getitem__)

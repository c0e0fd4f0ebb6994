"""Catch a pass that has broken the graph, before it can give wrong numbers."""

from torch import Tensor
from torch.fx import Graph, Node

from ascend_compile._torch import tree_leaves
from ascend_compile.rewrite.nodes import fake
from ascend_compile.rewrite.sizes import provably_equal


class Verifier:
    """Remembers what a graph returns."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._outputs = self._current_outputs()

    def _current_outputs(self) -> list[Tensor]:
        return [each for each in tree_leaves(fake(self._graph.output_node().args)) if isinstance(each, Tensor)]

    def check(self, stage: str) -> None:
        defined: set[Node] = set()
        for node in self._graph.nodes:
            if not defined.issuperset(node.all_input_nodes):
                raise AssertionError(f"After {stage}, {node.name} uses a value before it exists")
            defined.add(node)
        for before, after in zip(self._outputs, self._current_outputs(), strict=True):
            if before.dtype != after.dtype or not provably_equal(before.shape, after.shape):
                raise AssertionError(f"After {stage}, an output is {after!r} and was {before!r}")

"""Catch a pass that has broken the graph, before it can give wrong numbers."""

from torch import Tensor
from torch.fx import Graph, Node, map_arg

from ascend_compile._torch.tensors import tree_leaves
from ascend_compile.rewrite.sizes import Sizes, provably_equal


class FixedSizeError(AssertionError):
    """A pass has assumed the value of a size that may vary."""


class Verifier:
    """Remembers what a graph returns, and which of its sizes vary."""

    def __init__(self, graph: Graph, *, guarded: bool) -> None:
        self._graph, self._sizes = graph, Sizes(graph, guarded=guarded)
        self._varying = self._sizes.varying()
        self._outputs = self._current_outputs()

    def _current_outputs(self) -> list[Tensor]:
        # Dynamo's graph and the functional one keep their fake values under different keys.
        values = map_arg(
            self._graph.output_node().args, lambda node: node.meta.get("val", node.meta.get("example_value"))
        )
        return [each for each in tree_leaves(values) if isinstance(each, Tensor)]

    def check(self, name: str) -> None:
        if not self._sizes.guarded and self._sizes.varying() < self._varying:
            raise FixedSizeError(
                f"The pass {name} has fixed a size that its caller lets vary, and no guard would notice"
            )
        defined: set[Node] = set()
        for node in self._graph.nodes:
            if not defined.issuperset(node.all_input_nodes):
                raise AssertionError(f"After the pass {name}, {node.name} uses a value before it exists")
            defined.add(node)
        for before, after in zip(self._outputs, self._current_outputs(), strict=True):
            if before.dtype != after.dtype or not provably_equal(before.shape, after.shape):
                raise AssertionError(f"After the pass {name}, an output is {after!r} and was {before!r}")

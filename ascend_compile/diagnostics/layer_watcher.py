"""Keep one layer of a graph as each pass leaves it, for the report's page."""

from torch import Tensor
from torch.fx import Graph, Node

from ascend_compile._torch.tensors import tree_leaves
from ascend_compile.diagnostics.drawing import Launch, Step
from ascend_compile.rewrite.nodes import base_of, fake, launches_kernel, layer_of, within_model, written_operands

_MOST_LAUNCHES = 300


class LayerWatcher:
    """Watches the last layer, since a model's first ones are often simpler; or the whole graph, if it has none."""

    def __init__(self, graph: Graph, steps: list[Step]) -> None:
        self._graph, self._steps = graph, steps
        layers = [layer for node in graph.nodes if launches_kernel(node) and (layer := layer_of(node))]
        self._layer = max(reversed(dict.fromkeys(layers)), key=lambda layer: layers.count(layer) > 3, default=None)
        self._last = self._launches()

    def __call__(self, change: str) -> None:
        now = self._launches()
        if [(each.op, each.shape) for each in now] != [(each.op, each.shape) for each in self._last]:
            self._steps.append(Step(within_model(self._layer or "the whole graph"), change, self._last, now))
            self._last = now

    def _launches(self) -> list[Launch]:
        launches: list[Launch] = []
        sources: dict[Node, set[str]] = {}
        writers: dict[Node, set[str]] = {}
        for node in self._graph.nodes:
            read = node.all_input_nodes
            sources[node] = set().union(*(sources[each] | writers.get(base_of(each), set()) for each in read))
            if not launches_kernel(node):
                continue
            if self._layer in (None, layer_of(node)):
                name = getattr(node.target, "__name__", str(node.target)).split(".")[0]
                shapes = [list(each.shape) for each in tree_leaves(fake(node)) if isinstance(each, Tensor)]
                launches.append(Launch(node.name, name, str(shapes[0]) if shapes else "", sorted(sources[node])))
            sources[node] = {node.name}
            writers |= {base_of(each): {node.name} for each in written_operands(node)}
        return launches[:_MOST_LAUNCHES]

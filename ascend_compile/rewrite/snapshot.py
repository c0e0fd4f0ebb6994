"""Keep a graph as it is now, whatever passes do to it later."""

import functools
from typing import Any

from torch.fx import Graph, GraphModule

from ascend_compile.rewrite.sizes import materialise


class Snapshot:
    """Its code is generated only if it is called."""

    def __init__(self, module: GraphModule) -> None:
        self._owner, self.graph = module, Graph()
        self.graph.output(self.graph.graph_copy(module.graph, {}))

    @functools.cached_property
    def module(self) -> GraphModule:
        materialise(self.graph)
        return GraphModule(self._owner, self.graph)

    def __call__(self, *args: Any) -> Any:
        return self.module.forward(*args)

"""Keep a graph as it is now, whatever passes do to it later."""

import functools
from typing import Any

from torch.fx import Graph, GraphModule, Node, map_arg

from ascend_compile._torch.dynamo import notes_to_keep
from ascend_compile.rewrite.sizes import materialise


class Snapshot:
    """Most snapshots are never called, so the copy of the graph and its code are made on first use."""

    def __init__(self, module: GraphModule) -> None:
        self._owner = module
        # FX replaces a node's arguments and never edits them, so it is enough to hold on to them.
        self._nodes = {
            node: (node.op, node.target, node.args, node.kwargs, node.name, node.type, notes_to_keep(node))
            for node in module.graph.nodes
        }

    @functools.cached_property
    def graph(self) -> Graph:
        graph = Graph()
        copies: dict[Node, Node] = {}
        for node, (kind, target, args, kwargs, name, annotation, meta) in self._nodes.items():
            args, kwargs = map_arg((args, kwargs), copies.__getitem__)
            copies[node] = graph.create_node(kind, target, args, kwargs, name, annotation)
            copies[node].meta = meta
        return graph

    @functools.cached_property
    def module(self) -> GraphModule:
        materialise(self.graph)
        return GraphModule(self._owner, self.graph)

    def __call__(self, *args: Any) -> Any:
        return self.module.forward(*args)

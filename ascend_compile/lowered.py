"""A compiled graph, ready to run or to store."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.immutable_collections import immutable_dict, immutable_list

from ascend_compile._torch import OpOverload, outside_dispatch_modes, schema
from ascend_compile.report import Report
from ascend_compile.runtime.replay import Inputs


@dataclass
class Lowered:
    module: GraphModule
    inputs: Inputs | None
    """None if the graph cannot be captured."""
    written_inputs: tuple[int, ...]
    report: Report

    def to_bytes(self) -> bytes:
        """Names and numbers only: no address, and no weight."""
        graph = self.module.graph
        nodes = [(node.name, node.op, node.target, _by_name(node.args), _by_name(node.kwargs)) for node in graph.nodes]
        constants = {
            node.target: getattr(self.module, node.target) for node in graph.find_nodes(op="get_attr", sort=False)
        }
        file = io.BytesIO()
        with outside_dispatch_modes():
            _Pickler(file).dump((nodes, constants, self.inputs, self.written_inputs, self.report))
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Lowered":
        with outside_dispatch_modes():
            nodes, constants, *rest = pickle.loads(data)
        graph = Graph()
        made: dict[str, Node] = {}
        for name, kind, target, *operands in nodes:
            args, kwargs = torch.fx.node.map_aggregate(operands, lambda x: made[x.name] if isinstance(x, _Name) else x)
            made[name] = graph.create_node(kind, target, args, kwargs, name)
        return cls(GraphModule(constants, graph), *rest)


@dataclass(frozen=True)
class _Name:
    name: str


def _by_name(operands: Any) -> Any:
    return torch.fx.map_arg(operands, lambda node: _Name(node.name))


def _find_op(qualified_name: str, overload: str) -> OpOverload:
    namespace, name = qualified_name.split("::")
    op: OpOverload = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    return op


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, OpOverload):
            return _find_op, (schema(value).name, schema(value).overload_name)
        if isinstance(value, immutable_list):
            return list, (tuple(value),)
        if isinstance(value, immutable_dict):
            return dict, (tuple(value.items()),)
        return NotImplemented

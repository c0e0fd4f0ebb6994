"""A compiled graph, ready to run or to store."""

import io
import pickle
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.fx.node import map_aggregate

from ascend_compile._torch.operators import OpOverload, outside_dispatch_modes, schema
from ascend_compile.diagnostics.report import Report
from ascend_compile.runtime.guard import InputGuard
from ascend_compile.runtime.replay import Inputs
from ascend_compile.targets.lowered_calls import LoweredCall


@dataclass
class CompiledGraph:
    module: GraphModule
    prologue: GraphModule | None
    """Gives the calls whose results are the module's last inputs: see runtime/prologue.py."""
    inputs: Inputs | None
    """None if the graph cannot be captured."""
    guard: InputGuard | None
    written_inputs: tuple[int, ...]
    host_updates: int
    """How many calls take their arguments from the host at each step."""
    report: Report
    lowered_calls: tuple[LoweredCall, ...] = ()
    """Each distinct one, if the request lists them."""

    def to_bytes(self) -> bytes:
        """Names and numbers only: no address, and no weight."""
        file = io.BytesIO()
        with outside_dispatch_modes():
            _Pickler(file).dump(self)
        return file.getvalue()

    @staticmethod
    def from_bytes(data: bytes) -> "CompiledGraph":
        with outside_dispatch_modes():
            compiled: CompiledGraph = pickle.loads(data)
        return compiled


def _take_apart(module: GraphModule) -> tuple[Any, ...]:
    """FX's own pickling stores source code, and traces it again to load."""
    nodes = [
        (node.name, node.op, node.target, node.meta.get("module", ""), _by_name(node.args), _by_name(node.kwargs))
        for node in module.graph.nodes
    ]
    return nodes, {target: getattr(module, target) for _, kind, target, *_ in nodes if kind == "get_attr"}


def _put_together(nodes: list[Any], constants: dict[str, Any]) -> GraphModule:
    graph = Graph()
    made: dict[str, Node] = {}
    for name, kind, target, module, *operands in nodes:
        args, kwargs = map_aggregate(operands, lambda each: made[each.name] if isinstance(each, _Name) else each)
        made[name] = graph.create_node(kind, target, args, kwargs, name)
        made[name].meta["module"] = module
    return GraphModule(constants, graph)


@dataclass(frozen=True)
class _Name:
    name: str


def _by_name(operands: Any) -> Any:
    return map_aggregate(operands, lambda each: cast(Any, _Name(each.name)) if isinstance(each, Node) else each)


def _find_op(qualified_name: str, overload: str) -> OpOverload:
    namespace, name = qualified_name.split("::")
    op: OpOverload = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    return op


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, GraphModule):
            return _put_together, _take_apart(value)
        if isinstance(value, OpOverload):
            return _find_op, (schema(value).name, schema(value).overload_name)
        if isinstance(value, immutable_list):
            return list, (tuple(value),)
        if isinstance(value, immutable_dict):
            return dict, (tuple(value.items()),)
        return NotImplemented

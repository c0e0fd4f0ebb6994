"""Trace a layer that a model repeats only once.

Tracing to ATen takes most of a compile. So each repeat is folded into one opaque call, and afterwards a copy of
the one trace takes that call's place. Passes then see the graph that tracing all of it would have given.
"""

import operator
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node, map_arg
from torch.fx.node import has_side_effect, map_aggregate

from ascend_compile._torch.aot import Convention, Decompositions, extract_val, functionalise
from ascend_compile._torch.dynamo import changes_no_setting
from ascend_compile._torch.operators import OpOverload
from ascend_compile._torch.tensors import is_plain, storage_id
from ascend_compile.rewrite.nodes import calls, example, fake, layer_of, module_of, operand

aten = torch.ops.aten

_FEWEST_NODES = 8
_PLAIN = (
    int,
    float,
    str,
    type(None),
    type(...),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
    OpOverload,
)


@dataclass(eq=False)
class Trace:
    """One layer, as Dynamo has it and in functional ATen."""

    original: GraphModule
    functional: GraphModule
    layers: list["_Layer"]

    def values(self, kind: str) -> list[Any]:
        """The fake inputs, or the fake outputs."""
        graph = self.functional.graph
        return list(fake(graph.find_nodes(op=kind) if kind == "placeholder" else graph.output_node().args[0]))


_traces: weakref.WeakValueDictionary[int, Trace] = weakref.WeakValueDictionary()


@torch.library.custom_op("ascend::folded_layer", mutates_args=())
def _folded_layer(trace: int, layer: int, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    raise AssertionError("A folded layer is unfolded before its graph runs")


@_folded_layer.register_fake
def _(trace: int, *_: Any) -> list[Tensor]:
    results = _traces[trace].values("output")
    return [torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=each.device) for each in results]


# The layer may write a cache.
_FOLDED = has_side_effect(torch.ops.ascend.folded_layer.default)


def _call_layer(number: int, layer: int, *args: Any) -> Any:
    trace = _traces[number]
    if list(map(_kind, args)) != list(map(_kind, trace.values("placeholder"))):
        return Interpreter(trace.original).run(*args)
    tensors = [each for each in args if isinstance(each, Tensor)]
    return _FOLDED(number, layer, tensors, args[len(tensors) :])


def _kind(value: Any) -> str:
    if not isinstance(value, Tensor):
        return str(value)
    return str((value.dtype, value.device, value.shape, value.stride(), value.storage_offset()))


def _is_plain(value: Any) -> bool:
    return is_plain(value) and not value.is_conj() and not value.is_neg()


class _Layer:
    """Nodes of Dynamo's graph that follow each other."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes, self._own = nodes, set(nodes)
        given = dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in self._own)
        self.inputs = sorted(given, key=lambda node: not isinstance(example(node), Tensor))
        self.outputs = [node for node in nodes if not self.alone_uses(node)]
        self.name = layer_of(nodes[0])

    def alone_uses(self, node: Node) -> bool:
        return self._own.issuperset(node.users)

    def key(self) -> Hashable | None:
        """Equal for layers whose traces are. None if one call cannot stand for this layer."""
        inputs, outputs = example((self.inputs, self.outputs))
        if not all(map(_is_plain, outputs)) or not all(_is_plain(each) or isinstance(each, SymInt) for each in inputs):
            return None
        owners = Counter(storage_id(each) for each in (*inputs, *outputs) if isinstance(each, Tensor))
        if any(owners[storage_id(each)] > 1 or str(each.storage_offset()) != "0" for each in outputs):
            return None
        numbers = {node: index for index, node in enumerate((*self.inputs, *self.nodes))}

        def spell(each: Any) -> Any:
            # An object of another type is equal to nothing else, whatever its text.
            return (
                f"%{numbers[each]}" if isinstance(each, Node) else repr(each) if isinstance(each, _PLAIN) else id(each)
            )

        steps = [
            (node.op, node.target, repr(map_aggregate((node.args, node.kwargs), spell)), node.meta.get("stack_trace"))
            for node in self.nodes
        ]
        return (*steps, *map(_kind, inputs), *map(spell, self.outputs))

    def trace(self, decompositions: Decompositions) -> Trace | None:
        graph = Graph()
        copies = {node: graph.placeholder(node.name) for node in self.inputs}
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(map(copies.__getitem__, self.outputs)))
        original, traces = GraphModule({}, graph), []

        def keep(functional: GraphModule, convention: Convention) -> Any:
            if convention.direct and not any(node.meta.get("unbacked_bindings") for node in functional.graph.nodes):
                traces.append(Trace(original, functional, []))
            return functional.forward

        functionalise(original, example(self.inputs), keep, decompositions)
        return next(iter(traces), None)

    def fold(self, trace: Trace) -> None:
        graph = self.nodes[0].graph
        with graph.inserting_before(self.nodes[0]):
            call = graph.call_function(_call_layer, (id(trace), len(trace.layers), *self.inputs))
            for index, output in enumerate(self.outputs):
                output.replace_all_uses_with(
                    graph.call_function(operator.getitem, (call, index)),
                    delete_user_cb=lambda user: user not in self._own,
                    propagate_meta=True,
                )
        for node in reversed(self.nodes):
            graph.erase_node(node)
        trace.layers.append(self)


def _runs_of_layers(graph: Graph) -> Iterator[list[Node]]:
    """Nodes that were added after Dynamo's tracing name no module, and belong to the layer around them."""
    run: list[Node] = []
    unnamed: list[Node] = []
    current = None
    for node in graph.nodes:
        if not node.meta.get("nn_module_stack") or not node.op.startswith("call"):
            unnamed.append(node)
            continue
        if (layer := layer_of(node)) and layer == current:
            run += unnamed
        else:
            yield run
            run, current = [], layer
        run.append(node)
        unnamed = []
    yield run


def _means_the_same_anywhere(node: Node) -> bool:
    """Not if it changes how later calls are traced, as autocast does, or the shape that Dynamo noted for a tensor."""
    name = str(getattr(node.target, "__name__", node.target)).split(".")[0]
    if node.op.startswith("call") and name.endswith("_") and not name.endswith("__") and hasattr(aten, name):
        overloads = getattr(aten, name)
        return not any(torch.Tag.inplace_view in getattr(overloads, each).tags for each in overloads.overloads())
    return "out" not in node.kwargs and changes_no_setting(node)


def fold_repeats(module: GraphModule, decompositions: Decompositions) -> list[Trace]:
    """Of Dynamo's graph. The result must be kept until the functional graph has been unfolded."""
    graph = module.graph
    alike = defaultdict(list)
    for run in _runs_of_layers(graph):
        if len(run) >= _FEWEST_NODES and all(node.op in ("call_function", "call_method") for node in run):
            alike[_Layer(run).key()].append(run)
    repeated = [runs for key, runs in alike.items() if key is not None and len(runs) > 1]
    if not repeated or not all(map(_means_the_same_anywhere, graph.nodes)):
        return []
    owners = Counter(storage_id(each) for each in example(graph.find_nodes(op="placeholder")) if _is_plain(each))
    traces = []
    for runs in repeated:
        if (trace := _Layer(runs[0]).trace(decompositions)) is None:
            continue
        _traces[id(trace)] = trace
        inputs = trace.functional.graph.find_nodes(op="placeholder")
        written = [inputs.index(operand(node)) for node in _final_copies(trace.functional.graph)]
        for layer in map(_Layer, runs):
            # The rest of the graph does not hear of a folded layer's writes, so it must have no way to see them.
            if all(
                node.op == "placeholder" and layer.alone_uses(node) and owners[storage_id(example(node))] == 1
                for node in map(layer.inputs.__getitem__, written)
            ):
                layer.fold(trace)
        traces.append(trace)
    return traces


def _final_copies(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="call_function", target=aten.copy_.default))


def unfold(module: GraphModule, traces: Sequence[Trace]) -> None:
    """Of the functional graph."""
    graph, by_number = module.graph, {id(trace): trace for trace in traces}
    for call in graph.find_nodes(op="call_function", target=_FOLDED):
        number, layer, tensors, sizes = call.args
        trace = by_number[number]
        source = trace.functional.graph
        copies = dict(zip(source.find_nodes(op="placeholder"), (*tensors, *sizes), strict=True))
        for node in source.nodes:
            if node.op in ("placeholder", "output"):
                continue
            with graph.inserting_before(graph.output_node() if calls(node, aten.copy_.default) else call):
                copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            inner = module_of(node).removeprefix(traced) if (traced := layer_of(node)) else ""
            _, kind = next(reversed((node.meta.get("nn_module_stack") or {}).values()), (None, None))
            copy.meta["nn_module_stack"] = {"": (f"{trace.layers[layer].name}{inner}", kind)}
            if "val" in node.meta:
                copy.meta["val"] = extract_val(node.meta["val"])
            if node.op == "get_attr":
                copy.target = copy.name + "_of_layer"
                module.register_buffer(copy.target, getattr(trace.functional, node.target))
        results: Any = map_arg(source.output_node().args[0], copies.__getitem__)
        for item in list(call.users):
            item.replace_all_uses_with(results[item.args[1]])
            graph.erase_node(item)
        graph.erase_node(call)

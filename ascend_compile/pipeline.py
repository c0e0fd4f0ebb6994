"""From Dynamo's graph to a function that runs it: import, functionalise, fuse, lower, capture."""

import copy
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ascend_compile import passes
from ascend_compile._torch import (
    Convention,
    HigherOrderOperator,
    OpOverload,
    any_autocast_enabled,
    auto_functionalized_v2_dense,
    detect_fake_mode,
    disable_autocast,
    functionalise,
    input_name,
    schema,
    tree_leaves,
)
from ascend_compile.cache import CompileCache
from ascend_compile.counters import count
from ascend_compile.errors import FallbackError
from ascend_compile.lowered import Lowered
from ascend_compile.ops import OPS, Call
from ascend_compile.options import Options
from ascend_compile.passes.in_place import write_in_place
from ascend_compile.passes.layout import ignores_layout
from ascend_compile.passes.retarget import example, retarget
from ascend_compile.report import Report
from ascend_compile.rewrite.emit import Context
from ascend_compile.rewrite.nodes import arguments, base_of, fake, is_aten, launches_kernel, packet, source_line
from ascend_compile.rewrite.sizes import Sizes, materialise
from ascend_compile.runtime.replay import Inputs, Replayer
from ascend_compile.runtime.target import Target
from ascend_compile.runtime.verify import verified

logger = logging.getLogger(__name__)
aten = torch.ops.aten


class Compilation:
    """One of Dynamo's graphs on its way to a target."""

    def __init__(self, target: Target, *, capture: bool) -> None:
        """Without `capture` the result runs its kernels one by one, for a caller that captures them itself."""
        self.target, self.options = target, target.options
        self.capture = capture and self.options.graph_mode == "aclgraph"
        self.report = Report(target=target.name, graphs=1)

    def compile(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        names = [input_name(node) for node in module.graph.find_nodes(op="placeholder")]
        if reason := _why_not_compiled(module, self.target):
            count("compiles")
            self.report.graph_inputs = names
            self.report.launches_before = self.report.launches_after = sum(
                n.op.startswith("call") for n in module.graph.nodes
            )
            self._fall_back("the whole graph", reason)
            return module.forward
        cache = CompileCache.of(module, self.target)
        if cache and (lowered := cache.load()):
            count("cache_hits")
            self.report = lowered.report
            return _called_directly(self._runner(lowered), lowered.written_inputs)
        count("compiles")
        self.report.graph_inputs = names
        retarget(module, self.refusal, self.options.disable_passes, self.report)
        direct: list[Callable[..., Any]] = []

        def compile_functional(functional: GraphModule, convention: Convention) -> Callable[..., Any]:
            lowered, checked = self._lower(functional, convention)
            run = self._runner(lowered, checked)
            if convention.direct:
                direct.append(_called_directly(run, lowered.written_inputs))
                if cache:
                    cache.store(lowered, guarded=self.target.guarded)
            return run

        wrapped = functionalise(module, inputs, compile_functional)
        return direct[0] if direct else wrapped

    def refusal(self, target: Any, args: tuple[Any, ...]) -> str | None:
        """Why the target would not run this call, if it is of one of our ops."""
        if target not in OPS:
            return None
        chosen = self.target.choose(Call(OPS[target], args))
        return chosen if isinstance(chosen, str) else None

    def _lower(self, module: GraphModule, convention: Convention) -> tuple[Lowered, GraphModule | None]:
        """The lowered graph and, under `verify`, a twin that checks each op."""
        graph, report = module.graph, self.report
        placeholders = graph.find_nodes(op="placeholder")
        fake_mode = detect_fake_mode([node.meta.get("val") for node in graph.nodes])
        assert fake_mode is not None
        context = Context(graph, fake_mode, Sizes(graph, guarded=self.target.guarded), self.refusal, ignores_layout)
        written = {base_of(arguments(node)[0]) for node in graph.nodes if _writes_first_operand(node)}
        report.launches_before = sum(map(launches_kernel, graph.nodes))
        context.sizes.inline(graph)
        passes.fuse(context, self.options.disable_passes, report)
        write_in_place(context, convention.aliasing_outputs, report)
        capturable = self._survey(context)
        checked = self._checking_twin(module) if self.options.verify else None
        self.target.lower(context, report)
        report.launches_after = sum(map(launches_kernel, graph.nodes))
        report.aten_ops.update(str(node.target) for node in graph.nodes if is_aten(node) and launches_kernel(node))
        materialise(graph)
        module.recompile()
        written_inputs = tuple(index for index, node in enumerate(placeholders) if node in written)
        roles = _roles(module, {*convention.static_inputs, *written_inputs}) if capturable else None
        return Lowered(module, roles, written_inputs, report), checked

    def _survey(self, context: Context) -> bool:
        """Report the ops that we know nothing of, and say whether the graph can be captured."""
        capturable = True
        for node in context.graph.nodes:
            target = node.args[0] if node.target is auto_functionalized_v2_dense else node.target
            if isinstance(target, HigherOrderOperator):
                self.report.fall_back(str(target), "has control flow or effects, so the graph runs uncaptured")
                capturable = False
            elif isinstance(target, OpOverload) and context.sizes.depends_on_data(node):
                if not any(map(context.sizes.depends_on_data, node.all_input_nodes)):
                    self.report.fall_back(
                        str(target), "its result's shape or value depends on data, so the graph runs uncaptured"
                    )
                capturable = False
            elif (
                isinstance(target, OpOverload)
                and not is_aten(node)
                and target not in OPS
                and not self.target.knows(target)
            ):
                self.report.fall_back(str(target), "is unknown to us, and runs its own implementation")
        return capturable

    def _checking_twin(self, module: GraphModule) -> GraphModule:
        twin = GraphModule(module, copy.deepcopy(module.graph))
        for node in twin.graph.nodes:
            if (op := OPS.get(node.target)) and not isinstance(
                chosen := self.target.choose(Call(op, fake(node.args))), str
            ):
                node.target = verified(op, chosen.run, f"{node.name}, lowered to {chosen.name} ({source_line(node)}),")
        materialise(twin.graph)
        twin.recompile()
        return twin

    def _runner(self, lowered: Lowered, checked: GraphModule | None = None) -> Callable[..., Any]:
        if self.options.strict and self.report.fallbacks:
            self._fall_back(self.report.fallbacks[0].op, self.report.fallbacks[0].reason)
        run = self.target.executable(lowered.module)
        if self.capture and lowered.inputs is not None:
            run = Replayer(run, lowered.inputs, self.target.device(), self.report.host_updates, self._not_captured)
        return run if checked is None else _first_call_to(checked.forward, run)

    def _not_captured(self, reason: str) -> None:
        self._fall_back("the whole graph", f"runs uncaptured: {reason}")

    def _fall_back(self, op: str, reason: str) -> None:
        if self.options.strict:
            raise FallbackError(f"The strict option forbids this fallback. {op}: {reason}")
        self.report.fall_back(op, reason)
        logger.info("%s: %s", op, reason)


def _why_not_compiled(module: GraphModule, target: Target) -> str | None:
    values = [(node, value) for node in module.graph.nodes for value in tree_leaves(example(node))]
    tensors = [(node, value) for node, value in values if isinstance(value, Tensor)]
    results = {id(value) for value in tree_leaves(example(module.graph.output_node().args))}
    if any(
        value.requires_grad and (node.op != "placeholder" or id(value) in results) and value.grad_fn
        for node, value in tensors
    ):
        return "records gradients, so it runs in eager PyTorch. For inference, call it under torch.no_grad()"
    return None


def _writes_first_operand(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and schema(node.target).is_mutable and isinstance(node.args[0], Node)


def _roles(module: GraphModule, fixed: set[int]) -> Inputs:
    values = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    tensors = [index for index, value in enumerate(values) if isinstance(value, Tensor)]
    # These ops address an operand's whole storage, which a copy of the operand would lack.
    if any(
        packet(node) in (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter) for node in module.graph.nodes
    ):
        fixed = set(tensors)
    return Inputs(
        scalars=tuple(index for index in range(len(values)) if index not in tensors),
        fixed=tuple(index for index in tensors if index in fixed),
        movable=tuple(index for index in tensors if index not in fixed),
        resizable=tuple(
            index
            for index in tensors
            if not all(isinstance(size, int) for size in (*values[index].shape, *values[index].stride()))
        ),
    )


def _first_call_to(first: Callable[..., Any], later: Callable[..., Any]) -> Callable[..., Any]:
    passed = False

    def run(*args: Any) -> Any:
        nonlocal passed
        results = (later if passed else first)(*args)
        passed = True
        return results

    return run


def _called_directly(run: Callable[..., Any], written_inputs: Sequence[int]) -> Callable[..., Any]:
    """What is left of AOTAutograd's wrappers for a graph whose inputs and outputs need no translation."""

    def call(*args: Any) -> Any:
        if torch.is_grad_enabled() or any_autocast_enabled():
            with torch.no_grad(), disable_autocast():
                return call(*args)
        torch.autograd.graph.increment_version([args[index] for index in written_inputs])
        return run(*args)

    return call

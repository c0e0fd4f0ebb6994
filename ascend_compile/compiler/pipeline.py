"""From Dynamo's graph to a function that runs it: import, functionalise, fuse, lower, capture."""

import copy
import functools
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from ascend_compile import passes
from ascend_compile.compiler import capturability as survey
from ascend_compile._torch import (
    Convention,
    TracingError,
    any_autocast_enabled,
    detect_fake_mode,
    disable_autocast,
    functionalise,
    input_name,
    inside_transform,
    is_weight,
    with_separate_storages,
)
from ascend_compile.compiler.cache import CompileCache
from ascend_compile.diagnostics.costs import bytes_moved
from ascend_compile.diagnostics.counters import count
from ascend_compile.errors import FallbackError
from ascend_compile.diagnostics.layer_watcher import LayerWatcher
from ascend_compile.compiler.artifact import Lowered
from ascend_compile.ops import OPS, Call
from ascend_compile.passes.late import scalars as integers
from ascend_compile.passes.addressed import copy_addressed_values, drop_idle_copies
from ascend_compile.passes.late.counters import batch_counters
from ascend_compile.passes.late.reinplace import write_in_place, write_inputs_last
from ascend_compile.passes.layout import ignores_layout
from ascend_compile.passes.pre_aot.retarget import retarget
from ascend_compile.passes.pre_aot.repeats import fold_repeats, unfold
from ascend_compile.diagnostics.report import Report
from ascend_compile.rewrite.emit import Context
from ascend_compile.rewrite.nodes import base_of, fake, is_aten, launches_kernel, source_line, written_operands
from ascend_compile.rewrite.sizes import Sizes, materialise
from ascend_compile.runtime.guard import GuardError
from ascend_compile.runtime.prologue import Prepare, call_now, can_hoist, hoist, with_prologue
from ascend_compile.runtime.replay import Replayer
from ascend_compile.targets.target import Target
from ascend_compile.diagnostics.verify_ops import verified

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 10
_TRAINING = "records gradients, so it runs in eager PyTorch. For inference, call it under torch.no_grad()"
_TRANSFORMED = "it is called inside a torch.func transform or a dual level, which the compiled graph would ignore"


class Compilation:
    """One of Dynamo's graphs on its way to a target."""

    def __init__(self, target: Target, *, capture: bool, prepare: Prepare = call_now) -> None:
        """Without `capture` the result runs its kernels one by one, for a caller that captures them itself."""
        self.target, self.options, self._prepare = target, target.options, prepare
        self._capture = capture and self.options.graph_mode == "aclgraph"
        self.report = Report(target=target.name, graphs=1)
        self.from_cache, self._last_heard_of = False, time.monotonic()
        self.draws = False
        """Whether the report keeps a layer as each pass leaves it."""
        self.lowered: Lowered | None = None
        self._checking_twin: GraphModule | None = None

    def compile(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if survey.records_gradients(module):
            return self._leave_to_eager(module)
        # A caller that drops Dynamo's guards, as vLLM does, answers for its inputs itself.
        if not self.target.guarded:
            return self._compile(module, inputs)
        eager = _unchanged(module)
        try:
            compiled = None if inside_transform() else self._compile(module, with_separate_storages(inputs))
        except TracingError as error:
            self._fall_back("the whole graph", f"runs in eager PyTorch: {error}")
            return eager

        def call(*args: Any) -> Any:
            try:
                if compiled and not inside_transform():
                    return compiled(*args)
                reason = _TRANSFORMED
            except GuardError as error:
                reason = str(error)
            self._fall_back("the whole graph", f"runs in eager PyTorch: {reason}")
            return eager(*args)

        return call

    def _compile(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        devices = [each.device for each in inputs if isinstance(each, Tensor)]
        device_index = next((each.index for each in devices if each.type == self.target.device_type), None)
        cache = CompileCache.of(module, self.target)
        if cache and (lowered := cache.load()):
            count("cache_hits")
            self.lowered, self.report, self.from_cache = lowered, lowered.report, True
            return _called_directly(self._runner(lowered, device_index), lowered.written_inputs)
        direct: list[Callable[..., Any]] = []

        def make_runner(lowered: Lowered, convention: Convention) -> Callable[..., Any]:
            if convention.direct and cache:
                cache.store(lowered, guarded=self.target.guarded)
            run = _called_directly(self._runner(lowered, device_index), lowered.written_inputs)
            if convention.direct:
                direct.append(run)
            return run

        wrapped = self._run_passes(module, inputs, make_runner)
        return direct[0] if direct else wrapped

    def plan(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        """Fill in the report for a target that is not present. The result runs the graph in eager PyTorch."""
        if survey.records_gradients(module):
            return self._leave_to_eager(module)
        eager = _unchanged(module)
        self._run_passes(module, with_separate_storages(inputs), lambda lowered, _: lowered.module.forward)
        return eager

    def refusal(self, target: Any, args: tuple[Any, ...]) -> str | None:
        """Why the target would not run this call, if it is of one of our ops."""
        if target not in OPS:
            return None
        chosen = self.target.choose(Call(OPS[target], args))
        return chosen if isinstance(chosen, str) else None

    def _leave_to_eager(self, module: GraphModule) -> Callable[..., Any]:
        self._fall_back("the whole graph", _TRAINING)
        _warn_of_training()
        count("compiles")
        self.report.graph_inputs = list(map(input_name, module.graph.find_nodes(op="placeholder")))
        calls = sum(node.op.startswith("call") for node in module.graph.nodes)
        self.report.launches_before = self.report.launches_after = calls
        return module.forward

    def _run_passes(
        self, module: GraphModule, inputs: Sequence[Any], finish: Callable[[Lowered, Convention], Callable[..., Any]]
    ) -> Callable[..., Any]:
        self.report.graph_inputs = list(map(input_name, module.graph.find_nodes(op="placeholder")))
        retarget(module, self.refusal, self.options.disable_passes, self.report)
        decompositions = self.target.decompositions()
        traces = fold_repeats(module, decompositions)

        def lower(functional: GraphModule, convention: Convention) -> Callable[..., Any]:
            unfold(functional, traces)
            return finish(self._lower(functional, convention), convention)

        wrapped = functionalise(module, inputs, lower, decompositions)
        count("compiles")
        return wrapped

    def _lower(self, module: GraphModule, convention: Convention) -> Lowered:
        graph, report, target = module.graph, self.report, self.target
        placeholders = graph.find_nodes(op="placeholder")
        fake_mode = detect_fake_mode(fake(list(graph.nodes)))
        assert fake_mode is not None
        written = {base_of(each) for node in graph.nodes for each in written_operands(node)}
        frozen = {node for node in placeholders if self.options.freeze_weights and is_weight(node)} - written
        context = Context(graph, fake_mode, Sizes(graph, guarded=target.guarded), self.refusal, ignores_layout, frozen)
        report.launches_before, report.bytes_before = sum(map(launches_kernel, graph.nodes)), bytes_moved(graph.nodes)
        draw = LayerWatcher(graph, report.steps) if self.draws else lambda _: None

        def watch(change: str) -> None:
            draw(change)
            self._show_progress(f"{change} is done, and {len(graph.nodes)} nodes are left")

        self._show_progress("tracing is done")

        written_inputs = tuple(index for index, node in enumerate(placeholders) if node in written)
        guard = (
            survey.input_guard(graph, {*written_inputs, *convention.written_by_wrappers}) if target.guarded else None
        )
        write_inputs_last(context, convention.aliasing_outputs)
        addressed = copy_addressed_values(graph)
        varying = context.sizes.varying()
        context.sizes.inline(graph)
        passes.fuse(context, self.options.disable_passes, report, watch)
        write_in_place(context, report)
        if self.options.verify:
            self._checking_twin = _with_checks(module, target)
        target.lower(context, report)
        drop_idle_copies(addressed)
        if self.options.graph_mode != "ge":
            batch_counters(context)
        if self._capture:
            integers.read_from_tensors(context)
        materialise(graph)
        if not target.guarded and context.sizes.varying() < varying:
            raise AssertionError("A pass has fixed a size that its caller lets vary, and no guard would notice")

        derived = [node for node in graph.nodes if node.target in target.derivations]
        report.launches_after = sum(map(launches_kernel, graph.nodes)) - len(derived)
        report.bytes_after = bytes_moved(node for node in graph.nodes if node.target not in target.derivations)
        report.aten_ops.update(str(node.target) for node in graph.nodes if is_aten(node) and launches_kernel(node))
        outside = target.outside_graph if self.options.graph_mode == "aclgraph" else ()
        hoisted = [node for node in graph.nodes if node.target in outside and can_hoist(node, written)]
        hoisted += integers.computed_on_the_host(graph) if self._capture else []
        report.graph_inputs += [node.name for node in (*derived, *hoisted)]
        prologue = hoist(graph, [*derived, *hoisted])
        module.recompile()
        watch("lowering")

        roles = None
        if survey.can_capture(context, target, report, by_us=self._capture):
            static = {*convention.static_inputs, *range(len(placeholders), len(placeholders) + len(derived))}
            roles = survey.input_roles(graph, target, static, written_inputs, len(hoisted), report.bytes_after)
        self.lowered = Lowered(module, prologue, roles, guard, written_inputs, report)
        return self.lowered

    def _show_progress(self, state: str) -> None:
        if time.monotonic() - self._last_heard_of > _QUIET_SECONDS:
            self._last_heard_of = time.monotonic()
            logger.warning('Backend "ascend" is still compiling: %s.', state)

    def _runner(self, lowered: Lowered, device_index: int | None) -> Callable[..., Any]:
        if self.options.strict and self.report.fallbacks:
            self._fall_back(self.report.fallbacks[0].op, self.report.fallbacks[0].reason)
        run = self.target.executable(lowered.module)
        if self._capture and lowered.inputs is not None:
            device = self.target.device(device_index)
            run = Replayer(run, lowered.inputs, lowered.guard, device, self._not_captured, self.report.note)
        elif lowered.guard:
            run = lowered.guard.before(run)
        if lowered.prologue is not None:
            run = with_prologue(run, lowered.prologue, self._prepare)
        if self.report.host_updates:
            run = _counting_host_updates(run, self.report.host_updates)
        if self._checking_twin is None:
            return run
        checking = self._checking_twin.forward
        return _first_call_to(lowered.guard.before(checking) if lowered.guard else checking, run)

    def _not_captured(self, reason: str) -> None:
        self._fall_back("the whole graph", f"runs uncaptured: {reason}")

    def _fall_back(self, op: str, reason: str) -> None:
        if self.options.strict:
            raise FallbackError(f"The strict option forbids this fallback. {op}: {reason}")
        self.report.fall_back(op, reason)
        logger.info("%s: %s", op, reason)


@functools.cache
def _warn_of_training() -> None:
    logger.warning('Backend "ascend" was given a graph that %s.', _TRAINING)


def _unchanged(module: GraphModule) -> Callable[..., Any]:
    """Runs Dynamo's graph as it is now, whatever passes do to it later. Its code is generated only if needed."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    original = functools.cache(lambda: GraphModule(module, graph))
    return lambda *args: original().forward(*args)


def _with_checks(module: GraphModule, target: Target) -> GraphModule:
    """A copy in which each of our ops compares its lowering with its reference."""
    twin = GraphModule(module, copy.deepcopy(module.graph))
    for node in twin.graph.nodes:
        if (op := OPS.get(node.target)) and not isinstance(chosen := target.choose(Call(op, fake(node.args))), str):
            label = f"{node.name}, lowered to {chosen.name} ({source_line(node)}),"
            node.target = verified(op, target.standalone(chosen), label)
    materialise(twin.graph)
    twin.recompile()
    return twin


def _first_call_to(first: Callable[..., Any], later: Callable[..., Any]) -> Callable[..., Any]:
    passed = False

    def run(*args: Any) -> Any:
        nonlocal passed
        results = (later if passed else first)(*args)
        passed = True
        return results

    return run


def _counting_host_updates(run: Callable[..., Any], updates: int) -> Callable[..., Any]:
    def counted(*args: Any) -> Any:
        count("host_updates", updates)
        return run(*args)

    return counted


def _called_directly(run: Callable[..., Any], written_inputs: Sequence[int]) -> Callable[..., Any]:
    """What is left of AOTAutograd's wrappers for a graph whose inputs and outputs need no translation."""

    def call(*args: Any) -> Any:
        if torch.is_grad_enabled() or any_autocast_enabled():
            with torch.no_grad(), disable_autocast():
                return call(*args)
        if written_inputs:
            torch.autograd.graph.increment_version([args[index] for index in written_inputs])
        return run(*args)

    return call

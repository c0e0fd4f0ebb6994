"""From Dynamo's graph to a function that runs it: trace, run the passes, cache, capture."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ascend_compile._torch.aot import Convention, TracingError, functionalise, with_separate_storages
from ascend_compile._torch.dynamo import graph_break_reason, input_name, is_weight
from ascend_compile._torch.operators import any_autocast_enabled, disable_autocast
from ascend_compile._torch.tensors import detect_fake_mode, inside_transform
from ascend_compile.compiler import capturability
from ascend_compile.compiler.artifact import CompiledGraph
from ascend_compile.compiler.cache import CompileCache
from ascend_compile.compiler.driver import Finished, Phase, State, Watcher, run_passes
from ascend_compile.compiler.pass_list import pass_list
from ascend_compile.compiler.request import Request
from ascend_compile.compiler.watchers import Dump, Progress
from ascend_compile.diagnostics import costs
from ascend_compile.diagnostics.counters import count
from ascend_compile.diagnostics.layer_watcher import LayerWatcher
from ascend_compile.diagnostics.report import Fallback, Report
from ascend_compile.diagnostics.verify_graph import GraphVerifier
from ascend_compile.errors import FallbackError
from ascend_compile.options import Options
from ascend_compile.passes.invalid_calls import hide_invalid_calls
from ascend_compile.passes.layout import ignores_layout
from ascend_compile.passes.pre_aot.repeats import unfold
from ascend_compile.rewrite.emit import Context
from ascend_compile.rewrite.nodes import base_of, example, fake, is_tensor, module_of, within_model, written_operands
from ascend_compile.rewrite.sizes import Sizes
from ascend_compile.rewrite.snapshot import Snapshot
from ascend_compile.runtime.fallbacks import heard_by
from ascend_compile.runtime.guard import GuardError
from ascend_compile.runtime.prologue import with_prologue
from ascend_compile.runtime.replay import Replayer
from ascend_compile.targets.selection import cards_among, tensors_of
from ascend_compile.targets.target import Target

logger = logging.getLogger(__name__)

Function = Callable[..., Any]

_TRAINING = "records gradients, so it runs in eager PyTorch. For inference, call it under torch.no_grad()"
_TRANSFORMED = "it is called inside a torch.func transform or a dual level, which the compiled graph would ignore"


class Compilation:
    """One of Dynamo's graphs on its way to a target."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.report = Report(target=request.target.name, graphs=1)
        self.from_cache = False
        self.compiled: CompiledGraph | None = None
        self.exported: bytes | None = None
        """If the request exports, and the graph runs without AOTAutograd's wrappers."""
        self.written_inputs: Collection[int] | None = None
        """Positions among Dynamo's inputs. None if they are not known."""
        self._verifier: GraphVerifier | None = None

    @property
    def _target(self) -> Target:
        return self._request.target

    @property
    def options(self) -> Options:
        return self._request.options

    def compile(self, module: GraphModule, inputs: Sequence[Any]) -> Function:
        tensors = tensors_of(module)
        self._change_target(cards=cards_among(tensors))
        leaves_ge = self.options.graph_mode == "ge" and self._target.guarded and _spans_devices(module, tensors)
        if leaves_ge:
            self._change_target(options=dataclasses.replace(self.options, graph_mode="eager"))
        compiled = self._compile_or_leave_to_eager(module, inputs)
        # The same graph may be compiled elsewhere without these, so the compile cache must not hear of them.
        if leaves_ge:
            self._fall_back("the whole graph", "runs without GE, which would put all of its tensors on one card")
        if reason := graph_break_reason(module):
            self._fall_back("a graph break", reason)
        return compiled

    def _change_target(self, **changes: Any) -> None:
        self._request = dataclasses.replace(self._request, target=dataclasses.replace(self._target, **changes))

    def _compile_or_leave_to_eager(self, module: GraphModule, inputs: Sequence[Any]) -> Function:
        if capturability.records_gradients(module):
            return self._leave_to_eager(module)
        # A caller that drops Dynamo's guards, as vLLM does, answers for its inputs itself.
        if not self._target.guarded:
            return self._compile(module, inputs)
        eager = Snapshot(module)
        try:
            compiled = None if inside_transform() else self._compile(module, with_separate_storages(inputs))
        except TracingError as error:
            self._runs_in_eager(f"runs in eager PyTorch: {error}")
            return eager
        return self._unless_eager_must_run(compiled, eager)

    def load(self, exported: bytes, eager: Function) -> Function:
        """In place of `compile`, with what another compilation of the same request has exported."""
        return self._unless_eager_must_run(self._resume(CompiledGraph.from_bytes(exported)), eager)

    def _unless_eager_must_run(self, compiled: Function | None, eager: Function) -> Function:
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

    def plan(self, module: GraphModule, inputs: Sequence[Any]) -> Function:
        """Fill in the report for a target that is not present. The result runs the graph in eager PyTorch."""
        if capturability.records_gradients(module):
            return self._leave_to_eager(module)
        eager = Snapshot(module)
        try:
            self._run_passes(module, with_separate_storages(inputs), lambda compiled, _: compiled.module.forward)
        except TracingError as error:
            self._runs_in_eager(f"runs in eager PyTorch: {error}")
        return eager

    def _compile(self, module: GraphModule, inputs: Sequence[Any]) -> Function:
        cache = CompileCache.of(module, self._request)
        if cache and (cached := cache.load()):
            return self._resume(cached)
        if self.options.verify:
            self._verifier = GraphVerifier(module, self._target, self.report)
        direct: list[Function] = []

        def make_runner(compiled: CompiledGraph, convention: Convention) -> Function:
            if convention.direct and cache:
                cache.store(compiled, guarded=self._target.guarded)
            if convention.direct and self._request.exports:
                self.exported = compiled.to_bytes()
            if convention.same_inputs:
                self.written_inputs = {*compiled.written_inputs, *convention.written_by_wrappers}
            run = self._runner(compiled, convention)
            if convention.direct:
                direct.append(run)
            return run

        wrapped = self._run_passes(module, inputs, make_runner)
        run = direct[0] if direct else wrapped
        return self._verifier.outer(run) if self._verifier else run

    def _resume(self, stored: CompiledGraph) -> Function:
        count("cache_hits")
        self.compiled, self.report, self.from_cache = stored, stored.report, True
        self.written_inputs, self.exported = stored.written_inputs, stored.to_bytes() if self._request.exports else None
        return self._runner(stored)

    def _leave_to_eager(self, module: GraphModule) -> Function:
        self._describe_original(module)
        self._runs_in_eager(_TRAINING)
        _warn_of_training()
        count("compiles")
        return module.forward

    def _runs_in_eager(self, reason: str) -> None:
        self._fall_back("the whole graph", reason)
        self.report.launches_after, self.report.bytes_after = self.report.launches_before, self.report.bytes_before

    def _describe_original(self, module: GraphModule) -> None:
        self.report.graph_inputs = list(map(input_name, module.graph.find_nodes(op="placeholder")))
        if self._request.counts:
            totals = costs.eager_totals(module.graph, self._counted_size)
            self.report.launches_before, self.report.bytes_before = totals.launches, totals.bytes_moved

    @property
    def _counted_size(self) -> int | None:
        """vLLM traces a step of arbitrary size, so there the report is about a step of one token."""
        return None if self._target.guarded else 1

    def _run_passes(
        self, module: GraphModule, inputs: Sequence[Any], finish: Callable[[CompiledGraph, Convention], Function]
    ) -> Function:
        self._describe_original(module)
        passes, state = pass_list(), State(self._request, self.report, module)
        watchers: list[Watcher] = [Progress(), *map(Dump, filter(None, [self.options.dump_dir]))]
        for watch in watchers:
            watch(Finished("dynamo", module, True, None))
        before_aot = [each for each in passes if each.phase is Phase.PRE_AOT]
        run_passes(before_aot, state, [*watchers, functools.partial(self._keep_for_verify, state, False)])
        module.recompile()
        started = time.perf_counter()

        def compile_functional(functional: GraphModule, convention: Convention) -> Function:
            unfold(functional, state.traces)
            state.module, state.convention = functional, convention
            watchers.append(functools.partial(self._keep_for_verify, state, True))
            if self._request.draws:
                draw = LayerWatcher(functional.graph, self.report.steps)
                watchers.append(lambda finished: draw(finished.name) if finished.changed else None)
            for watch in watchers:
                watch(Finished("aot_autograd", functional, True, time.perf_counter() - started))
            later = [each for each in passes if each.phase is not Phase.PRE_AOT]
            self.compiled = self._build(state, lambda: run_passes(later, state, watchers))
            return finish(self.compiled, convention)

        wrapped = functionalise(module, inputs, compile_functional, self._target.aten_decompositions())
        count("compiles")
        return wrapped

    def _keep_for_verify(self, state: State, is_functional: bool, finished: Finished) -> None:
        # A graph with folded layers cannot run. Their fault would show in the graph that is traced from it.
        if self._verifier and finished.changed and (is_functional or not state.traces):
            self._verifier.keep(finished.name, finished.module, is_functional=is_functional)

    def _build(self, state: State, run_later_passes: Callable[[], None]) -> CompiledGraph:
        graph, target, convention = state.graph, self._target, state.convention
        placeholders = graph.find_nodes(op="placeholder")
        fake_mode = detect_fake_mode(fake(list(graph.nodes)))
        assert fake_mode is not None
        written = {base_of(each) for node in graph.nodes for each in written_operands(node)}
        written_inputs = tuple(index for index, node in enumerate(placeholders) if node in written)
        all_written = {*written_inputs, *convention.written_by_wrappers}
        guard = capturability.input_guard(graph, all_written) if target.guarded else None
        frozen = {node for node in placeholders if self.options.freeze_weights and is_weight(node)} - written
        sizes = Sizes(graph, guarded=target.guarded)
        state.context = Context(graph, fake_mode, sizes, target.refusal, ignores_layout, frozen)

        self.report.refused += hide_invalid_calls(graph)
        run_later_passes()
        state.module.recompile()
        for node in graph.nodes:
            node.meta["module"] = within_model(module_of(node))

        survey, hoisted, roles = capturability.survey(state.context, self._request), state.hoisted, None
        if survey.can_capture and self._request.captures:
            static = {*convention.static_inputs, *range(len(placeholders), len(placeholders) + len(hoisted.derived))}
            roles = capturability.input_roles(graph, target, static, written_inputs, len(hoisted.each_step))
        self._describe_result(state, survey)
        return CompiledGraph(
            state.module, hoisted.prologue, roles, guard, written_inputs, survey.host_updates, self.report
        )

    def _describe_result(self, state: State, survey: capturability.Survey) -> None:
        report, hoisted = self.report, state.hoisted
        report.graph_inputs += [node.name for node in (*hoisted.derived, *hoisted.each_step)]
        report.host_updates = survey.host_updates
        for text in self._target.notes():
            report.note(text)
        for each in survey.fallbacks:
            report.fall_back(each.op, each.reason)
        if self._request.counts:
            totals = costs.lowered_totals(state.graph, self._counted_size, opens_bodies=not self._target.replays_python)
            report.launches_after = totals.launches + sum(map(is_tensor, hoisted.each_step))
            report.bytes_after, report.unfused = totals.bytes_moved, totals.unfused

    def _runner(self, compiled: CompiledGraph, convention: Convention | None = None) -> Function:
        forbid_if_strict(self.options, self.report.fallbacks)

        def after_prologue(run: Function) -> Function:
            return with_prologue(run, compiled.prologue, self._request.prepare) if compiled.prologue else run

        run = executable = heard_by(self._fall_back, self._target.executable(compiled.module))
        if compiled.inputs is not None:
            device = self._target.device()
            run = Replayer(run, compiled.inputs, compiled.guard, device, self._not_captured, self.report.note)
        elif compiled.guard:
            run = compiled.guard.before(run)
        run = after_prologue(run)
        if compiled.host_updates:
            run = _counting_host_updates(run, compiled.host_updates)
        if self._verifier and convention:
            run = self._verifier.inner(run, after_prologue(executable), compiled.guard, self.written_inputs)
            run = heard_by(self._fall_back, run)
        return _called_directly(self._target.on_its_device(run), compiled.written_inputs)

    def _not_captured(self, reason: str) -> None:
        self._fall_back("the whole graph", f"runs uncaptured: {reason}")

    def _fall_back(self, op: str, reason: str) -> None:
        forbid_if_strict(self.options, [Fallback(op, reason)])
        self.report.fall_back(op, reason)
        logger.info("%s: %s", op, reason)


def _spans_devices(module: GraphModule, tensors: Sequence[Tensor]) -> bool:
    """Of Dynamo's graph. A number that it only reads may lie on the host, as a float that varies does."""
    results = [each for each in example(module.graph.output_node().all_input_nodes) if isinstance(each, Tensor)]
    return (
        len({each.device for each in tensors if each.dim() or not each.is_cpu} | {each.device for each in results}) > 1
    )


def forbid_if_strict(options: Options, fallbacks: Sequence[Fallback]) -> None:
    if options.strict and fallbacks:
        raise FallbackError(f"The strict option forbids this fallback. {fallbacks[0].op}: {fallbacks[0].reason}")


@functools.cache
def _warn_of_training() -> None:
    logger.warning('Backend "ascend" was given a graph that %s.', _TRAINING)


def _counting_host_updates(run: Function, updates: int) -> Function:
    def counted(*args: Any) -> Any:
        count("host_updates", updates)
        return run(*args)

    return counted


def _called_directly(run: Function, written_inputs: Sequence[int]) -> Function:
    """What is left of AOTAutograd's wrappers for a graph whose inputs and outputs need no translation."""

    def call(*args: Any) -> Any:
        if torch.is_grad_enabled() or any_autocast_enabled():
            with torch.no_grad(), disable_autocast():
                return call(*args)
        if written_inputs:
            torch.autograd.graph.increment_version([args[index] for index in written_inputs])
        return run(*args)

    return call

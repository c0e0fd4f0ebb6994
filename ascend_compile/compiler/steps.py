"""The passes before AOTAutograd traces a graph and those after it, and what the report says of their result."""

import functools
import time
from collections.abc import Sequence

from torch.fx import GraphModule

from ascend_compile._torch.aot import Convention
from ascend_compile._torch.dynamo import input_name, is_weight
from ascend_compile._torch.tensors import detect_fake_mode
from ascend_compile.compiler import capturability
from ascend_compile.compiler.artifact import CompiledGraph
from ascend_compile.compiler.driver import Finished, Phase, State, Watcher, run_passes
from ascend_compile.compiler.pass_list import pass_list
from ascend_compile.compiler.request import Request
from ascend_compile.compiler.watchers import Dump, Progress
from ascend_compile.diagnostics import costs
from ascend_compile.diagnostics.layer_watcher import LayerWatcher
from ascend_compile.diagnostics.report import Report
from ascend_compile.diagnostics.verify_graph import GraphVerifier
from ascend_compile.passes.invalid_calls import hide_invalid_calls
from ascend_compile.passes.layout import ignores_layout
from ascend_compile.passes.pre_aot.repeats import unfold
from ascend_compile.rewrite.emit import Context
from ascend_compile.rewrite.nodes import base_of, fake, is_tensor, module_of, within_model, written_operands
from ascend_compile.rewrite.sizes import Sizes


def describe_original(request: Request, report: Report, module: GraphModule) -> None:
    report.graph_inputs = list(map(input_name, module.graph.find_nodes(op="placeholder")))
    if request.counts:
        totals = costs.eager_totals(module.graph, _counted_size(request))
        report.launches_before, report.bytes_before = totals.launches, totals.bytes_moved


def _counted_size(request: Request) -> int | None:
    """vLLM traces a step of arbitrary size, so there the report is about a step of one token."""
    return None if request.target.guarded else 1


def before_tracing(request: Request, report: Report, module: GraphModule, verifier: GraphVerifier | None) -> State:
    """Changes Dynamo's graph in place."""
    describe_original(request, report, module)
    state = State(request, report, module, [Progress(), *map(Dump, filter(None, [request.options.dump_dir]))])
    _tell(state.watchers, Finished("dynamo", module, True, None))
    passes = [each for each in pass_list() if each.phase is Phase.PRE_AOT]
    run_passes(passes, state, [*state.watchers, functools.partial(_keep_for_verify, verifier, state, False)])
    module.recompile()
    state.tracing_started = time.perf_counter()
    return state


def after_tracing(
    state: State, functional: GraphModule, convention: Convention, verifier: GraphVerifier | None
) -> CompiledGraph:
    unfold(functional, state.traces)
    state.module, state.convention = functional, convention
    request, graph, target = state.request, state.graph, state.request.target
    watchers: list[Watcher] = [*state.watchers, functools.partial(_keep_for_verify, verifier, state, True)]
    if request.draws:
        draw = LayerWatcher(graph, state.report.steps)
        watchers.append(lambda finished: draw(finished.name) if finished.changed else None)
    _tell(watchers, Finished("aot_autograd", functional, True, time.perf_counter() - state.tracing_started))

    placeholders = graph.find_nodes(op="placeholder")
    fake_mode = detect_fake_mode(fake(list(graph.nodes)))
    assert fake_mode is not None
    written = {base_of(each) for node in graph.nodes for each in written_operands(node)}
    written_inputs = tuple(index for index, node in enumerate(placeholders) if node in written)
    all_written = {*written_inputs, *convention.written_by_wrappers}
    guard = capturability.input_guard(graph, all_written) if target.guarded else None
    frozen = {node for node in placeholders if request.options.freeze_weights and is_weight(node)} - written
    sizes = Sizes(graph, guarded=target.guarded)
    state.context = Context(graph, fake_mode, sizes, target.refusal, ignores_layout, frozen)

    state.report.refused += hide_invalid_calls(graph)
    run_passes([each for each in pass_list() if each.phase is not Phase.PRE_AOT], state, watchers)
    functional.recompile()
    for node in graph.nodes:
        node.meta["module"] = within_model(module_of(node))

    survey, hoisted, roles = capturability.survey(state.context, request), state.hoisted, None
    if survey.can_capture and request.captures:
        static = {*convention.static_inputs, *range(len(placeholders), len(placeholders) + len(hoisted.derived))}
        roles = capturability.input_roles(graph, target, static, written_inputs, len(hoisted.each_step))
    _describe_result(state, survey)
    findings = survey.host_updates, state.report, tuple(state.lowered_calls)
    return CompiledGraph(functional, hoisted.prologue, roles, guard, written_inputs, *findings)


def _tell(watchers: Sequence[Watcher], finished: Finished) -> None:
    for watch in watchers:
        watch(finished)


def _keep_for_verify(verifier: GraphVerifier | None, state: State, is_functional: bool, finished: Finished) -> None:
    # A graph with folded layers cannot run. Their fault would show in the graph that is traced from it.
    if verifier and finished.changed and (is_functional or not state.traces):
        verifier.keep(finished.name, finished.module, is_functional=is_functional)


def _describe_result(state: State, survey: capturability.Survey) -> None:
    request, report, hoisted = state.request, state.report, state.hoisted
    report.graph_inputs += [node.name for node in (*hoisted.derived, *hoisted.each_step)]
    report.host_updates = survey.host_updates
    for text in request.target.notes():
        report.note(text)
    for each in survey.fallbacks:
        report.fall_back(each.op, each.reason)
    if request.counts:
        totals = costs.lowered_totals(
            state.graph, _counted_size(request), opens_bodies=not request.target.replays_python
        )
        report.launches_after = totals.launches + sum(map(is_tensor, hoisted.each_step))
        report.bytes_after, report.unfused = totals.bytes_moved, totals.unfused

"""From Dynamo's graph to a function that runs it: look in the cache, or trace and run the passes."""

import dataclasses
import functools
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from ascend_compile._torch.aot import Convention, TracingError, functionalise, with_separate_storages
from ascend_compile._torch.dynamo import graph_break_reason
from ascend_compile._torch.tensors import inside_transform
from ascend_compile.compiler import capturability, steps
from ascend_compile.compiler.artifact import CompiledGraph
from ascend_compile.compiler.cache import CompileCache
from ascend_compile.compiler.driver import State
from ascend_compile.compiler.request import Request
from ascend_compile.compiler.runner import WHOLE_GRAPH, Function, fall_back, runner_of, unless_eager_must_run
from ascend_compile.diagnostics.counters import count
from ascend_compile.diagnostics.report import Report
from ascend_compile.diagnostics.verify_graph import GraphVerifier
from ascend_compile.rewrite.nodes import example
from ascend_compile.rewrite.snapshot import Snapshot
from ascend_compile.targets.selection import cards_among, tensors_of

logger = logging.getLogger(__name__)

_TRAINING = "records gradients, so it runs in eager PyTorch. For inference, call it under torch.no_grad()"


@dataclass(frozen=True)
class Compilation:
    """What has become of one of Dynamo's graphs."""

    run: Function
    report: Report
    compiled: CompiledGraph | None = None
    from_cache: bool = False
    is_direct: bool = True
    """Whether it runs without AOTAutograd's wrappers, which cannot be stored."""
    exported: bytes | None = None
    """If the request exports, and the graph is direct and compiled as it was asked to be."""
    written_inputs: Collection[int] | None = None
    """Positions among Dynamo's inputs. None if they are not known."""


def compile_graph(request: Request, module: GraphModule, inputs: Sequence[Any]) -> Compilation:
    tensors, options = tensors_of(module), request.options
    leaves_ge = options.graph_mode == "ge" and request.target.guarded and _spans_devices(module, tensors)
    options = dataclasses.replace(options, graph_mode="eager") if leaves_ge else options
    target = dataclasses.replace(request.target, cards=cards_among(tensors), options=options)
    request = dataclasses.replace(request, target=target, exports=request.exports and not leaves_ge)
    made = _compile_or_leave_to_eager(request, module, inputs)
    # The same graph may be compiled elsewhere without these, so the compile cache must not hear of them.
    if leaves_ge:
        fall_back(options, made.report, WHOLE_GRAPH, "runs without GE, which would put all of its tensors on one card")
    if reason := graph_break_reason(module):
        fall_back(options, made.report, "a graph break", reason)
    return made


def load_graph(request: Request, exported: bytes, eager: Function) -> Function:
    """In place of `compile_graph`, with what another compilation of the same request has exported."""
    made = _resume(request, CompiledGraph.from_bytes(exported))
    return unless_eager_must_run(request.options, made.report, made.run, eager)


def plan_graph(request: Request, module: GraphModule, inputs: Sequence[Any]) -> Compilation:
    """Fill in the report for a target that is not present. The result runs the graph in eager PyTorch."""
    report = Report(target=request.target.name, graphs=1)
    if capturability.records_gradients(module):
        return _leave_training_to_eager(request, report, module)
    eager = Snapshot(module)
    try:
        state = steps.before_tracing(request, report, module, None)
        plan, decompositions = functools.partial(_plan_functional, state), request.target.aten_decompositions()
        functionalise(module, with_separate_storages(inputs), plan, decompositions)
    except TracingError as error:
        return _leave_to_eager(request, report, eager, f"runs in eager PyTorch: {error}")
    count("compiles")
    return Compilation(eager, report)


def _plan_functional(state: State, functional: GraphModule, convention: Convention) -> Function:
    return steps.after_tracing(state, functional, convention, None).module.forward


def _compile_or_leave_to_eager(request: Request, module: GraphModule, inputs: Sequence[Any]) -> Compilation:
    report = Report(target=request.target.name, graphs=1)
    if capturability.records_gradients(module):
        return _leave_training_to_eager(request, report, module)
    # A caller that drops Dynamo's guards, as vLLM does, answers for its inputs itself.
    if not request.target.guarded:
        return _compile(request, report, module, inputs)
    eager = Snapshot(module)
    if inside_transform():
        return Compilation(unless_eager_must_run(request.options, report, None, eager), report)
    try:
        made = _compile(request, report, module, with_separate_storages(inputs))
    except TracingError as error:
        return _leave_to_eager(request, report, eager, f"runs in eager PyTorch: {error}")
    return dataclasses.replace(made, run=unless_eager_must_run(request.options, made.report, made.run, eager))


def _compile(request: Request, report: Report, module: GraphModule, inputs: Sequence[Any]) -> Compilation:
    cache = CompileCache.of(module, request)
    if cache and (cached := cache.load()):
        return _resume(request, cached)
    verifier = GraphVerifier(module, request.target, report) if request.options.verify else None
    state, results = steps.before_tracing(request, report, module, verifier), []

    def compile_functional(functional: GraphModule, convention: Convention) -> Function:
        results.append(_finish(state, steps.after_tracing(state, functional, convention, verifier), cache, verifier))
        return results[-1].run

    wrapped = functionalise(module, inputs, compile_functional, request.target.aten_decompositions())
    count("compiles")
    run = results[-1].run if results[-1].is_direct else wrapped
    return dataclasses.replace(results[-1], run=verifier.outer(run) if verifier else run)


def _finish(
    state: State, compiled: CompiledGraph, cache: CompileCache | None, verifier: GraphVerifier | None
) -> Compilation:
    """It is stored first, since the target may change a graph as it makes it executable."""
    request, convention = state.request, state.convention
    if convention.direct and cache:
        cache.store(compiled, guarded=request.target.guarded)
    exported = compiled.to_bytes() if convention.direct and request.exports else None
    written = {*compiled.written_inputs, *convention.written_by_wrappers} if convention.same_inputs else None
    run = runner_of(request, compiled, verifier, written)
    return Compilation(run, state.report, compiled, False, convention.direct, exported, written)


def _resume(request: Request, stored: CompiledGraph) -> Compilation:
    count("cache_hits")
    exported = stored.to_bytes() if request.exports else None
    return Compilation(runner_of(request, stored), stored.report, stored, True, True, exported, stored.written_inputs)


def _leave_training_to_eager(request: Request, report: Report, module: GraphModule) -> Compilation:
    steps.describe_original(request, report, module)
    made = _leave_to_eager(request, report, module.forward, _TRAINING)
    _warn_of_training()
    count("compiles")
    return made


def _leave_to_eager(request: Request, report: Report, eager: Function, reason: str) -> Compilation:
    fall_back(request.options, report, WHOLE_GRAPH, reason)
    report.launches_after, report.bytes_after = report.launches_before, report.bytes_before
    return Compilation(eager, report)


def _spans_devices(module: GraphModule, tensors: Sequence[Tensor]) -> bool:
    """Of Dynamo's graph. A number that it only reads may lie on the host, as a float that varies does."""
    results = [each for each in example(module.graph.output_node().all_input_nodes) if isinstance(each, Tensor)]
    return (
        len({each.device for each in tensors if each.dim() or not each.is_cpu} | {each.device for each in results}) > 1
    )


@functools.cache
def _warn_of_training() -> None:
    logger.warning('Backend "ascend" was given a graph that %s.', _TRAINING)

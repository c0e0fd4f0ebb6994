"""Make a compiled graph into the function that is called: with its prologue, its guard and its replayer."""

import logging
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch

from ascend_compile._torch.operators import any_autocast_enabled, disable_autocast
from ascend_compile._torch.tensors import inside_transform
from ascend_compile.compiler.artifact import CompiledGraph
from ascend_compile.compiler.request import Request
from ascend_compile.diagnostics.counters import count
from ascend_compile.diagnostics.report import Fallback, Report
from ascend_compile.diagnostics.verify_graph import GraphVerifier
from ascend_compile.errors import FallbackError
from ascend_compile.options import Options
from ascend_compile.runtime.fallbacks import heard_by
from ascend_compile.runtime.guard import GuardError
from ascend_compile.runtime.prologue import with_prologue
from ascend_compile.runtime.replay import Replayer

logger = logging.getLogger(__name__)

Function = Callable[..., Any]

WHOLE_GRAPH = "the whole graph"
_TRANSFORMED = "it is called inside a torch.func transform or a dual level, which the compiled graph would ignore"


def forbid_if_strict(options: Options, fallbacks: Sequence[Fallback]) -> None:
    if options.strict and fallbacks:
        raise FallbackError(f"The strict option forbids this fallback. {fallbacks[0].op}: {fallbacks[0].reason}")


def fall_back(options: Options, report: Report, op: str, reason: str) -> None:
    forbid_if_strict(options, [Fallback(op, reason)])
    report.fall_back(op, reason)
    logger.info("%s: %s", op, reason)


def runner_of(
    request: Request,
    compiled: CompiledGraph,
    verifier: GraphVerifier | None = None,
    written_inputs: Collection[int] | None = None,
) -> Function:
    """The verifier needs to know which of Dynamo's inputs are written."""
    target, report = request.target, compiled.report
    forbid_if_strict(request.options, report.fallbacks)
    listener = partial(fall_back, request.options, report)
    run = executable = heard_by(listener, target.executable(compiled.module))
    if compiled.inputs is not None:
        not_captured = partial(_not_captured, request.options, report)
        run = Replayer(run, compiled.inputs, compiled.guard, target.device(), not_captured, report.note)
    elif compiled.guard:
        run = compiled.guard.before(run)
    run = _after_prologue(request, compiled, run)
    if compiled.host_updates:
        run = _counting_host_updates(run, compiled.host_updates)
    if verifier:
        uncaptured = _after_prologue(request, compiled, executable)
        run = heard_by(listener, verifier.inner(run, uncaptured, compiled.guard, written_inputs))
    return _called_directly(target.on_its_device(run), compiled.written_inputs)


def unless_eager_must_run(options: Options, report: Report, compiled: Function | None, eager: Function) -> Function:
    def call(*args: Any) -> Any:
        try:
            if compiled and not inside_transform():
                return compiled(*args)
            reason = _TRANSFORMED
        except GuardError as error:
            reason = str(error)
        fall_back(options, report, WHOLE_GRAPH, f"runs in eager PyTorch: {reason}")
        return eager(*args)

    return call


def _not_captured(options: Options, report: Report, reason: str) -> None:
    fall_back(options, report, WHOLE_GRAPH, f"runs uncaptured: {reason}")


def _after_prologue(request: Request, compiled: CompiledGraph, run: Function) -> Function:
    return with_prologue(run, compiled.prologue, request.prepare) if compiled.prologue else run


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

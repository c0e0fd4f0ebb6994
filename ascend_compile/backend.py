"""What `torch.compile(backend="ascend")` and `explain` call."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from ascend_compile._torch.dynamo import compile_apart, leaving_no_weak_references, noting_graph_breaks
from ascend_compile._torch.precompile import is_compiling_ahead_of_time
from ascend_compile.compiler.ahead_of_time import SavedGraph
from ascend_compile.compiler.pass_list import parse_options
from ascend_compile.compiler.pipeline import compile_graph, plan_graph
from ascend_compile.compiler.request import Request
from ascend_compile.compiler.runner import forbid_if_strict
from ascend_compile.diagnostics.report import Report
from ascend_compile.diagnostics.units import describe_call, name_of
from ascend_compile.targets.selection import cards_among, device_types, require_device, select_target, tensors_of


def ascend(
    module: GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """The backend. It takes and ignores `mode`, Inductor's presets, which libraries pass by default."""
    places = [*inputs, *cards_among(tensors_of(module))]
    target = select_target(parse_options(options), places, guarded=True)
    require_device(target, places)
    if is_compiling_ahead_of_time():
        return SavedGraph.compile(module, inputs, target, options or {})
    return compile_graph(Request(target), module, inputs).run


def explainer(model: Callable[..., Any], given: Mapping[str, Any] | None) -> Callable[..., Report]:
    options = dataclasses.replace(parse_options(given), cache_dir=None)

    def explain(*args: Any, **kwargs: Any) -> Report:
        compilations = []

        def backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            places = [*inputs, *cards_among(tensors_of(module))]
            target = select_target(options, places, guarded=True)
            present = target.device_type in (device_types(places) or {"cpu"})
            request = Request(target, counts=True, draws=True)
            compilations.append((compile_graph if present else plan_graph)(request, module, inputs))
            return compilations[-1].run

        with noting_graph_breaks() as graph_breaks, leaving_no_weak_references():
            compile_apart(model, backend=backend, dynamic=False)(*args, **kwargs)
        report = Report(model=name_of(model), workload=describe_call(args, kwargs))
        for compilation in compilations:
            report.absorb(compilation.report)
        for reason in graph_breaks:
            report.fall_back("a graph break", reason)
        forbid_if_strict(options, report.fallbacks)
        return report

    return explain

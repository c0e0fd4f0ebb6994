"""What `torch.compile(backend="ascend")` and `explain` call."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from ascend_compile._torch.dynamo import compile_apart, graph_break_reason
from ascend_compile.compiler.pass_list import parse_options
from ascend_compile.compiler.pipeline import Compilation
from ascend_compile.compiler.request import Request
from ascend_compile.diagnostics.report import Report
from ascend_compile.errors import AscendCompileError
from ascend_compile.options import Options
from ascend_compile.targets.cpu import CpuTarget
from ascend_compile.targets.npu import NpuTarget
from ascend_compile.targets.target import Target


def ascend(
    module: GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """The backend. It takes and ignores `mode`, Inductor's presets, which libraries pass by default."""
    target = select_target(parse_options(options), inputs, guarded=True)
    require_device(target, inputs)
    return Compilation(Request(target)).compile(module, inputs)


def _device_types(inputs: Sequence[Any]) -> set[str]:
    return {each.device.type for each in inputs if isinstance(each, Tensor)}


def select_target(options: Options, inputs: Sequence[Any], *, guarded: bool) -> Target:
    if options.target == "npu" or (options.target == "auto" and "npu" in _device_types(inputs)):
        return NpuTarget(options, guarded=guarded)
    if options.graph_mode == "ge":
        raise ValueError(
            'graph_mode "ge" is torchair\'s, and needs the NPU target. On a CPU use "aclgraph" or "eager".'
        )
    return CpuTarget(options, guarded=guarded)


def require_device(target: Target, inputs: Sequence[Any]) -> None:
    devices = _device_types(inputs)
    if devices - {"cpu", target.device_type} or (devices and target.device_type not in devices):
        raise AscendCompileError(
            f"The target is {target.device_type!r}, but the model's tensors are on {', '.join(sorted(devices))}. "
            'Backend "ascend" serves Ascend NPUs and CPUs; explain() plans for an NPU on any machine.'
        )


def explainer(model: Callable[..., Any], given: Mapping[str, Any] | None) -> Callable[..., Report]:
    options = dataclasses.replace(parse_options(given), cache_dir=None)

    def explain(*args: Any, **kwargs: Any) -> Report:
        compilations = []

        def backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            target = select_target(options, inputs, guarded=True)
            compilation = Compilation(Request(target, counts=True, draws=True))
            present = target.device_type in (_device_types(inputs) or {"cpu"})
            compiled = compilation.compile(module, inputs) if present else compilation.plan(module, inputs)
            if reason := graph_break_reason(module):
                compilation.report.fall_back("a graph break", reason)
            compilations.append(compilation)
            return compiled

        compile_apart(model, backend=backend, dynamic=False)(*args, **kwargs)
        report = Report()
        for compilation in compilations:
            report.absorb(compilation.report)
        return report

    return explain

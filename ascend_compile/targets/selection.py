"""Choose the target for a graph's inputs."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ascend_compile.errors import AscendCompileError
from ascend_compile.options import Options
from ascend_compile.targets.cpu import CpuTarget
from ascend_compile.targets.npu import NpuTarget
from ascend_compile.targets.target import Target


def device_types(inputs: Sequence[Any]) -> set[str]:
    return {each.device.type for each in inputs if isinstance(each, Tensor)}


def select_target(options: Options, inputs: Sequence[Any], *, guarded: bool) -> Target:
    if options.target == "npu" or (options.target == "auto" and "npu" in device_types(inputs)):
        return NpuTarget(options, guarded=guarded)
    if options.graph_mode == "ge":
        raise ValueError(
            'graph_mode "ge" is torchair\'s, and needs the NPU target. On a CPU use "aclgraph" or "eager".'
        )
    return CpuTarget(options, guarded=guarded)


def require_device(target: Target, inputs: Sequence[Any]) -> None:
    devices = device_types(inputs)
    if devices - {"cpu", target.device_type} or (devices and target.device_type not in devices):
        raise AscendCompileError(
            f"The target is {target.device_type!r}, but the model's tensors are on {', '.join(sorted(devices))}. "
            'Backend "ascend" serves Ascend NPUs and CPUs; explain() plans for an NPU on any machine.'
        )

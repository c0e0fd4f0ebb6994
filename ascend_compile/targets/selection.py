"""Choose the target for a graph's tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ascend_compile._torch.tensors import tree_leaves
from ascend_compile.errors import AscendCompileError
from ascend_compile.options import Options
from ascend_compile.rewrite.nodes import example
from ascend_compile.targets.cpu import CpuTarget
from ascend_compile.targets.npu import NpuTarget
from ascend_compile.targets.target import Target


def tensors_of(module: GraphModule) -> list[Tensor]:
    """Every one in Dynamo's graph, as a fake."""
    return [each for each in tree_leaves(example(list(module.graph.nodes))) if isinstance(each, Tensor)]


def cards_among(tensors: Sequence[Tensor]) -> list[torch.device]:
    """They count among a graph's inputs, since it may move all of those from the host."""
    return sorted({each.device for each in tensors if each.device.type == NpuTarget.device_type}, key=str)


def device_types(inputs: Sequence[Any]) -> set[str]:
    devices = [each.device if isinstance(each, Tensor) else each for each in inputs]
    return {each.type for each in devices if isinstance(each, torch.device)}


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

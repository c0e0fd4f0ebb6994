"""The CPU target: native kernels, and graphs with the semantics of ACL graphs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from ascend_compile.ops import Op
from ascend_compile.registration import import_modules_of
from ascend_compile.rewrite.emit import Context
from ascend_compile.rewrite.nodes import arguments
from ascend_compile.runtime.device import Device
from ascend_compile.targets.cpu.graph import DEVICE, run_lowered
from ascend_compile.targets.cpu.operands import FIRST_RESULT_ONLY
from ascend_compile.targets.lowering import Lowering, lowerings_of
from ascend_compile.targets.target import Target

import_modules_of(f"{__name__}.lowerings")


@functools.cache
def native_kernel(op: Op) -> Callable[..., Any]:
    """Our own lowering of an op, for callers outside a graph."""
    return next(each.run for each in lowerings_of(op, "cpu") if each.is_built_in)


class CpuTarget(Target):
    name = device_type = "cpu"
    replays_python = True

    def lower(self, context: Context, routes: Mapping[Node, Lowering]) -> None:
        for node, lowering in routes.items():
            node.args, node.kwargs = tuple(arguments(node)), {}
            node.meta.update(op=node.target, lowering=lowering)
            node.target = lowering.run
            if lowering.function in FIRST_RESULT_ONLY and all(user.args[1:] == (0,) for user in node.users):
                node.target = FIRST_RESULT_ONLY[lowering.function]

    def executable(self, module: GraphModule) -> Callable[..., Any]:
        return functools.partial(run_lowered, module)

    def device(self) -> Device:
        return DEVICE

    def _name_of_decomposition(self, op: Op, parts: Sequence[Lowering]) -> str:
        """Our kernels are named after their ops, so the list of parts would say nothing new."""
        has_kernel = any(each.name == op.name for each in self.lowerings(op))
        is_plain = all(each.is_built_in for each in parts) and not has_kernel
        return op.name if is_plain else super()._name_of_decomposition(op, parts)

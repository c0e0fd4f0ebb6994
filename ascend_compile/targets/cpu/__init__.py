"""The CPU target: native kernels, and graphs with the semantics of ACL graphs."""

from collections.abc import Sequence
from typing import Any

from ascend_compile.ops import OPS, Call
from ascend_compile.report import Report
from ascend_compile.rewrite.emit import Context
from ascend_compile.rewrite.nodes import fake
from ascend_compile.runtime.lowering import Lowering
from ascend_compile.runtime.target import Device, Target
from ascend_compile.targets.cpu.graph import DEVICE
from ascend_compile.targets.cpu.kernels import LOWERINGS


class CpuTarget(Target):
    name = device_type = "cpu"

    def lowerings(self, call: Call) -> Sequence[Lowering]:
        return [LOWERINGS[call.op]]

    def lower(self, context: Context, report: Report) -> None:
        for node in context.graph.nodes:
            if op := OPS.get(node.target):
                chosen = self.choose(Call(op, fake(node.args)))
                if isinstance(chosen, str):
                    report.fall_back(repr(op), f"runs as its PyTorch reference: {chosen}")
                else:
                    node.target = chosen.run
                    report.routes[chosen.name] += 1

    def identity(self) -> Any:
        return self.name

    def device(self) -> Device:
        return DEVICE

"""The CPU target: native kernels, and graphs with the semantics of ACL graphs."""

from collections.abc import Iterator, Sequence
from typing import Any

from ascend_compile.ops import OPS, Call
from ascend_compile.diagnostics.report import Report
from ascend_compile.rewrite.emit import Context
from ascend_compile.rewrite.nodes import fake
from ascend_compile.targets.lowering import Lowering
from ascend_compile.targets.target import Device, Target
from ascend_compile.targets.cpu.graph import DEVICE
from ascend_compile.targets.cpu.kernels import LOWERINGS


class CpuTarget(Target):
    name = device_type = "cpu"
    replays_python = True

    def lowerings(self, call: Call) -> Sequence[Lowering]:
        return [LOWERINGS[call.op]]

    def serving(self, call: Call) -> Iterator[Lowering]:
        """Every op has a kernel, so none is taken apart."""
        return (each for each in self.lowerings(call) if not self._refusal(each, call))

    def lower(self, context: Context, report: Report) -> None:
        for node in context.graph.nodes:
            if (op := OPS.get(node.target)) and (chosen := self.choose_and_report(Call(op, fake(node.args)), report)):
                node.meta["op"], node.target = node.target, chosen.run

    def identity(self) -> Any:
        return self.name

    def device(self, index: int | None) -> Device:
        return DEVICE

"""While an engine rehearses, its graphs are compiled and the model runs without them. So no kernel runs untried."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ascend_compile import ops
from ascend_compile.compiler.pipeline import Compilation
from ascend_compile.targets import packages
from ascend_compile.targets.lowered_calls import LoweredCall
from ascend_compile.targets.lowering import op_named
from ascend_compile.targets.npu import NpuTarget
from ascend_compile.targets.served import PAGED_ATTENTIONS
from ascend_compile.targets.target import Target


class ServedCall(NamedTuple):
    call: LoweredCall
    target: Target
    most_requests: int

    @property
    def op(self) -> ops.Op:
        return op_named(self.call.op)

    @property
    def kernel(self) -> str:
        """The name under which it is withheld if it fails. Attention with its KV write, or for prompts, has its own."""
        op, route, target = self.op, self.call.route, self.target
        assert isinstance(target, NpuTarget)
        if op is ops.decode_attention:
            return self.call.op
        is_ours = any(each.name == route and each.package == packages.TRITON for each in target.lowerings(op))
        return target.name_of_form(route) if op in PAGED_ATTENTIONS and is_ours else route


def served_calls(compilation: Compilation, target: Target, most_requests: int) -> list[ServedCall]:
    calls = compilation.compiled.lowered_calls if compilation.compiled else ()
    return [ServedCall(each, target, most_requests) for each in calls]


def kernels_of(calls: Iterable[ServedCall]) -> set[str]:
    """A graph is compiled again if one of these is dropped."""
    return {name for each in calls for name in (each.kernel, each.call.route)}


@dataclass
class Rehearsal:
    untried: list[ServedCall] = field(default_factory=list)
    reports: dict[Hashable, Callable[[], None]] = field(default_factory=dict)
    """Each publishes the last compilation of one graph, once its kernels have passed."""

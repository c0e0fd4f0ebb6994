"""The option `verify`: on a graph's first call, compare it with Dynamo's graph, and each op with its reference."""

import functools
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ascend_compile._torch.aot import auto_functionalized_v2, has_effects
from ascend_compile._torch.tensors import is_plain, storage_id, tree_leaves
from ascend_compile.diagnostics.report import Report
from ascend_compile.diagnostics.verify_ops import error_of, verified
from ascend_compile.errors import VerificationError
from ascend_compile.ops import OPS, Call
from ascend_compile.ops.definition import TOLERANCE
from ascend_compile.rewrite.nodes import arguments, fake, source_line
from ascend_compile.rewrite.snapshot import Snapshot
from ascend_compile.runtime.guard import InputGuard
from ascend_compile.targets.target import Target

logger = logging.getLogger(__name__)

Function = Callable[..., Any]

_MOST_COPIED_BYTES = 1 << 30
# Roundings add up over a graph, so it may be this many times further from eager than one op from its reference.
_GRAPH_OVER_OP = 4
# Where kernels round differently, an argmax or a comparison may fall the other way in this share of its elements.
_DISCRETE_SHARE = 0.25


@dataclass(frozen=True)
class _Outcome:
    outputs: list[Any]
    inputs: Sequence[Any]
    is_copy: Sequence[bool]


class GraphVerifier:
    """Keeps the graph as each pass leaves it, to name the first that changes its results."""

    def __init__(self, module: GraphModule, target: Target, report: Report) -> None:
        self._target, self._report, self._original = target, report, Snapshot(module)
        self._before_tracing: list[tuple[str, Snapshot]] = []
        self._functional: list[tuple[str, Snapshot]] = []
        self._stand_in: Function | None = None

    def keep(self, name: str, module: GraphModule, *, is_functional: bool) -> None:
        (self._functional if is_functional else self._before_tracing).append((name, Snapshot(module)))

    def inner(
        self, run: Function, uncaptured: Function, guard: InputGuard | None, written: Collection[int] | None
    ) -> Function:
        """For the functional graph's callers. `written` is None if its inputs are not those of Dynamo's graph."""
        self._uncaptured, self._guard, self._written = uncaptured, guard, written
        return lambda *args: (self._stand_in or run)(*args)

    def outer(self, compiled: Function) -> Function:
        """`compiled` calls what `inner` gave, and stands for Dynamo's graph."""
        passed = False

        def call(*args: Any) -> Any:
            nonlocal passed
            if passed:
                return compiled(*args)
            difference = self._whole_graph_difference(compiled, args)
            # An op that is wrong makes the graph wrong too, and its error says more.
            results = self._through(self._with_checked_ops(), compiled, *args)
            if difference:
                raise VerificationError(difference)
            passed = True
            return results

        return call

    def _through(self, functional: Function, compiled: Function, *args: Any) -> Any:
        self._stand_in = self._guard.before(functional) if self._guard else functional
        try:
            return compiled(*args)
        finally:
            self._stand_in = None

    @property
    def _lowering_index(self) -> int:
        return [name for name, _ in self._functional].index("lower")

    @property
    def _unlowered(self) -> Snapshot:
        return self._functional[self._lowering_index - 1][1]

    def _with_checked_ops(self) -> Function:
        """A copy of the graph in which each of our ops compares its lowering with its reference."""
        twin = Snapshot(self._unlowered.module)
        for node in twin.graph.nodes:
            if (call := Call.of(node)) and not isinstance(route := self._target.choose(call), str):
                label = f"{node.name}, lowered to {route.name} ({source_line(node)}),"
                node.args, node.kwargs = tuple(arguments(node)), {}
                node.target = verified(call.op, self._target.standalone(route), label)
        return twin

    def _whole_graph_difference(self, compiled: Function, args: Sequence[Any]) -> str | None:
        if reason := self._reason_to_skip(args):
            self._skip(reason)
            return None
        expected = self._outcome(self._original, args)

        def difference_of(function: Function) -> str | None:
            return self._difference(self._outcome(function, args), expected)

        if not (difference := difference_of(functools.partial(self._through, self._uncaptured, compiled))):
            return None
        if any("c10d" in str(node.target) or "all_reduce" in str(node.target) for node in self._unlowered.graph.nodes):
            return (
                f"The compiled graph differs from eager PyTorch: {difference}. One rank alone cannot look for the pass."
            )
        if difference_of(self._original):
            self._skip("the graph gives other results at each call in eager PyTorch too")
            return None
        candidates: list[tuple[str, Function]] = list(self._before_tracing)
        for index, (name, snapshot) in enumerate(self._functional[:-1]):
            run = snapshot if index < self._lowering_index else self._target.executable(snapshot.module)
            candidates.append((name, functools.partial(self._through, run, compiled)))
        culprit = next((name for name, run in candidates if difference_of(run)), self._functional[-1][0])
        if culprit == "lower" and any(op and op.real_rows for op in map(OPS.get, self._targets())):
            self._skip("attention may leave any values in the rows of padding")
            return None
        return f"The pass {culprit} is the first that changes what the graph computes: {difference}"

    def _targets(self) -> list[Any]:
        return [node.target for node in self._unlowered.graph.nodes]

    def _skip(self, reason: str) -> None:
        self._report.note(text := f"verify has checked each op, and not the whole graph, because {reason}.")
        logger.warning(text)

    def _reason_to_skip(self, args: Sequence[Any]) -> str | None:
        traced = self._functional[0][1].graph
        if has_effects(traced):
            return "the graph has side effects, which must happen once"
        if not self._target.guarded and traced.find_nodes(op="call_function", target=auto_functionalized_v2):
            return "the graph calls ops of vLLM's that write state which we cannot copy"
        if not all(is_plain(each) for each in self._maybe_written(args)):
            return "an input that it may write is not a plain tensor"
        sizes = {storage_id(each): each.untyped_storage().nbytes() for each in self._maybe_written(args)}
        too_large = sum(sizes.values()) > _MOST_COPIED_BYTES
        return "the inputs that it writes are over 1 GiB, which is too much to copy" if too_large else None

    def _maybe_written(self, args: Sequence[Any]) -> list[Tensor]:
        chosen = args if self._written is None else [args[index] for index in self._written]
        return [each for each in chosen if isinstance(each, Tensor)]

    def _outcome(self, function: Function, args: Sequence[Any]) -> _Outcome:
        """Of a call that leaves the arguments and the random number generators as they were."""
        copies = {storage_id(each): each.untyped_storage().clone() for each in self._maybe_written(args)}

        def copied(value: Any) -> Any:
            if not is_plain(value) or storage_id(value) not in copies:
                return value
            return value.new_empty(0).set_(
                copies[storage_id(value)], value.storage_offset(), value.shape, value.stride()
            )

        inputs = list(map(copied, args))
        cards = {each.device.index for each in args if isinstance(each, Tensor) and each.device.type == "npu"}
        with (
            torch.random.fork_rng(cards, device_type=self._target.device_type),
            torch.set_grad_enabled(torch.is_grad_enabled()),
        ):
            outputs = tree_leaves(function(*inputs))
        return _Outcome(outputs, inputs, [ours is not given for ours, given in zip(inputs, args, strict=True)])

    def _difference(self, actual: _Outcome, expected: _Outcome) -> str | None:
        names = self._report.graph_inputs
        outputs = enumerate(zip(actual.outputs, expected.outputs, strict=True))
        inputs = zip(names, actual.is_copy, actual.inputs, expected.inputs, strict=False)
        pairs = [
            *((f"output {index}", ours, theirs, True) for index, (ours, theirs) in outputs),
            *((f"the input {name}", ours, theirs, False) for name, is_copy, ours, theirs in inputs if is_copy),
        ]
        for name, ours, theirs, is_output in pairs:
            if reason := self._value_difference(ours, theirs, is_output):
                return f"{name} {reason}"
        shares_otherwise = self._target.guarded and _sharing(actual) != _sharing(expected)
        return "its outputs and inputs share other memory than in eager PyTorch" if shares_otherwise else None

    def _value_difference(self, actual: Any, expected: Any, is_output: bool) -> str | None:
        if not is_plain(actual) or not is_plain(expected) or actual.is_meta:
            are_integers = isinstance(actual, int) and isinstance(expected, int)
            return f"is {actual}, and should be {expected}" if are_integers and actual != expected else None
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return f"is {actual.dtype} {list(actual.shape)}, and should be {expected.dtype} {list(expected.shape)}"
        actual, expected = (
            torch.view_as_real(each.resolve_conj()) if each.is_complex() else each
            for each in (actual.cpu(), expected.cpu())
        )
        if actual.is_floating_point():
            error = error_of(actual, expected)
            return (
                f"is off by {error:.3g} of its largest value, and {self._tolerance:.3g} is allowed"
                if error > self._tolerance
                else None
            )
        may_flip = (is_output or actual.dtype == torch.int8) and any(each in OPS for each in self._targets())
        wrong, allowed = int((actual != expected).sum()), max(1, _DISCRETE_SHARE * actual.numel()) * may_flip
        return f"differs in {wrong} of {actual.numel()} elements" if wrong > allowed else None

    @functools.cached_property
    def _tolerance(self) -> float:
        """That of the least precise step anywhere in the graph."""
        nodes = list(self._unlowered.graph.nodes)
        dtypes = {each.dtype for each in tree_leaves(fake(nodes)) if isinstance(each, Tensor)}
        of_ops = [call.tolerance for call in map(Call.of, nodes) if call]
        # One step of int8 is about one of bfloat16.
        of_dtypes = [TOLERANCE.get(torch.bfloat16 if each == torch.int8 else each, 0) for each in dtypes]
        return _GRAPH_OVER_OP * max(*of_ops, *of_dtypes, TOLERANCE[torch.float32])


def _sharing(outcome: _Outcome) -> list[int]:
    """For each tensor, the first that has its storage."""
    tensors = [each for each in (*outcome.inputs, *outcome.outputs) if is_plain(each) and each.numel()]
    storages = list(map(storage_id, tensors))
    return list(map(storages.index, storages))

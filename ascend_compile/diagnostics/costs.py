"""Count a graph's launches, and the bytes that they read and write as if no cache of the processor kept any."""

import logging
import math
import operator
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate

from ascend_compile._torch.dynamo import entering, nodes_with_autocasts
from ascend_compile._torch.operators import OpOverload, schema
from ascend_compile._torch.symbolic import hint_of
from ascend_compile._torch.tensors import is_plain, tree_leaves
from ascend_compile.diagnostics.report import Unfused
from ascend_compile.ops import OPS
from ascend_compile.ops.cost import COSTS, Cost, Operands, expert_reads
from ascend_compile.rewrite.nodes import calls, example, fake, is_aten, is_tensor, launches_kernel, source_line
from ascend_compile.rewrite.storage import current_value
from ascend_compile.targets.dry_run import DryRun, Launch

logger = logging.getLogger(__name__)

IS_BOOKKEEPING = "is_bookkeeping"
"""Marks a node that a caller has added to Dynamo's graph only to tell tracing what is written."""

# These read as much of their first operand as they give.
_LOOK_UPS = ("embedding", "index", "index_select", "gather")
# By name, since one of these exists only where transformers is loaded.
_GROUPED_MATMULS = {"_grouped_mm": ("self", "mat2"), "grouped_mm_fallback": ("input", "weight")}


@dataclass
class Totals:
    launches: int = 0
    bytes_moved: int = 0
    unfused: list[Unfused] = field(default_factory=list)


def eager_totals(graph: Graph, size: int | None) -> Totals:
    """What Dynamo's graph launches in eager PyTorch. `size` stands for every symbolic size, if it is given."""
    counter, totals = _Counter(DryRun(size)), Totals()
    for node, autocasts in nodes_with_autocasts(graph):
        if node.op in ("call_function", "call_method") and not node.meta.get(IS_BOOKKEEPING):
            with entering(autocasts):
                args, kwargs, result = example((node.args, node.kwargs, node))
                launches, moved = counter.of_call(node, args, kwargs, result, repr(autocasts))
            totals.launches += launches
            totals.bytes_moved += moved
    return totals


def lowered_totals(graph: Graph, size: int | None, *, opens_bodies: bool) -> Totals:
    """With `opens_bodies`, an operator that only wraps a function counts as what that function launches."""
    counter, totals = _Counter(DryRun(size, opens_bodies=opens_bodies)), Totals()
    for node in graph.nodes:
        # A reshape is a copy where its operand's strides allow no view.
        if launches_kernel(node) or calls(node, torch.ops.aten.reshape.default):
            args, kwargs = map_arg(
                (node.args, node.kwargs), lambda each: current_value(each) if is_tensor(each) else fake(each)
            )
            launches, moved = counter.of_call(node, args, kwargs, fake(node))
            totals.launches += launches
            totals.bytes_moved += moved
            if launches and is_aten(node) and "lowering" not in node.meta:
                totals.unfused.append(Unfused(str(node.target), source_line(node), launches, moved))
    return totals


def rough_totals(graph: Graph) -> Totals:
    """Of a lowered graph, with no dry run: each call counts as one launch."""
    nodes = list(filter(launches_kernel, graph.nodes))
    calls_made = (Launch(node.meta.get("op", node.target), *fake((node.args, node.kwargs, node))) for node in nodes)
    return Totals(len(nodes), sum(map(_bytes_of_launch, calls_made)))


class _Counter:
    """Layers repeat their calls, so each kind of call has one dry run."""

    def __init__(self, dry_run: DryRun) -> None:
        self._dry_run, self._known = dry_run, dict[Hashable, tuple[int, int]]()

    def of_call(self, node: Node, args: Any, kwargs: Any, result: Any, setting: str = "") -> tuple[int, int]:
        """Its launches and its bytes."""
        tensors = _tensors((args, kwargs, result))
        if not tensors or (node.target is operator.getitem and not isinstance(args[0], Tensor)):
            return 0, 0
        if not all(map(is_plain, tensors)):
            return 1, _bytes(tensors)
        key = (node.target, setting, repr(map_aggregate((args, kwargs), _signature)))
        if key not in self._known:
            self._known[key] = self._count(node, args, kwargs, result)
        return self._known[key]

    def _count(self, node: Node, args: Any, kwargs: Any, result: Any) -> tuple[int, int]:
        function: Any = node.target if node.op == "call_function" else getattr(Tensor, str(node.target), None)
        try:
            launches = self._dry_run.launches(function, args, kwargs)
        except Exception:
            # Such as a call whose shape depends on data. The call itself is not at fault.
            logger.debug("%s does not run on fake tensors, and counts as one launch", node.name, exc_info=True)
            gives_number = result is not None and not _tensors(result)
            return (0, 0) if gives_number else (1, _bytes((args, kwargs, result)))
        moved = sum(_bytes_of_launch(each) for each in launches if each.operator)
        if any(each.operator is None for each in launches):
            # The native kernels of one op, taken together, move what that op does.
            moved += _bytes_of_launch(Launch(node.meta["op"], *self._dry_run.concrete((args, kwargs, result))))
        return sum(_cost_of(each.operator).launches(_operands(each)) for each in launches), moved


def _signature(value: Any) -> Any:
    return (value.dtype, value.device, value.shape, value.stride()) if isinstance(value, Tensor) else value


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _number(size: Any) -> int:
    return int(hint_of(size) or 0)


def _bytes(values: Any) -> int:
    """What is broadcast counts once."""
    return sum(
        each.element_size()
        * math.prod(_number(size) for size, stride in zip(each.shape, each.stride(), strict=True) if _number(stride))
        for each in _tensors(values)
        if each.layout == torch.strided and not each.is_nested
    )


def _name(launched: Any) -> str:
    return str(getattr(launched, "__name__", "")).split(".")[0]


def _cost_of(launched: Any) -> Cost:
    if names := _GROUPED_MATMULS.get(_name(launched)):
        return Cost(expert_reads(lambda operands: operands[names[0]].shape[0], names[1]))
    return COSTS.get(launched) or Cost()


def _operands(launch: Launch) -> dict[str, Any]:
    if not isinstance(launch.operator, OpOverload):
        return {"all": (launch.args, launch.kwargs)}
    parameters = schema(launch.operator).arguments
    given = dict(zip((each.name for each in parameters), launch.args, strict=False))
    return {**{each.name: each.default_value for each in parameters}, **given, **(launch.kwargs or {})}


def _shapes(operands: Mapping[str, Any]) -> Operands:
    """With plain sizes, on which arithmetic adds no guard."""

    def shape_of(value: Any) -> Any:
        return SimpleNamespace(shape=list(map(_number, value.shape))) if isinstance(value, Tensor) else value

    return {name: map_aggregate(each, shape_of) for name, each in operands.items()}


def _bytes_of_launch(launch: Launch) -> int:
    operands, written, results = _operands(launch), _written(launch.operator), _new_results(launch)
    # An operand that is given twice, as MLA's keys and values are, is read once.
    distinct = {id(each): name for name, each in reversed(operands.items())}.values()
    moved = {name: float(_bytes(operands[name])) for name in distinct}
    cost = _cost_of(launch.operator)
    fractions = cost.fractions_read(_shapes(operands)) if cost.fractions_read else {}
    # A write to part of a tensor moves no more than it was given.
    fresh = max((size for name, size in moved.items() if name not in written), default=0) or math.inf
    for name in moved:
        moved[name] = (
            min(moved[name], fresh) if name in written - fractions.keys() else moved[name] * fractions.get(name, 1)
        )
    if _name(launch.operator) in _LOOK_UPS:
        moved[next(iter(operands))] = _bytes(results)
    return int(sum(moved.values())) + _bytes(results)


def _written(launched: Any) -> set[str]:
    if launched in OPS:
        return set(OPS[launched].writes)
    return (
        {each.name for each in schema(launched).arguments if each.is_write}
        if isinstance(launched, OpOverload)
        else set()
    )


def _new_results(launch: Launch) -> list[Tensor]:
    results = _tensors(launch.result)
    if launch.operator in OPS and OPS[launch.operator].writes:
        return results[: OPS[launch.operator].result_count]
    returns_operand = isinstance(launch.operator, OpOverload) and any(
        each.alias_info for each in schema(launch.operator).returns
    )
    return [] if returns_operand else results

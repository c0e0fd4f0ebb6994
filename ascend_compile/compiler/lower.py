"""Choose each op's route on the target, take apart those that have no lowering of their own, and lower the rest."""

import functools
from typing import Any

from torch.fx import Node, map_arg

from ascend_compile.compiler.driver import State
from ascend_compile.diagnostics.report import Report
from ascend_compile.ops import Call, Op
from ascend_compile.rewrite.emit import Context
from ascend_compile.rewrite.inline import Inliner
from ascend_compile.rewrite.nodes import arguments, fake, is_tensor
from ascend_compile.rewrite.storage import current_value
from ascend_compile.targets.lowered_calls import LoweredCall
from ascend_compile.targets.lowering import Lowering
from ascend_compile.targets.target import Target


def decompose(context: Context, target: Target, report: Report) -> None:
    """The report names one route for the whole op, made of its parts' names."""
    pending, inliner = list(context.graph.nodes), Inliner(context)
    for node in pending:
        if not (call := Call.of(node)) or not call.op.decomposition:
            continue
        if isinstance(route := target.choose(call), Lowering) and route.is_decomposition:
            _count_route(node, route, report)
            parts = inliner.inline(node, functools.partial(call.op.decomposition, _call_part))
            for part in parts:
                part.meta["is_part"] = True
            pending += parts


def _call_part(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    return op.in_place(*op.bind(*args, **kwargs))


def lower(state: State) -> None:
    context, target, report, routes = state.context, state.request.target, state.report, {}
    for node in context.graph.nodes:
        if not (call := Call.of(node)):
            continue
        if isinstance(route := target.choose(call), str):
            report.fall_back(repr(call.op), f"runs as its PyTorch reference: {route}")
            continue
        routes[node] = route
        if state.request.lists_calls:
            operands = map_arg(arguments(node), lambda each: current_value(each) if is_tensor(each) else fake(each))
            state.lowered_calls[LoweredCall.of(Call(call.op, tuple(operands)), route.name, guarded=target.guarded)] = (
                None
            )
        _count_route(node, route, report)
        for text in filter(None, (route.note, target.advice(call.op))):
            report.note(text)
    target.lower(context, routes)


def _count_route(node: Node, route: Lowering, report: Report) -> None:
    if not node.meta.get("is_part"):
        report.routes[route.name] += 1

"""Which nodes a chain can hold, and how the views between two of them move their rows."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ascend_compile import ops
from ascend_compile._torch.operators import PrivateAten
from ascend_compile._torch.symbolic import statically_known_true
from ascend_compile._torch.tensors import is_plain, tree_leaves
from ascend_compile.passes.chains.formulas import FORMULAS, Formula
from ascend_compile.rewrite.emit import Context
from ascend_compile.rewrite.nodes import arguments, calls, fake, is_tensor, operand, tensor
from ascend_compile.rewrite.pattern import LOGICAL_VIEWS, constant_of
from ascend_compile.rewrite.sizes import provably_equal

aten = torch.ops.aten

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_INTEGERS = (torch.int8, torch.int32, torch.int64)
_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


class View(NamedTuple):
    target: Any
    args: tuple[Any, ...]
    before: Sequence[Any]
    after: Sequence[Any]

    @property
    def slices_columns(self) -> bool:
        return self.target is aten.slice.Tensor and self.args[0] == len(self.before) - 1

    @property
    def keeps_rows(self) -> bool:
        """Whether each row of its result is all or part of one row of its operand."""
        if not self.before or not self.after:
            return False
        if self.target is aten.reshape.default:
            return provably_equal(self.before[-1:], self.after[-1:])
        if self.target is aten.permute.default:
            return bool(self.args[0][-1] == len(self.before) - 1)
        return self.target is not aten.select.int or self.args[0] != len(self.before) - 1


@dataclass(frozen=True)
class Link:
    """A node that a chain can hold."""

    call: Node
    """The node itself, unless that is one of a call's several results."""
    formula: Formula
    is_column: bool
    """Its last dimension is that of the rows, which a reduction has left one value each."""
    follows_a_reduction: bool


class Links(dict[Node, Link]):
    def __init__(self, context: Context, kept: Callable[[Node], bool]) -> None:
        super().__init__()
        for node in context.graph.nodes:
            if node.target not in FORMULAS or kept(node) or context.sizes.depends_on_data(node):
                continue
            results = [node] if is_tensor(node) else list(node.users)
            if results and all(_is_fusable(node, each) for each in results):
                self.update((each, self._link(node, each)) for each in results)

    def _link(self, call: Node, result: Node) -> Link:
        formula, shape = FORMULAS[call.target], tensor(result).shape
        if formula.reduces:
            return Link(call, formula, len(shape) < tensor(operand(call)).dim(), True)
        beside = [self[each] for each in call.all_input_nodes if each in self and tensor(each).dim() == len(shape)]
        sources = [self[source] for source in map(source_of, call.all_input_nodes) if source in self]
        is_column = any(each.is_column for each in beside) and not takes_rows(call)
        return Link(call, formula, is_column, any(each.follows_a_reduction for each in sources))

    def row_shape(self, node: Node) -> list[Any]:
        return [*tensor(node).shape, *[1] * (node in self and self[node].is_column)]

    def views_between(self, argument: Node, reader: Node) -> list[View]:
        """From the rows of the argument's source to those in which `reader` takes it."""
        node, link, views = argument, self[reader], []
        if link.is_column and not link.formula.reduces:
            views.append(View(aten.reshape.default, (), tensor(node).shape, [*tensor(node).shape, 1]))
        while calls(node, *LOGICAL_VIEWS):
            views.append(View(node.target, tuple(arguments(node)[1:]), tensor(operand(node)).shape, tensor(node).shape))
            node = operand(node)
        views.append(View(aten.reshape.default, (), self.row_shape(node), tensor(node).shape))
        merged: list[View] = []
        for view in reversed(views):
            if merged and view.target is merged[-1].target is aten.reshape.default:
                view = view._replace(before=merged.pop().before)
            merged.append(view)
        return [
            each
            for each in merged
            if each.target is not aten.reshape.default or not provably_equal(each.before, each.after)
        ]

    def can_compute(self, source: Node, reader: Node) -> bool:
        """Whether `reader` can compute what it takes of `source`, from other views of the source's own operands."""
        call = self[reader].call
        taken = [each for each in call.all_input_nodes if source_of(each) is source]
        if any(each in by_channel(call) for each in taken):
            return False
        views = [view for each in taken for view in self.views_between(each, reader)]
        if any(isinstance(each, Node) for view in views for each in tree_leaves(view.args)):
            return False
        return not self[source].follows_a_reduction or all(each.keeps_rows for each in views)


def source_of(node: Node) -> Node:
    while calls(node, *LOGICAL_VIEWS):
        node = operand(node)
    return node


def by_channel(call: Node) -> list[Node]:
    """The operands that lie along the result's second dimension."""
    return list(filter(is_tensor, call.args[1:])) if calls(call, PrivateAten.batch_norm_for_inference.default) else []  # type: ignore[arg-type]


def takes_rows(call: Node) -> bool:
    return calls(call, PrivateAten.batch_norm_for_inference.default, ops.gated_activation.functional)


def _is_fusable(call: Node, result: Node) -> bool:
    if result is not call and (result.target is not operator.getitem or not _has_result(call, result)):
        return False
    made, formula, given = tensor(result), FORMULAS[call.target], fake(arguments(call))
    if made.dim() == 0 or not (made.dtype in _FLOATS or (made.dtype == torch.bool and formula.on_bools)):
        return False
    # float32 holds only small integers exactly, which is enough where eager casts them to floats too.
    dtypes = (*_FLOATS, torch.bool, *(_INTEGERS if made.is_floating_point() else ()))
    for each in tree_leaves(arguments(call)):
        number = each if not isinstance(each, Node) else constant_of(each)
        if isinstance(number, int | float):
            if _LARGEST_FLOAT32 < abs(number) < torch.inf:
                return False
        elif isinstance(each, Node | torch.SymInt | complex) and not _is_readable(fake(each), dtypes, made.device):
            return False
    return (
        _is_readable(made, dtypes, made.device)
        and not call.kwargs.get("pin_memory")
        and bool((not formula.reduces or given[0].dim()) and formula.fits(*given))
    )


def _has_result(call: Node, result: Node) -> bool:
    has_both = calls(call, aten.var_mean.correction, ops.add_rms_norm.functional, ops.add_layer_norm.functional)
    return bool(has_both or result.args[1] == 0)


def _is_readable(value: Any, dtypes: Sequence[torch.dtype], device: torch.device) -> bool:
    if not (isinstance(value, Tensor) and is_plain(value)) or value.is_neg():
        return False
    return value.dtype in dtypes and value.device == device and not statically_known_true(value.numel() == 0)

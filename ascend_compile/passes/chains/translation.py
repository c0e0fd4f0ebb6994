"""Write a chain as a row program, and put one call in its place."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile._torch.operators import PrivateAten
from ascend_compile._torch.symbolic import is_contiguous_or_false
from ascend_compile.ops.row_builder import Builder, Expression, rounded
from ascend_compile.ops.row_program import REDUCTIONS
from ascend_compile.passes.chains.formulas import is_nonzero
from ascend_compile.passes.chains.grouping import Chain
from ascend_compile.passes.chains.rows import View, by_channel, source_of
from ascend_compile.rewrite.emit import Emit, erase_if_unused, require
from ascend_compile.rewrite.nodes import aliases, arguments, calls, fake, is_tensor, operand, tensor
from ascend_compile.rewrite.pattern import constant_of
from ascend_compile.rewrite.sizes import is_one, memory_order, provably_equal

aten = torch.ops.aten


def replace_by_one_call(chain: Chain, emit: Emit) -> None:
    translator, shapes = _Translator(chain, emit), list(map(chain.links.row_shape, chain.stored))
    values = {node: translator.value_of(node) for node in sorted(chain.members)}

    def order(node: Node, rank: int) -> list[int]:
        if emit.context.layout_is_free(node) or is_contiguous_or_false(tensor(node)):
            return list(range(rank))
        return [*memory_order(tensor(node)), *range(tensor(node).dim(), rank)]

    stores = [(values[node], tensor(node).dtype, order(node, len(shapes[0]))) for node in chain.stored]
    program, inputs = translator.builder.program(stores)
    require(inputs, "the chain reads no tensor")
    results = emit.unpack(emit(ops.elementwise, inputs, str(program), shapes[0][:-1], [each[-1] for each in shapes]))
    for old, new in zip(chain.stored, results, strict=True):
        emit.replace(old, emit.reshape(new, tensor(old).shape))

    for view in sorted(each for old in chain.stored for each in aliases(old) if each is not old and each < chain.last):
        chain.last.prepend(view)
    for old, new in emit.replacements.items():
        old.replace_all_uses_with(new)
    for node in (*reversed(chain.stored), *reversed(emit.created)):
        erase_if_unused(node)


class _Translator:
    def __init__(self, chain: Chain, emit: Emit) -> None:
        self._chain, self._links, self._emit, self.builder = chain, chain.links, emit, Builder()
        self.value_of = functools.cache(self._value_of)
        self._views: dict[Any, Node] = {}

    def _value_of(self, node: Node) -> Expression:
        """It is rounded as eager rounds it, since a later step can make much of a last digit."""
        link, dtype = self._links[node], tensor(node).dtype
        call, formula = link.call, link.formula
        given = [self._operand(each, node) if is_tensor(each) else each for each in arguments(call)]
        for place, argument in enumerate(arguments(call)[: formula.promotes]):
            is_single = not is_tensor(argument) or is_one(tensor(argument).numel())
            if not (formula.keeps_a_scalar and place == 1 and is_single):
                common = torch.result_type(*fake(call.args)) if dtype == torch.bool else dtype
                given[place] = rounded(given[place], common)
        if formula.reduces or calls(call, ops.gated_activation.functional):
            is_whole = provably_equal([given[0].width], tensor(operand(call)).shape[-1:])
            require(is_whole, "a row is one value that is broadcast, and the kernel would take it for a row of one")
        if calls(call, ops.gated_activation.functional) and given[1] is None:
            shape, half = tensor(operand(call)).shape, tensor(node).shape[-1]
            halves = [(len(shape) - 1, start, start + half, 1) for start in (0, half)]
            given[:2] = [self._viewed(given[0], View(aten.slice.Tensor, each, shape, shape)) for each in halves]
        if formula.reduces and call.kwargs.get("dtype"):
            given[0] = rounded(given[0], dtype)
        value: Any = formula.write(*given)
        value = value if node is call else value[node.args[1]]
        if calls(call, PrivateAten.to_copy.default) and dtype == torch.bool:
            return is_nonzero(value)
        return self.builder.value(rounded(value, dtype))

    def _operand(self, argument: Node, reader: Node) -> Expression:
        link, emit = self._links[reader], self._emit
        if (constant := constant_of(argument)) is not None:
            return self.builder.value(constant)
        if (source := source_of(argument)) in self._chain.members:
            return functools.reduce(self._viewed, self._links.views_between(argument, reader), self.value_of(source))
        shape = list(tensor(argument).shape)
        if argument in by_channel(link.call):
            shape += [1] * (tensor(reader).dim() - 2)
        elif not shape or (link.is_column and not link.formula.reduces):
            shape.append(1)
        is_same = len(shape) == tensor(argument).dim()
        return self.builder.load(argument if is_same else self._view(emit.reshape, argument, shape))

    def _viewed(self, whole: Expression, view: View) -> Expression:
        """A view of a value is that value of views of the tensors that it loads."""

        @functools.cache
        def moved(value: Expression) -> Expression:
            if view.slices_columns and is_one(value.width):
                return value
            if isinstance(value.leaf, Node):
                return self.builder.load(self._view_of_input(value.leaf, view))
            assert view.keeps_rows or value.name not in REDUCTIONS
            return self.builder.apply(value.name, *map(moved, value.operands)) if value.operands else value

        # Inputs broadcast by themselves.
        return whole if view.target is aten.expand.default else moved(whole)

    def _view_of_input(self, node: Node, view: View) -> Node:
        emit, before, after = self._emit, list(view.before), list(view.after)
        if not before:
            # A value without dimensions is held as a row of one, and so is each of its loads.
            return node
        if view.slices_columns:
            return self._view(emit, aten.slice.Tensor, node, tensor(node).dim() - 1, *view.args[1:])
        if view.keeps_rows:
            if tensor(node).dim() == 1:
                return node
            before[-1] = after[-1] = tensor(node).shape[-1]
        if not provably_equal(tensor(node).shape, before):
            node = self._view(emit, aten.expand.default, node, before)
        if view.target is aten.reshape.default:
            return self._view(emit.reshape, node, after or [1])
        node = self._view(emit, view.target, node, *view.args)
        return node if after else self._view(emit.reshape, node, [1])

    def _view(self, make: Callable[..., Node], *args: Any) -> Node:
        """Equal views are one node, and so one load."""
        key = tuple(each if isinstance(each, Node) else repr(each) for each in args)
        if key not in self._views:
            self._views[key] = make(*args)
        return self._views[key]

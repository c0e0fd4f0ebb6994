"""The values of a row program while it is being written."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ascend_compile._torch.operators import outside_dispatch_modes
from ascend_compile.ops.row_program import REDUCTIONS, Instruction, RowProgram, Store
from ascend_compile.rewrite.nodes import tensor
from ascend_compile.rewrite.sizes import is_one

_ROUNDINGS = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
# Each gives 0, 1, or one of its operands but for the sign.
_NEVER_ROUND = ("max", "maximum", "minimum", "where", "neg", "abs", "floor", "less", "less_equal", "equal")


def rounded(value: Any, dtype: torch.dtype) -> Any:
    """An expression or a number, as a tensor of this dtype would hold it."""
    if dtype not in _ROUNDINGS:
        return value
    if not isinstance(value, Expression):
        with outside_dispatch_modes():
            return torch.tensor(float(value), device="cpu").to(dtype).item()
    if dtype in value.exact_in:
        return value
    if value.name == "constant":
        return value.builder.value(rounded(value.leaf, dtype))
    return value.apply(_ROUNDINGS[dtype])


@dataclass(frozen=True, eq=False)
class Expression:
    """Arithmetic on it makes more. Equal expressions of one builder are one object."""

    builder: "Builder"
    name: str
    operands: tuple["Expression", ...]
    leaf: Node | Tensor | float | None
    """The tensor that is loaded, or the constant."""
    width: Any
    exact_in: frozenset[torch.dtype]
    """The 16-bit dtypes that are known to hold it."""

    def apply(self, name: str, *others: Any) -> "Expression":
        return self.builder.apply(name, self, *others)

    def __add__(self, other: Any) -> "Expression":
        return self.apply("add", other)

    def __sub__(self, other: Any) -> "Expression":
        return self.apply("sub", other)

    def __rsub__(self, other: Any) -> "Expression":
        return self.builder.apply("sub", other, self)

    def __mul__(self, other: Any) -> "Expression":
        return self if isinstance(other, int | float) and other == 1 else self.apply("mul", other)

    def __truediv__(self, other: Any) -> "Expression":
        return self.apply("div", other)

    def __rtruediv__(self, other: Any) -> "Expression":
        return self.builder.apply("div", other, self)

    def __neg__(self) -> "Expression":
        return self.apply("neg")

    __radd__, __rmul__ = __add__, __mul__


Result = tuple[Expression, torch.dtype, Sequence[int]]
"""A value with its dtype, and its dimensions in memory from the outermost."""


class Builder:
    def __init__(self) -> None:
        self._made: dict[Hashable, Expression] = {}

    def load(self, leaf: Node | Tensor) -> Expression:
        """A pass loads a graph's nodes, and a lowering its tensors."""
        loaded = tensor(leaf) if isinstance(leaf, Node) else leaf
        exact_in = frozenset(each for each in _ROUNDINGS if each == loaded.dtype or loaded.dtype.itemsize == 1)
        return self._made.setdefault(id(leaf), Expression(self, "load", (), leaf, loaded.shape[-1], exact_in))

    def value(self, operand: Expression | float) -> Expression:
        if isinstance(operand, Expression):
            return operand
        number = float(operand)
        if number == 0 and math.copysign(1, number) < 0:
            # Triton makes +0 of a constant -0.
            return -self.value(0)
        if repr(number) not in self._made:
            exact_in = frozenset(each for each in _ROUNDINGS if rounded(number, each) == number)
            self._made[repr(number)] = Expression(self, "constant", (), number, 1, exact_in)
        return self._made[repr(number)]

    def apply(self, name: str, *given: Any) -> Expression:
        operands = tuple(map(self.value, given))
        width = 1 if name in REDUCTIONS else next((each.width for each in operands if not is_one(each.width)), 1)
        exact_in = frozenset(
            dtype
            for dtype, rounding in _ROUNDINGS.items()
            if name == rounding or (name in _NEVER_ROUND and all(dtype in each.exact_in for each in operands))
        )
        return self._made.setdefault((name, operands), Expression(self, name, operands, None, width, exact_in))

    def operands(self, results: Sequence[Result], leading: Sequence[Any]) -> tuple[Any, ...]:
        """Those of `ops.elementwise`, for these results."""
        program, inputs = self.program(results)
        return inputs, str(program), list(leading), [value.width for value, _, _ in results]

    def program(self, results: Sequence[Result]) -> tuple[RowProgram, list[Any]]:
        """What computes these results, and the tensors that it loads."""
        # A store rounds by itself.
        results = [
            (value.operands[0] if value.name == _ROUNDINGS.get(dtype) else value, dtype, order)
            for value, dtype, order in results
        ]
        needed = {value for value, _, _ in results}
        for value in reversed(self._made.values()):
            needed.update(value.operands if value in needed else ())
        places = {value: place for place, value in enumerate(filter(needed.__contains__, self._made.values()))}
        loads, instructions = [value for value in places if value.name == "load"], []
        for value in places:
            literal: Any = loads.index(value) if value.name == "load" else value.leaf
            operands = tuple(places[each] for each in value.operands)
            instructions.append(Instruction(value.name, operands, 0 if literal is None else literal))
        stores = [Store(places[value], dtype, tuple(order)) for value, dtype, order in results]
        return RowProgram(tuple(instructions), tuple(stores)), [value.leaf for value in loads]

"""The values of a row program while it is being written."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ascend_compile.ops.row_program import REDUCTIONS, Instruction, RowProgram, Store
from ascend_compile.rewrite.nodes import tensor
from ascend_compile.rewrite.sizes import is_one


@dataclass(frozen=True, eq=False)
class Expression:
    """Arithmetic on it makes more. Equal expressions of one builder are one object."""

    builder: "Builder"
    name: str
    operands: tuple["Expression", ...]
    leaf: Node | float | None
    """The tensor that is loaded, or the constant."""
    width: Any

    def apply(self, name: str, *others: Any) -> "Expression":
        return self.builder.apply(name, self, *others)

    def rounded(self, dtype: torch.dtype) -> "Expression":
        name = str(dtype).removeprefix("torch.")
        is_exact = self.name == name or (isinstance(self.leaf, Node) and tensor(self.leaf).dtype == dtype)
        return self.apply(name) if dtype in (torch.bfloat16, torch.float16) and not is_exact else self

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


class Builder:
    def __init__(self) -> None:
        self._made: dict[Hashable, Expression] = {}

    def load(self, node: Node) -> Expression:
        return self._made.setdefault(node, Expression(self, "load", (), node, tensor(node).shape[-1]))

    def value(self, operand: Expression | float) -> Expression:
        if isinstance(operand, Expression):
            return operand
        return self._made.setdefault(repr(float(operand)), Expression(self, "constant", (), float(operand), 1))

    def apply(self, name: str, *given: Any) -> Expression:
        operands = tuple(map(self.value, given))
        width = 1 if name in REDUCTIONS else next((each.width for each in operands if not is_one(each.width)), 1)
        return self._made.setdefault((name, operands), Expression(self, name, operands, None, width))

    def program(
        self, results: Sequence[tuple[Expression, torch.dtype, Sequence[int]]]
    ) -> tuple[RowProgram, list[Node]]:
        """What computes these values, each with its dtype and order of dimensions; and the tensors that it loads."""
        needed = {value for value, _, _ in results}
        for value in reversed(self._made.values()):
            needed.update(value.operands if value in needed else ())
        places = {value: place for place, value in enumerate(filter(needed.__contains__, self._made.values()))}
        inputs = [value.leaf for value in places if isinstance(value.leaf, Node)]
        instructions = []
        for value in places:
            literal = inputs.index(value.leaf) if isinstance(value.leaf, Node) else value.leaf
            operands = tuple(places[each] for each in value.operands)
            instructions.append(Instruction(value.name, operands, 0 if literal is None else literal))
        stores = [Store(places[value], dtype, tuple(order)) for value, dtype, order in results]
        return RowProgram(tuple(instructions), tuple(stores)), inputs

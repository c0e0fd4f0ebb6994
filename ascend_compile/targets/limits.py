"""The conditions under which a lowering may serve a call."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch import SymInt

from ascend_compile._torch.symbolic import expression_of, holds_over_range, shape_env_of
from ascend_compile.ops import Call

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
FLOAT16S = (torch.bfloat16, torch.float16)

Largest = Mapping[sympy.Symbol, int] | None
"""The most that symbolic sizes will be, where guards are dropped. None where a guard can check them."""

Need = Callable[[Call], str | None]
"""A condition that is not about sizes. Where it does not hold, it returns the reason."""


def size_symbols(names: str) -> tuple[sympy.Symbol, ...]:
    """Symbols for the dimensions and scalar arguments that ops name."""
    return tuple(sympy.Symbol(name) for name in names.split())


def one_of(size: sympy.Symbol, *values: int) -> Boolean:
    return sympy.Or(*(sympy.Eq(size, value) for value in values))


def multiple_of(size: sympy.Expr, step: int) -> Boolean:
    return sympy.Eq(size % step, 0)


def need(description: str, holds: Callable[[Call], Any]) -> Need:
    """`holds` finds the operands as `call["x"]`. The description serves the refusal and the table in the docs."""

    def reason(call: Call) -> str | None:
        return None if holds(call) else f"needs {description}"

    reason.__doc__ = description
    return reason


def reason_outside(limits: Sequence[Boolean], sizes: Mapping[str, Any], largest: Largest) -> str | None:
    """The first limit that the sizes break, with their values."""
    for limit in limits:
        # The dimensions of a tensor that is left out count as 1.
        values = {symbol.name: sizes.get(symbol.name, 1) for symbol in sorted(limit.free_symbols, key=str)}
        if not _holds(limit, values, largest):
            return f"needs {describe(limit)}, and {', '.join(f'{name} is {value}' for name, value in values.items())}"
    return None


def _holds(limit: Boolean, values: dict[str, Any], largest: Largest) -> bool:
    exprs = tuple(
        (name, expression_of(value) if isinstance(value, SymInt) else value) for name, value in values.items()
    )
    condition = _substituted(limit, exprs)
    if not condition.free_symbols:
        return bool(condition)
    shape_env = shape_env_of(next(value for value in values.values() if isinstance(value, SymInt)))
    if largest is None:
        return bool(shape_env.evaluate_expr(condition, fallback_value=False))
    return holds_over_range(condition, shape_env, largest)


@functools.lru_cache(maxsize=4096)
def _substituted(limit: Boolean, values: tuple[tuple[str, Any], ...]) -> Any:
    by_name = {name: sympy.sympify(int(value) if isinstance(value, bool) else value) for name, value in values}
    return limit.xreplace({symbol: by_name[symbol.name] for symbol in limit.free_symbols})


class _Printer(sympy.StrPrinter):
    def _print_Relational(self, relation: Any) -> str:  # noqa: N802
        if relation.rel_op == "==" and isinstance(relation.lhs, sympy.Mod) and relation.rhs == 0:
            return "{} a multiple of {}".format(*map(self._print, relation.lhs.args))
        return f"{self._print(relation.lhs)} {relation.rel_op.replace('==', '=')} {self._print(relation.rhs)}"

    def _print_Or(self, either: Any) -> str:  # noqa: N802
        if all(isinstance(each, sympy.Eq) and each.lhs == either.args[0].lhs for each in either.args):
            return f"{either.args[0].lhs} in {{{', '.join(map(str, sorted(each.rhs for each in either.args)))}}}"
        return "(" + " or ".join(map(self._print, either.args)) + ")"

    def _print_And(self, both: Any) -> str:  # noqa: N802
        return " and ".join(map(self._print, both.args))


def describe(limit: Boolean) -> str:
    return str(_Printer().doprint(limit))

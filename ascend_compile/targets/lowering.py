"""A way for a target to run an op, with the limits within which it may."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch import SymInt, Tensor

from ascend_compile._torch import holds_over_range
from ascend_compile.ops import Call, Op

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


Largest = Mapping[sympy.Symbol, int] | None
"""The most that symbolic sizes will be, where guards are dropped. None where a guard can check them."""


def size_symbols(names: str) -> tuple[sympy.Symbol, ...]:
    """Symbols for the dimensions and scalar arguments that ops name."""
    return tuple(sympy.Symbol(name) for name in names.split())


@dataclass(frozen=True)
class Lowering:
    op: Op
    run: Callable[..., Any]
    limits: Sequence[Boolean] = ()
    dtypes: Sequence[torch.dtype] = FLOATS
    needs: Sequence[Callable[[Call], str | None]] = ()
    """Conditions that are not about sizes. Each returns its complaint, if it has one."""
    source: str = ""
    last_resort: bool = False
    """Right but slow: a caller that has an implementation of its own had better keep that."""

    @property
    def name(self) -> str:
        return self.run.__name__

    def refusal(self, call: Call, largest: Largest) -> str | None:
        """Why this lowering cannot serve the call, if it cannot."""
        if call.dtype not in self.dtypes:
            return f"{self.name} takes {_dtype_names(self.dtypes)}, not {_dtype_names([call.dtype])}"
        if any(isinstance(each, Tensor) and each.layout != torch.strided for each in call.args):
            return f"{self.name} takes dense tensors"
        for need in self.needs:
            if complaint := need(call):
                return f"{self.name} {complaint}"
        sizes = call.sizes() if self.limits else {}
        for limit in self.limits:
            # The dimensions of a tensor that is left out count as 1.
            values = {symbol.name: sizes.get(symbol.name, 1) for symbol in sorted(limit.free_symbols, key=str)}
            if not _holds(limit, values, largest):
                given = ", ".join(f"{name} is {value}" for name, value in values.items())
                return f"{self.name} needs {describe(limit)}, and {given}"
        return None


def _dtype_names(dtypes: Sequence[torch.dtype]) -> str:
    return " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


def _holds(limit: Boolean, values: dict[str, Any], largest: Largest) -> bool:
    exprs = tuple((name, value.node.expr if isinstance(value, SymInt) else value) for name, value in values.items())
    condition = _substituted(limit, exprs)
    if not condition.free_symbols:
        return bool(condition)
    shape_env = next(value for value in values.values() if isinstance(value, SymInt)).node.shape_env
    if largest is None:
        return bool(shape_env.evaluate_expr(condition, fallback_value=False))
    return holds_over_range(condition, shape_env, largest)


@functools.lru_cache(maxsize=4096)
def _substituted(limit: Boolean, values: tuple[tuple[str, Any], ...]) -> Any:
    return limit.xreplace(
        {sympy.Symbol(name): sympy.sympify(int(v) if isinstance(v, bool) else v) for name, v in values}
    )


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

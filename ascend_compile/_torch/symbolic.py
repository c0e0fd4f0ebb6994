"""Symbolic sizes and floats."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import SymFloat, SymInt
from torch._dynamo.source import ConstantSource
from torch._prims_common import is_contiguous_or_false
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    free_symbols,
    guard_or_false,
    guard_scalar,
    statically_known_true,
)
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

__all__ = [
    "expression_of",
    "free_symbols",
    "guard_or_false",
    "guard_scalar",
    "hint_of",
    "holds_over_range",
    "is_contiguous_or_false",
    "new_symbolic_size",
    "shape_env_of",
    "statically_known_true",
    "symbolic_item",
    "symbols_of",
]


def new_symbolic_size(fake_mode: Any, name: str, hint: int) -> torch.SymInt:
    """A size for an input that is added after Dynamo has traced."""
    symbol = fake_mode.shape_env.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
    size: torch.SymInt = fake_mode.shape_env.create_symintnode(symbol, hint=hint)
    return size


def holds_over_range(condition: Any, shape_env: Any, largest: Mapping[Any, int]) -> bool:
    """Whether a sympy condition holds for every size from 1 up to the largest, where that is known."""
    ranges = {
        size: ValueRanges(1, largest.get(size, shape_env.var_to_range[size].upper)) for size in condition.free_symbols
    }
    return bool(bound_sympy(condition, ranges).lower)


def symbolic_item(value: Any) -> torch.SymInt | torch.SymFloat | None:
    """The symbol for what a fake input holds, if it is one number. Dynamo passes a float that varies as a tensor."""
    item = value.item_memo if isinstance(value, FakeTensor) else None
    return item if isinstance(item, torch.SymInt | torch.SymFloat) and item.node.hint is not None else None


def symbols_of(number: torch.SymInt | torch.SymFloat) -> set[Any]:
    """Those that it was made of, even if a guard has since replaced them with constants."""
    return set(number.node._expr.free_symbols)


def expression_of(number: SymInt | SymFloat) -> Any:
    """A sympy expression, with the replacements that guards have made so far."""
    return number.node.expr


def hint_of(number: Any) -> Any:
    """Its value in the call that was traced, or None if that depends on data. A plain number is its own hint."""
    return number.node.hint if isinstance(number, SymInt | SymFloat | torch.SymBool) else number


def shape_env_of(number: SymInt | SymFloat) -> Any:
    return number.node.shape_env

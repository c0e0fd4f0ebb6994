"""What a compiled graph asks of each lowering, for a card to try it on such operands. No tensor is kept."""

from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import SymFloat, SymInt, Tensor

from ascend_compile._torch.symbolic import expression_of, hint_of
from ascend_compile.ops import Call

TOKENS = sympy.Symbol("tokens", integer=True)


@dataclass(frozen=True)
class Layout:
    dtype: torch.dtype
    shape: Any
    strides: Any
    offset: Any


@dataclass(frozen=True)
class LoweredCall:
    op: str
    route: str
    args: tuple[Any, ...]
    """With a `Layout` for each tensor. A size that varies is an expression in `TOKENS`."""

    @classmethod
    def of(cls, call: Call, route: str, *, guarded: bool) -> "LoweredCall":
        """Under vLLM every size that varies follows the tokens. Sizes that guards relate keep the traced values."""

        def described(value: Any) -> Any:
            if isinstance(value, Tensor):
                return Layout(value.dtype, *described((value.shape, value.stride(), value.storage_offset())))
            if isinstance(value, SymInt) and not guarded:
                return expression_of(value).xreplace(dict.fromkeys(expression_of(value).free_symbols, TOKENS))
            if isinstance(value, SymInt | SymFloat):
                return hint_of(value)
            return tuple(map(described, value)) if isinstance(value, list | tuple) else value

        return cls(call.op.name, route, described(call.args))


def sized(value: Any, tokens: int) -> Any:
    """An operand of a `LoweredCall`, in a step of so many tokens."""
    if isinstance(value, Layout):
        return Layout(value.dtype, *sized((value.shape, value.strides, value.offset), tokens))
    if isinstance(value, sympy.Expr):
        return int(value.subs(TOKENS, tokens))
    return [sized(each, tokens) for each in value] if isinstance(value, tuple) else value

"""Where the NPU's lowerings are listed, each with the chips and graph modes it serves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import sympy
import torch
from sympy.logic.boolalg import Boolean

from ascend_compile.ops import Call, Op
from ascend_compile.options import CHIPS
from ascend_compile.runtime.lowering import FLOATS, Lowering

Function = TypeVar("Function", bound=Callable[..., Any])

HALVES = (torch.bfloat16, torch.float16)
LARGE_CHIPS = ("A2", "A3", "A5")
ALL_MODES = ("aclgraph", "ge", "eager")


@dataclass(frozen=True)
class NpuLowering(Lowering):
    chips: Sequence[str] = CHIPS
    modes: Sequence[str] = ALL_MODES
    package: str | None = None
    """Needed beside torch_npu."""
    note: str = ""
    """What the report says where this route is taken."""


LOWERINGS: list[NpuLowering] = []
"""In order of preference."""


def lowering(
    op: Op, *, source: str, dtypes: Sequence[torch.dtype] = FLOATS, **fields: Any
) -> Callable[[Function], Function]:
    def register(run: Function) -> Function:
        LOWERINGS.append(NpuLowering(op, run, source=source, dtypes=dtypes, **fields))
        return run

    return register


def one_of(size: sympy.Symbol, *values: int) -> Boolean:
    return sympy.Or(*(sympy.Eq(size, value) for value in values))


def multiple_of(size: sympy.Expr, step: int) -> Boolean:
    return sympy.Eq(size % step, 0)


def need(description: str, holds: Callable[[Call], Any]) -> Callable[[Call], str | None]:
    """A condition that is not about sizes. The description serves the refusal and the table in the docs."""

    def complaint(call: Call) -> str | None:
        return None if holds(call) else f"needs {description}"

    complaint.__doc__ = description
    return complaint


AT_MOST_8_DIMENSIONS = need("1 to 8 dimensions", lambda call: 1 <= call["x"].dim() <= 8)


CONTIGUOUS_CACHES = need(
    "contiguous caches", lambda call: call["key_cache"].is_contiguous() and call["value_cache"].is_contiguous()
)

"""Where the NPU's lowerings are listed, each with the chips and graph modes it serves."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch import Tensor

from ascend_compile.ops import Call, Op
from ascend_compile.options import CHIPS
from ascend_compile.targets.lowering import FLOATS, Lowering
from ascend_compile.targets.npu.packages import Package

Function = TypeVar("Function", bound=Callable[..., Any])

HALVES = (torch.bfloat16, torch.float16)
LARGE_CHIPS = ("A2", "A3", "A5")
ALL_MODES = ("aclgraph", "ge", "eager")


@dataclass(frozen=True)
class NpuLowering(Lowering):
    chips: Sequence[str] = CHIPS
    modes: Sequence[str] = ALL_MODES
    package: Package | None = None
    """Needed beside torch_npu."""
    for_longest_query: Callable[["NpuLowering", int], "NpuLowering"] | None = None
    """Gives a better form of this lowering for steps in which no request has more query tokens than that."""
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


def has_route(op: Op, name: str) -> bool:
    return any(each.op is op and each.name == name for each in LOWERINGS)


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


def dense_pages(*caches: str) -> Callable[[Call], str | None]:
    """vllm-ascend lays each block of keys beside its block of values, and passes such caches to these operators."""
    return need("caches with contiguous blocks", lambda call: all(has_dense_pages(call[name]) for name in caches))


def has_dense_pages(cache: Tensor) -> bool:
    inner_sizes = (math.prod(cache.shape[dim + 1 :]) for dim in range(1, cache.dim()))
    dimensions = zip(cache.shape[1:], cache.stride()[1:], inner_sizes, strict=True)
    return all(size == 1 or stride == inner for size, stride, inner in dimensions)


DENSE_PAGES = dense_pages("key_cache", "value_cache")
CONTIGUOUS_CACHES = need(
    "contiguous caches", lambda call: call["key_cache"].is_contiguous() and call["value_cache"].is_contiguous()
)

"""The program of a fused chain: float32 arithmetic on one row of each input, which gives one row of each result.

A value is a row, or a single number that broadcasts along it. Bools are 0 and 1. A program is text, so that a graph
can hold it, as in "load 0; max 0; sub 0 1; store 2 bfloat16 0 1".

A "mean" is exact for equal values. A "variance" takes a row, its "mean" and a divisor, and a "deviation" is the root of
that. None of the three overflows or vanishes unless its result does.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_compile.ops.activation import ACTIVATIONS


def _mean(x: Tensor) -> Tensor:
    plain, shrunk = x.mean(-1, keepdim=True), (x * 2.0**-32).mean(-1, keepdim=True)
    mean = torch.where(plain.isfinite(), plain, shrunk * 2.0**32)
    return mean.clamp(*x.aminmax(dim=-1, keepdim=True)) if x.shape[-1] else mean


REDUCTIONS = ("sum", "max", "mean", "variance", "deviation", "width")
MEANINGS: dict[str, Callable[..., Tensor]] = {
    "sum": lambda x: x.sum(-1, keepdim=True),
    "max": lambda x: x.amax(-1, keepdim=True),
    "mean": _mean,
    "variance": lambda x, _, divisor: x.var(-1, correction=0, keepdim=True) * (x.shape[-1] / divisor),
    "deviation": lambda x, _, divisor: x.std(-1, correction=0, keepdim=True) * (x.shape[-1] / divisor).sqrt(),
    "width": lambda x: x.new_full((1,), x.shape[-1]),
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "maximum", "minimum")},
    "less": lambda a, b: (a < b).float(),
    "less_equal": lambda a, b: (a <= b).float(),
    "equal": lambda a, b: (a == b).float(),
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    "mul_add": lambda a, b, c: a * b + c,
    **{name: getattr(torch, name) for name in ("neg", "abs", "sqrt", "floor", "exp", "log", "sin", "cos", "tanh")},
    "erf": torch.erf,
    "sigmoid": torch.sigmoid,
    "gelu": lambda x: 0.5 * x * torch.erfc(x * -(0.5**0.5)),
    "gelu_tanh": ACTIVATIONS["gelu_tanh"],
    "bfloat16": lambda x: x.bfloat16().float(),
    "float16": lambda x: x.half().float(),
}
NAMES = ("load", "constant", *MEANINGS)
"""In the order of `Operation` in ops/elementwise.cpp."""


class Instruction(NamedTuple):
    name: str
    operands: tuple[int, ...] = ()
    """The places of earlier instructions."""
    literal: float = 0
    """A constant's value, or the number of the input that is loaded."""


class Store(NamedTuple):
    value: int
    dtype: torch.dtype
    order: tuple[int, ...]
    """The result's dimensions in memory, from the outermost."""


@dataclass(frozen=True)
class RowProgram:
    instructions: tuple[Instruction, ...]
    stores: tuple[Store, ...]

    @property
    def has_reductions(self) -> bool:
        return any(each.name in REDUCTIONS for each in self.instructions)

    def __str__(self) -> str:
        lines = [(each.name, *(each.operands or [each.literal])) for each in self.instructions]
        stores = [("store", each.value, str(each.dtype).removeprefix("torch."), *each.order) for each in self.stores]
        return "; ".join(" ".join(map(str, words)) for words in (*lines, *stores))


@functools.cache
def parse(text: str) -> RowProgram:
    instructions, stores = [], []
    for name, *words in map(str.split, text.split(";")):
        if name == "store":
            stores.append(Store(int(words[0]), getattr(torch, words[1]), tuple(map(int, words[2:]))))
        elif name in MEANINGS:
            instructions.append(Instruction(name, tuple(map(int, words))))
        else:
            instructions.append(Instruction(name, literal={"load": int, "constant": float}[name](words[0])))
    return RowProgram(tuple(instructions), tuple(stores))

"""Recognise GELU where it is written out, with erf or with its tanh approximation."""

import math

import torch
from torch.fx import Node

from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.formulas import erf, power, tanh
from ascend_compile.rewrite.pattern import Scalar, Value
from ascend_compile.rewrite.rule import Stage, rule

aten = torch.ops.aten

x, slope, cubic = Value("x"), Scalar("slope"), Scalar("cubic")

_exact = erf(x * slope | x / Scalar("divisor"))
_approximate = tanh(
    slope * (x + cubic * power(x, 3) | x + cubic * x * x * x) | x * slope * (1 + (cubic * power(x, 2) | cubic * x * x))
)
_sum = 1 + (_exact | _approximate)


def _require_constant(name: str, found: float, wanted: float) -> None:
    # Models write these constants with six digits or more.
    require(math.isclose(found, wanted, rel_tol=3e-6), f"the {name} is {found}, and GELU's is {wanted:.7g}")


@rule(0.5 * x * _sum | x * _sum / 2, stage=Stage.RECOGNISE)
def gelu(emit: Emit, x: Node, slope: float | None, divisor: float, cubic: float | None) -> Node:
    require(emit.dtype != torch.float64, "the result is float64, in which a rounded constant would show")
    if cubic is not None:
        _require_constant("cubic term", cubic, 0.044715)
    if slope is None:
        _require_constant("divisor", divisor, math.sqrt(2))
    else:
        _require_constant("slope", slope, math.sqrt(0.5 if cubic is None else 2 / math.pi))
    return emit(aten.gelu.default, *emit.promoted(x), approximate="none" if cubic is None else "tanh")

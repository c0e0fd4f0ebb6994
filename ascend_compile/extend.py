"""Add ops, rules and lowerings from outside this package. docs/extending.md is the manual.

A definition takes effect when its module is imported. The entry-point group `ascend_compile.extensions` has that done
in every process that compiles.
"""

from ascend_compile import ops
from ascend_compile.ops.definition import op
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.formulas import (
    erf,
    exp,
    gelu,
    log,
    power,
    relu,
    reshape,
    rsqrt,
    sigmoid,
    silu,
    softmax,
    softplus,
    sqrt,
    square,
    tanh,
)
from ascend_compile.rewrite.nodes import operands, tensor
from ascend_compile.rewrite.pattern import Argument, Call, Scalar, Value
from ascend_compile.rewrite.rule import Stage, rule
from ascend_compile.targets.limits import need, size_symbols
from ascend_compile.targets.lowering import lowering

__all__ = [
    "Argument",
    "Call",
    "Emit",
    "Scalar",
    "Stage",
    "Value",
    "erf",
    "exp",
    "gelu",
    "log",
    "lowering",
    "need",
    "op",
    "operands",
    "ops",
    "power",
    "relu",
    "require",
    "reshape",
    "rsqrt",
    "rule",
    "sigmoid",
    "silu",
    "size_symbols",
    "softmax",
    "softplus",
    "sqrt",
    "square",
    "tanh",
    "tensor",
]

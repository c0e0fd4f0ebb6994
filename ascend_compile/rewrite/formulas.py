"""Functions to write patterns with. Each matches the spellings that PyTorch traces that function to."""

from typing import Any

import torch

from ascend_compile._torch.operators import PrivateAten
from ascend_compile.rewrite.pattern import Call, Inverse, Pattern

aten = torch.ops.aten


def exp(x: Pattern) -> Pattern:
    return Call(aten.exp.default, x)


def log(x: Pattern) -> Pattern:
    return Call(aten.log.default, x)


def sqrt(x: Pattern) -> Pattern:
    return Call(aten.sqrt.default, x) | power(x, 0.5)


def rsqrt(x: Pattern) -> Pattern:
    return Call(aten.rsqrt.default, x) | power(x, -0.5) | Inverse(sqrt(x))


def power(x: Pattern, exponent: Any) -> Pattern:
    return Call(aten.pow.Tensor_Scalar, x, exponent)


def square(x: Pattern) -> Pattern:
    return x**2


def erf(x: Pattern) -> Pattern:
    return Call(aten.erf.default, x)


def tanh(x: Pattern) -> Pattern:
    return Call(aten.tanh.default, x)


def sigmoid(x: Pattern) -> Pattern:
    return Call(aten.sigmoid.default, x) | Inverse(1 + exp(-x))


def relu(x: Pattern) -> Pattern:
    return Call(aten.relu.default, x) | Call(aten.clamp_min.default, x, 0) | Call(aten.clamp.default, x, 0, None)


def silu(x: Pattern) -> Pattern:
    return Call(aten.silu.default, x)


def gelu(x: Pattern, approximate: Any = "none") -> Pattern:
    return Call(aten.gelu.default, x, approximate)


def softplus(x: Pattern) -> Pattern:
    return Call(aten.softplus.default, x, 1, 20)


def softmax(x: Pattern, dim: Any) -> Pattern:
    return Call(PrivateAten.softmax.default, x, dim)


def reshape(x: Pattern) -> Pattern:
    """Any view or reshape that keeps the order of the elements. The rule must check the shapes."""
    return Call(aten.reshape.default, x)

"""Each call that a chain can hold, in the instructions of a row program.

A formula takes the call's arguments, with an expression for each tensor. One for a call of several results gives all.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ascend_compile import ops
from ascend_compile._torch.operators import PrivateAten
from ascend_compile.ops.row_builder import Expression

aten = torch.ops.aten


@dataclass(frozen=True)
class Formula:
    write: Callable[..., Any]
    fits: Callable[..., Any] = lambda *_: True
    """Takes the call's fake arguments."""
    reduces: bool = False
    promotes: int = 0
    """How many of its first arguments, numbers too, eager rounds to their common dtype before it computes."""
    keeps_a_scalar: bool = False
    """Whether its second argument is spared that, if it is a single value."""
    on_bools: bool = False
    """Whether it also holds where the result is a bool."""


FORMULAS: dict[Any, Formula] = {}


def _define(targets: Any, write: Callable[..., Any], **traits: Any) -> None:
    for target in targets if isinstance(targets, list) else [targets]:
        FORMULAS[target.functional if isinstance(target, ops.Op) else target] = Formula(write, **traits)


def _both(name: str) -> list[Any]:
    return [getattr(aten, name).Tensor, getattr(aten, name).Scalar]


def _where(condition: Expression, a: Any, b: Any) -> Expression:
    return condition.apply("where", a, b)


def _is_zero(x: Expression) -> Expression:
    return x.apply("equal", 0)


def is_nonzero(x: Expression) -> Expression:
    return 1 - _is_zero(x)


def _rsqrt(x: Expression) -> Expression:
    return 1 / x.apply("sqrt")


def _clamp(x: Expression, lowest: Any = None, highest: Any = None) -> Expression:
    x = x if lowest is None else x.apply("maximum", lowest)
    return x if highest is None else x.apply("minimum", highest)


def _power(x: Expression, exponent: float) -> Expression:
    positive = x.apply("sqrt") if abs(exponent) == 0.5 else math.prod([x] * (int(abs(exponent)) - 1), start=x)
    return positive if exponent > 0 else 1 / positive


def _lerp(a: Expression, b: Expression, share: Any) -> Expression:
    is_nearer_a = a.builder.value(share).apply("abs").apply("less", 0.5)
    return _where(is_nearer_a, a + (b - a) * share, b - (b - a) * (1 - share))


def _log1p(x: Expression) -> Expression:
    """The factor makes up for the rounding of 1 + x."""
    total = 1 + x
    is_plain = total.apply("equal", 1) + x.apply("equal", math.inf)
    return _where(is_plain, x, total.apply("log") * (x / (total - 1)))


def _expm1(x: Expression) -> Expression:
    return (x * 0.5).apply("tanh") * (x.apply("exp") + 1)


def _softplus(x: Expression, beta: float = 1, threshold: float = 20) -> Expression:
    return _where((x * beta).apply("less_equal", threshold), _log1p((x * beta).apply("exp")) / beta, x)


def _activated(x: Expression, activation: str) -> Expression:
    if activation.startswith("gelu"):
        return x.apply(activation)
    return x * (x * {"silu": 1, "quick_gelu": ops.QUICK_GELU_SLOPE}[activation]).apply("sigmoid")


for _name in ("neg", "abs", "sqrt", "exp", "log", "sin", "cos", "tanh", "erf", "sigmoid"):
    _define(getattr(aten, _name).default, functools.partial(Expression.apply, name=_name))
_define(_both("add"), lambda a, b, alpha: a + b * alpha, promotes=3)
_define(_both("sub"), lambda a, b, alpha: a - b * alpha, promotes=3)
_define(_both("rsub"), lambda a, b, alpha: b - a * alpha, promotes=3)
_define(_both("mul"), lambda a, b: a * b, promotes=2, keeps_a_scalar=True)
_define(_both("div"), lambda a, b: a / b, promotes=2, keeps_a_scalar=True)
_define(aten.addcmul.default, lambda x, a, b, factor: x + a * factor * b, promotes=3)
_define(aten.addcdiv.default, lambda x, a, b, factor: x + a * factor / b, promotes=3)
_define(aten.lerp.Scalar, _lerp, promotes=2)
_define(aten.lerp.Tensor, _lerp, promotes=3)
_define(aten.reciprocal.default, lambda x: 1 / x)
_define(aten.rsqrt.default, _rsqrt)
_define(aten.pow.Tensor_Scalar, _power, fits=lambda _, exponent: exponent in (-2, -1, -0.5, 0.5, 1, 2, 3, 4))
_define(aten.log1p.default, _log1p)
_define(aten.expm1.default, _expm1)
_define(aten.maximum.default, lambda a, b: a.apply("maximum", b))
_define(aten.minimum.default, lambda a, b: a.apply("minimum", b))
_define([aten.clamp.default, aten.clamp.Tensor, aten.clamp_min.default, aten.hardtanh.default], _clamp)
_define(aten.clamp_max.default, lambda x, highest: _clamp(x, None, highest))
_define(aten.floor.default, lambda x: x.apply("floor"))
_define(aten.ceil.default, lambda x: -(-x).apply("floor"))

_define(aten.relu.default, lambda x: _clamp(x, 0))
_define(aten.leaky_relu.default, lambda x, slope: _where(x.apply("less_equal", 0), x * slope, x))
_define(
    aten.elu.default,
    lambda x, alpha, scale, inner: _where(x.apply("less", 0), _expm1(x * inner) * (alpha * scale), x * scale),
)
_define(aten.hardsigmoid.default, lambda x: _clamp(x + 3, 0, 6) / 6)
_define(aten.hardswish.default, lambda x: x * _clamp(x + 3, 0, 6) / 6)
_define(aten.softplus.default, _softplus)
_define(aten.mish.default, lambda x: x * _softplus(x).apply("tanh"))
_define(aten.silu.default, lambda x: _activated(x, "silu"))
_define(aten.gelu.default, lambda x, form: x.apply("gelu_tanh" if form == "tanh" else "gelu"))
_define(ops.quick_gelu, lambda x: _activated(x, "quick_gelu"))
_define(ops.gated_activation, lambda x, up, activation: _activated(x, activation) * up)

_COMPARISONS: dict[str, Callable[..., Expression]] = {
    "lt": lambda a, b: a.apply("less", b),
    "le": lambda a, b: a.apply("less_equal", b),
    "gt": lambda a, b: a.builder.apply("less", b, a),
    "ge": lambda a, b: a.builder.apply("less_equal", b, a),
    "eq": lambda a, b: a.apply("equal", b),
    "ne": lambda a, b: 1 - a.apply("equal", b),
}
for _name, _write in _COMPARISONS.items():
    _define(_both(_name), _write, promotes=2, on_bools=True)
_define([aten.logical_not.default, aten.bitwise_not.default], _is_zero, on_bools=True)
_define([aten.logical_and.default, aten.bitwise_and.Tensor], lambda a, b: is_nonzero(a) * is_nonzero(b), on_bools=True)
_define([aten.logical_or.default, aten.bitwise_or.Tensor], lambda a, b: 1 - _is_zero(a) * _is_zero(b), on_bools=True)
_define(aten.isnan.default, lambda x: 1 - x.apply("equal", x), on_bools=True)
_define(aten.isinf.default, lambda x: x.apply("abs").apply("equal", math.inf), on_bools=True)
_define(aten.where.self, _where, on_bools=True)
_define(_both("masked_fill"), lambda x, mask, value: _where(mask, value, x))
_define(aten.clone.default, lambda x, _: x, on_bools=True)
_define(PrivateAten.to_copy.default, lambda x, *_: x, on_bools=True)


def _count(x: Expression) -> Any:
    return x.width if isinstance(x.width, int) else x.apply("width")


def _mean(x: Expression, *_: Any) -> Expression:
    return x.apply("mean")


def _spread(name: str, x: Expression, _: Any, correction: float | None, *__: Any) -> Expression:
    freedom = _count(x) - (1 if correction is None else correction)
    return x.apply(name, _mean(x), freedom.apply("maximum", 0) if isinstance(freedom, Expression) else max(freedom, 0))


def _softmax(x: Expression, *_: Any) -> Expression:
    weights = (x - x.apply("max")).apply("exp")
    return weights * (1 / weights.apply("sum"))


def _log_softmax(x: Expression, *_: Any) -> Expression:
    shifted = x - x.apply("max")
    return shifted - shifted.apply("exp").apply("sum").apply("log")


def _logsumexp(x: Expression, *_: Any) -> Expression:
    shift = _where(x.apply("max").apply("abs").apply("equal", math.inf), 0, x.apply("max"))
    return (x - shift).apply("exp").apply("sum").apply("log") + shift


def _scaled(normed: Expression, weight: Expression | None, bias: Expression | None) -> Expression:
    if weight is not None and bias is not None:
        return normed.apply("mul_add", weight, bias)
    normed = normed if weight is None else normed * weight
    return normed if bias is None else normed + bias


def _rms_norm(x: Expression, weight: Expression | None, eps: float, offset: float) -> Expression:
    mean_square = (x * x).apply("sum") / _count(x)
    return _scaled(x * _rsqrt(mean_square + eps), weight + offset if weight and offset else weight, None)


def _layer_norm(x: Expression, weight: Expression | None, bias: Expression | None, eps: float) -> Expression:
    deviation = x.apply("deviation", _mean(x), _count(x))
    # The square may overflow, and eps then makes no difference.
    root = _where(deviation.apply("less", 2.0**60), (deviation * deviation + eps).apply("sqrt"), deviation)
    return _scaled((x - _mean(x)) * (1 / root), weight, bias)


def _over_last(x: torch.Tensor, dims: Any, *_: Any) -> bool:
    dims = [dims] if isinstance(dims, int) else dims or range(x.dim())
    return [dim % x.dim() for dim in dims] == [x.dim() - 1]


_REDUCTIONS: dict[Any, Callable[..., Any]] = {
    aten.sum.dim_IntList: lambda x, *_: x.apply("sum"),
    aten.mean.dim: _mean,
    aten.amax.default: lambda x, *_: x.apply("max"),
    aten.amin.default: lambda x, *_: -(-x).apply("max"),
    aten.max.dim: lambda x, *_: [x.apply("max")],
    aten.min.dim: lambda x, *_: [-(-x).apply("max")],
    aten.var.correction: functools.partial(_spread, "variance"),
    aten.std.correction: functools.partial(_spread, "deviation"),
    aten.var_mean.correction: lambda x, *rest: [_spread("variance", x, *rest), _mean(x)],
    aten.logsumexp.default: _logsumexp,
    PrivateAten.softmax.default: _softmax,
    PrivateAten.log_softmax.default: _log_softmax,
}
for _target, _write in _REDUCTIONS.items():
    _define(_target, _write, fits=_over_last, reduces=True)
_define(
    aten.linalg_vector_norm.default,
    lambda x, order, *_: (x * x).apply("sum").apply("sqrt") if order == 2 else x.apply("abs").apply("sum"),
    fits=lambda x, order, dims, *_: order in (1, 2) and _over_last(x, dims),
    reduces=True,
)
_define(ops.rms_norm, _rms_norm, reduces=True)
_define(ops.add_rms_norm, lambda x, other, *rest: [_rms_norm(x + other, *rest), x + other], reduces=True)
_define(ops.layer_norm, _layer_norm, reduces=True)
_define(ops.add_layer_norm, lambda x, other, *rest: [_layer_norm(x + other, *rest), x + other], reduces=True)


def _batch_norm(x: Expression, weight: Any, bias: Any, mean: Any, variance: Any, _: float, eps: float) -> Any:
    factor = _scaled(_rsqrt(variance + eps), weight, None)
    return [_scaled(x - mean, factor, bias)]


_define(PrivateAten.batch_norm_for_inference.default, _batch_norm)

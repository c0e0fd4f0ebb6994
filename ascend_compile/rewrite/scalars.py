"""Scalars that are computed from symbolic sizes. torch traces their arithmetic on tensors without dimensions."""

import functools
from typing import Any

import torch
from torch import SymFloat, SymInt
from torch.fx import Node
from torch.fx.node import map_aggregate

from ascend_compile._torch.operators import PrivateAten, outside_dispatch_modes
from ascend_compile._torch.symbolic import free_symbols, hint_of
from ascend_compile._torch.tensors import tree_leaves
from ascend_compile.rewrite.nodes import fake, has_tag, is_aten, is_small_formula, is_tensor, packet, tensor
from ascend_compile.rewrite.pattern import constant_of
from ascend_compile.rewrite.sizes import Sizes

aten = torch.ops.aten

_NOT_TAGGED_POINTWISE = (aten.scalar_tensor, PrivateAten.to_copy, aten.true_divide, aten.floor_divide)


def constant_given(size: Any, scalar: Any, sizes: Sizes) -> float | None:
    """The value of a scalar that depends on nothing but this size, which a guard then fixes."""
    if not _follows_from(set(free_symbols(size)), scalar):
        return None
    if isinstance(size, SymInt) and (hint_of(size) is None or not sizes.holds(size == hint_of(size))):
        return None
    with outside_dispatch_modes():
        return float(_evaluate(scalar))


def _follows_from(symbols: set[Any], scalar: Any) -> bool:
    if isinstance(fake(scalar), SymInt | SymFloat):
        return set(free_symbols(fake(scalar))) <= symbols
    return not isinstance(scalar, Node) or is_small_formula(scalar, functools.partial(_is_a_step, symbols))


def _is_a_step(symbols: set[Any], scalar: Node) -> bool:
    if isinstance(fake(scalar), SymInt | SymFloat):
        return _follows_from(symbols, scalar)
    if constant_of(scalar) is not None:
        return True
    if not is_tensor(scalar) or not is_aten(scalar) or tensor(scalar).dim() or tensor(scalar).device.type != "cpu":
        return False
    is_arithmetic = has_tag(scalar, torch.Tag.pointwise) or packet(scalar) in _NOT_TAGGED_POINTWISE
    is_repeatable = is_arithmetic and not has_tag(scalar, torch.Tag.nondeterministic_seeded)
    numbers = [each for each in tree_leaves((scalar.args, scalar.kwargs)) if not isinstance(each, Node)]
    return is_repeatable and all(_follows_from(symbols, each) for each in numbers)


def _evaluate(scalar: Any) -> Any:
    if is_tensor(scalar) and (constant := constant_of(scalar)) is not None:
        return torch.tensor(constant, dtype=tensor(scalar).dtype)
    if is_tensor(scalar):
        args, kwargs = map_aggregate((scalar.args, scalar.kwargs), _evaluate)
        return scalar.target(*args, **kwargs)
    value = fake(scalar)
    return hint_of(value) if isinstance(value, SymInt | SymFloat) else value

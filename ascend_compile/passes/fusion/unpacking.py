"""Tell which codes a chain of integer steps takes out of a packed weight, by running it on every byte.

That covers shifts, masks, divisions and sign extensions in any order, with no pattern for each.
"""

import functools
import math
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from ascend_compile._torch.operators import PrivateAten, outside_dispatch_modes
from ascend_compile.ops.weight_only import HIGH_FIRST, LOW_FIRST, UNPACKED, WORD_DTYPES, codes_per_word, unpack
from ascend_compile.rewrite.emit import Refused, require
from ascend_compile.rewrite.nodes import arguments, calls, is_aten, is_small_formula, is_tensor, operand, packet, tensor
from ascend_compile.rewrite.sizes import plain

aten = torch.ops.aten

_BITWISE = {
    *(aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor, aten.bitwise_left_shift, aten.bitwise_right_shift),
    *(aten.__lshift__, aten.__rshift__, PrivateAten.to_copy),
}
_ARITHMETIC = {
    *(aten.add, aten.sub, aten.mul, aten.div, aten.floor_divide, aten.remainder),
    *(aten.where, aten.gt, aten.ge, aten.lt, aten.le),
}
_KEEP_ORDER = (aten.reshape.default, aten.clone.default)
_MAKE_CONSTANTS = {aten.arange, aten.full, aten.scalar_tensor, aten.lift_fresh_copy, aten.reshape, aten.expand}
_LARGEST_CONSTANT, _MOST_STEPS = 8, 100
_UNKNOWN = "the codes are unpacked in a way that the rule does not know"


@dataclass(frozen=True)
class Codes:
    """A value whose elements, in order, are [any, fields, run], where those of `words` are [any, run]."""

    words: Node
    packing: str
    signed: bool
    zero_point: float
    run: int
    steps: frozenset[Node] = frozenset()


@dataclass(frozen=True)
class _Probed:
    words: Node
    values: Tensor
    """[probes, fields]"""
    run: int = 1
    steps: frozenset[Node] = frozenset()


def codes_of(node: Node) -> Codes:
    with outside_dispatch_modes():
        try:
            probed = _probe(node)
        finally:
            _probe.cache_clear()
        words = _probes(tensor(probed.words).dtype)
        for packing, signed in product((UNPACKED, LOW_FIRST, HIGH_FIRST), (False, True)):
            is_possible = packing != UNPACKED or words.dtype.itemsize == 1
            if is_possible and codes_per_word(words, packing) == probed.values.shape[1]:
                differences = (unpack(words, packing, signed, 1).double() - probed.values.double()).unique()
                if len(differences) == 1 and differences.abs() <= 256:
                    return Codes(probed.words, packing, signed, differences.item(), probed.run, probed.steps)
    raise Refused("the codes are not the 4- or 8-bit fields of their words, in order")


def is_constant(value: Any) -> bool:
    """A number, or a few numbers that the program spells out."""
    if not isinstance(value, Node):
        return isinstance(value, int | float | str | list | tuple | torch.dtype | torch.device | torch.layout | None)
    return is_small_formula(value, _keeps_constants)


def _keeps_constants(node: Node) -> bool:
    if not is_tensor(node) or not isinstance(tensor(node).numel(), int) or tensor(node).numel() > _LARGEST_CONSTANT:
        return False
    return node.op == "get_attr" or (is_aten(node) and packet(node) in _MAKE_CONSTANTS | _BITWISE | _ARITHMETIC)


def _evaluate(node: Node) -> Any:
    if node.op == "get_attr":
        return getattr(node.graph.owning_module, str(node.target)).cpu()
    return _call(node, _evaluate)


def _call(node: Node, value_of: Any) -> Any:
    target: Any = node.target
    on_host = {"device": "cpu"} if "device" in node.kwargs else {}
    return target(*map_arg(node.args, value_of), **{**map_arg(node.kwargs, value_of), **on_host})


def _probes(dtype: torch.dtype) -> Tensor:
    """Every byte at every fourth bit, among zeros, ones and noise."""
    placed = torch.arange(256, device="cpu")[:, None] << torch.arange(0, 8 * dtype.itemsize, 4, device="cpu")
    noise = torch.randint(2**32, placed.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return torch.cat((placed, ~placed, noise)).to(dtype).view(-1, 1)


@functools.cache
def _probe(node: Node) -> _Probed:
    try:
        # The cache has counted each node that this search has entered.
        require(_probe.cache_info().misses <= _MOST_STEPS, _UNKNOWN)
        probed = _probe_step(node)
    except Refused:
        if tensor(node).dtype not in WORD_DTYPES:
            raise
        return _Probed(node, _probes(tensor(node).dtype))
    return replace(probed, steps=probed.steps | {node})


def _probe_step(node: Node) -> _Probed:
    require(all(isinstance(plain(size), int) for size in tensor(node).shape), _UNKNOWN)
    if calls(node, *_KEEP_ORDER):
        return _probe(operand(node))
    if calls(node, aten.expand.default):
        return _broadcast(operand(node), node)
    if calls(node, aten.cat.default, aten.stack.default):
        parts, dim = arguments(node)
        require(all(tensor(part).shape == tensor(parts[0]).shape for part in parts), _UNKNOWN)
        return _joined(parts, math.prod(tensor(parts[0]).shape[dim % tensor(node).dim() :]), node)
    if calls(node, aten.slice_scatter.default):
        return _scattered(node)
    if calls(node, aten.copy.default):
        probed = _in_dtype_of(_broadcast(arguments(node)[1], node), node)
        overwritten = [operand(node)] if calls(operand(node), aten.slice.Tensor) else []
        return replace(probed, steps=probed.steps.union(overwritten))
    require(is_aten(node) and packet(node) in _BITWISE | _ARITHMETIC, _UNKNOWN)
    return _elementwise(node)


def _in_dtype_of(probed: _Probed, node: Node) -> _Probed:
    return replace(probed, values=probed.values.to(tensor(node).dtype))


def _merged(parts: list[_Probed], values: Tensor, run: int) -> _Probed:
    require(all(part.words is parts[0].words for part in parts), "the codes come from several tensors")
    return _Probed(parts[0].words, values, run, frozenset(step for part in parts for step in part.steps))


def _joined(nodes: list[Node], run: int, node: Node) -> _Probed:
    parts = [_in_dtype_of(_probe(each), node) for each in nodes]
    require(all(part.values.shape[1] == 1 for part in parts), _UNKNOWN)
    return _merged(parts, torch.cat([part.values for part in parts], 1), run)


def _scattered(node: Node) -> _Probed:
    """As in `out[:, 0::2] = low; out[:, 1::2] = high`."""
    shape, (_, _, dim, _, _, fields) = tensor(node).shape, arguments(node)
    parts: dict[int, Node] = {}
    written, steps = node, []
    while calls(written, aten.slice_scatter.default) and len(parts) < fields:
        steps.append(written)
        written, part, part_dim, *place = arguments(written)
        require(part_dim == dim and all(isinstance(each, int | None) for each in place), _UNKNOWN)
        start, end, step = slice(*place).indices(shape[dim])
        require(step == fields and len(range(start, end, step)) * fields == shape[dim], _UNKNOWN)
        parts.setdefault(start, part)
    require(len(parts) == fields, _UNKNOWN)
    probed = _joined([parts[field] for field in range(fields)], math.prod(shape[dim:][1:]), node)
    return replace(probed, steps=probed.steps.union(steps))


def _wider_dims(shape: torch.Size, result: torch.Size) -> list[int]:
    """Counted from the end."""
    return [dim for dim in range(-len(result), 0) if result[dim] != (shape[dim] if dim >= -len(shape) else 1)]


def _broadcast(source: Node, node: Node) -> _Probed:
    probed, shape = _probe(source), tensor(node).shape
    if not (wider := _wider_dims(tensor(source).shape, shape)):
        return probed
    require(len(wider) == 1 and probed.values.shape[1] == 1, _UNKNOWN)
    return replace(probed, values=probed.values.expand(-1, shape[wider[0]]), run=math.prod(shape[wider[0] :][1:]))


def _elementwise(node: Node) -> _Probed:
    inputs, shape = node.all_input_nodes, tensor(node).shape
    require(
        all((is_tensor(each) and tensor(each).device == tensor(node).device) or is_constant(each) for each in inputs),
        _UNKNOWN,
    )
    require(all(isinstance(each, Node) or is_constant(each) for each in arguments(node)), _UNKNOWN)
    parts = {each: _broadcast(each, node) for each in inputs if not is_constant(each)}
    require(parts and len({(part.run, part.values.shape) for part in parts.values()}) == 1, _UNKNOWN)
    first = next(iter(parts.values()))
    # Not every int32 is probed. That is a proof while each bit comes from one other, and once four bits are left.
    keeps_bits_apart = packet(node) in _BITWISE and len(parts) == 1 and next(iter(parts)) is node.args[0]
    is_narrow = tensor(first.words).dtype.itemsize == 1 or all(
        len(each.values.unique()) <= 16 for each in parts.values()
    )
    require(keeps_bits_apart or is_narrow, _UNKNOWN)

    def value_of(each: Node) -> Any:
        if each in parts:
            return parts[each].values
        constant = _evaluate(each)
        if constant.numel() > 1:
            (dim, *others) = _wider_dims(torch.Size(), constant.shape)
            place = constant.numel(), math.prod(shape[dim:][1:])
            require(not others and place == (first.values.shape[1], first.run), _UNKNOWN)
        return constant.flatten() if constant.dim() else constant

    divides = packet(node) in (aten.div, aten.floor_divide, aten.remainder)
    require(
        not divides or (is_constant(node.args[1]) and torch.as_tensor(map_arg(node.args[1], value_of)).all()), _UNKNOWN
    )
    return _merged(list(parts.values()), _call(node, value_of), first.run)

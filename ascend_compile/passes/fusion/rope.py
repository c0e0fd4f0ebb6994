"""Fuse rotary position embedding, in its NeoX, interleaved, complex and partial forms."""

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile.passes.fusion.matching import joined_halves, last_dim_slice
from ascend_compile.rewrite.emit import Emit, Refused, require
from ascend_compile.rewrite.formulas import reshape
from ascend_compile.rewrite.nodes import arguments, calls, is_tensor, operand, operands, tensor, unwidened
from ascend_compile.rewrite.pattern import Argument, Call, Pattern, Value
from ascend_compile.rewrite.rule import Stage, rule

aten = torch.ops.aten

x, first, second, cos, sin = map(Value, ("x", "first", "second", "cos", "sin"))


def _along_last(node: Node) -> str | None:
    dim, rank = arguments(node)[1], tensor(node).dim()
    return None if dim % rank == rank - 1 else f"the parts are joined along dimension {dim}, not the last"


def _joined(left: Pattern, right: Pattern) -> Pattern:
    """Two parts one after the other, or interleaved. `pairs` is bound in the second case."""
    side_by_side = Call(aten.cat.default, [left, right], where=_along_last)
    return side_by_side | reshape(Call(aten.stack.default, [left, right], where=_along_last).named("pairs"))


def _split_source(emit: Emit, first: Node, second: Node, pairs: Node | None) -> Node:
    """The tensor that `first` and `second` are the halves of, or the even and the odd channels of."""
    require(tensor(first).dim() > 0, "the parts have no channels")
    *leading, half = tensor(first).shape
    require(emit.sizes.equal(tensor(second).shape, (*leading, half)), "the two parts differ in shape")
    if pairs is None:
        if whole := joined_halves(emit, first, second):
            return unwidened(whole)
        raise Refused("the parts are not the first and the second half of the last dimension")
    require(emit.sizes.equal(tensor(pairs).shape, (*leading, half, 2)), "the results are not paired by channel")
    if _are_even_and_odd(emit, first, second):
        require(emit.sizes.holds(tensor(operand(first)).shape[-1] == 2 * half), "some channels are left out")
        return unwidened(operand(first))
    if calls(first, aten.select.int) and calls(second, aten.select.int):
        paired, last = operand(first), len(leading) + 1
        if arguments(first) == [paired, last, 0] and arguments(second) == [paired, last, 1]:
            require(emit.sizes.holds(tensor(paired).shape[-1] == 2), "the channels are not in pairs")
            return _unpaired(emit, paired)
    raise Refused("the parts are not the even and the odd channels")


def _are_even_and_odd(emit: Emit, first: Node, second: Node) -> bool:
    even, odd = last_dim_slice(first), last_dim_slice(second)
    if not even or not odd or even[0] is not odd[0]:
        return False
    return emit.sizes.equal((*even[1:], *odd[1:], *tensor(first).shape), (0, 2, 1, 2, *tensor(second).shape))


def _unpaired(emit: Emit, paired: Node) -> Node:
    *leading, half, _ = tensor(paired).shape
    source = unwidened(paired)
    source = unwidened(operand(source)) if calls(source, aten.reshape.default) else source
    return emit.reshape(source, (*leading, 2 * half))


def _rotate(emit: Emit, x: Node, cos: Node, sin: Node, rope_style: int) -> Node:
    shape = tensor(x).shape
    for table in (tensor(cos), tensor(sin)):
        per_channel = table.dim() > 0 and emit.sizes.holds(table.shape[-1] == shape[-1])
        require(per_channel and emit.sizes.broadcasts(table.shape, shape), "cos and sin do not fit the input")
    return emit(ops.rope, *emit.promoted(x), cos, sin, rope_style)


def for_both_of_a_pair(emit: Emit, table: Node, *, interleaved: bool) -> Node:
    """A table of one angle a pair, as one angle a channel. Layers share the result, so it is made once a step."""
    require(tensor(table).dim() > 0, "cos and sin do not fit the input")
    *leading, half = tensor(table).shape
    if interleaved:
        return emit.reshape(emit(aten.stack.default, [table, table], len(leading) + 1), (*leading, 2 * half))
    return emit(aten.cat.default, [table, table], len(leading))


@rule(x * cos + _joined(-second, first).named("partners") * sin, name="rope", stage=Stage.RECOGNISE)
def rope_of_whole_heads(
    emit: Emit, x: Node, first: Node, second: Node, cos: Node, sin: Node, pairs: Node | None, partners: Node
) -> Node:
    source = _split_source(emit, first, second, pairs)
    require(_same_values(emit, source, x), "the rotated operand is not the one that cos multiplies")
    require(emit.sizes.equal(tensor(partners).shape, tensor(x).shape), "the rotated channels change shape")
    return _rotate(emit, x, cos, sin, ops.NEOX if pairs is None else ops.INTERLEAVED)


def _same_values(emit: Emit, first: Node, second: Node) -> bool:
    def source(node: Node) -> Node:
        node = unwidened(node)
        return source(operand(node)) if calls(node, aten.reshape.default) else node

    return source(first) is source(second) and emit.sizes.equal(tensor(first).shape, tensor(second).shape)


@rule(_joined(first * cos - second * sin, second * cos + first * sin), name="rope", stage=Stage.RECOGNISE)
def rope_of_paired_channels(emit: Emit, first: Node, second: Node, cos: Node, sin: Node, pairs: Node | None) -> Node:
    interleaved = pairs is not None
    if not interleaved and _are_even_and_odd(emit, first, second):
        # DeepSeek pairs channels as the interleaved style does, and leaves the results where NeoX has them.
        x, rope_style = unwidened(operand(first)), ops.INTERLEAVED_TO_NEOX
        require(emit.sizes.holds(tensor(x).shape[-1] == 2 * tensor(first).shape[-1]), "some channels are left out")
    else:
        x, rope_style = _split_source(emit, first, second, pairs), ops.INTERLEAVED if interleaved else ops.NEOX
    cos, sin = (for_both_of_a_pair(emit, table, interleaved=interleaved) for table in (cos, sin))
    rotated = _rotate(emit, x, cos, sin, rope_style)
    return emit.reshape(rotated, tensor(emit.root).shape) if interleaved else rotated


_as_complex = Call(aten.view_as_complex.default, Argument("paired"))


@rule(
    reshape(Call(aten.view_as_real.default, _as_complex * Argument("rotations")).named("pairs")),
    name="rope",
    stage=Stage.RECOGNISE,
)
def rope_of_complex_pairs(emit: Emit, paired: Node, rotations: Node, pairs: Node) -> Node:
    require(is_tensor(rotations) and tensor(rotations).is_complex(), "the factor is not complex")
    require(not tensor(rotations).is_conj(), "the factor is conjugated")
    require(emit.sizes.equal(tensor(pairs).shape, tensor(paired).shape), "cos and sin do not fit the input")
    parts = emit(aten.view_as_real.default, rotations)
    cos, sin = (emit(aten.select.int, parts, tensor(rotations).dim(), index) for index in (0, 1))
    cos, sin = (for_both_of_a_pair(emit, table, interleaved=True) for table in (cos, sin))
    return emit.reshape(_rotate(emit, _unpaired(emit, paired), cos, sin, ops.INTERLEAVED), tensor(emit.root).shape)


_rotated = Call(ops.rope, *map(Argument, ("leading", "cos", "sin", "rope_style")))


@rule(
    Call(aten.cat.default, [_rotated, Argument("rest")], where=_along_last),
    name="rope",
    counted=False,
    stage=Stage.FUSE,
)
def partial_rope(emit: Emit, leading: Node, rest: Node, cos: Node, sin: Node, rope_style: int) -> Node:
    head, tail = last_dim_slice(leading), last_dim_slice(rest)
    if head is None or tail is None or head[0] is not tail[0]:
        raise Refused("the parts are not slices of one tensor")
    require(emit.sizes.equal((*head[1:], *tail[1:]), (0, 1, tensor(leading).shape[-1], 1)), "the slices do not adjoin")
    return emit(ops.rope, *emit.promoted(head[0]), cos, sin, rope_style)


_normed = Call(ops.rms_norm, Argument("x")).named("norm")
_regrouped = _normed | reshape(_normed).named("regrouped")


@rule(
    Call(ops.rope, _regrouped | Call(aten.permute.default, _regrouped, Argument("order"))).named("rotation"),
    stage=Stage.COMBINE,
)
def qk_norm_rope(
    emit: Emit, x: Node, norm: Node, regrouped: Node | None, order: list[int] | None, rotation: Node
) -> Node:
    shape = tensor(regrouped or x).shape
    keeps_last = order is None or order[-1] == len(shape) - 1
    require(
        keeps_last and len(shape) > 0 and emit.sizes.holds(shape[-1] == tensor(x).shape[-1]),
        "the norm is not over one head's channels",
    )
    x = emit.permute(emit.reshape(x, shape), order or [])
    return emit(ops.norm_rope, **operands(rotation) | operands(norm) | {"x": emit.promoted(x)[0]})

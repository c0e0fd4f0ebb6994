"""Give each operation one spelling, drop those that do nothing, and compute equal values once.

Views become reshape, permute, slice, select and expand, with dimensions counted from the front.
"""

import operator
from collections.abc import Callable, Hashable
from itertools import accumulate
from typing import Any

import torch
from torch.fx import Node

from ascend_compile._torch.dynamo import is_erased
from ascend_compile._torch.operators import PrivateAten
from ascend_compile._torch.symbolic import statically_known_true
from ascend_compile._torch.tensors import storage_id
from ascend_compile.rewrite.emit import Context, erase_if_unused
from ascend_compile.rewrite.nodes import (
    ALLOCATIONS,
    arguments,
    base_of,
    calls,
    escapes,
    has_tag,
    is_aten,
    is_cast,
    is_tensor,
    is_view,
    operand,
    packet,
    tensor,
    unwidened,
)
from ascend_compile.rewrite.sizes import plain, provably_equal, same_layout
from ascend_compile.rewrite.storage import current_value, fills_new_storage, placement_shows, storage_is_inherited

aten = torch.ops.aten

Respell = Callable[..., Node | None]
"""Takes a node and its arguments. Changes the node, and returns an earlier one with the same values, if any."""

_RESPELL: dict[Any, Respell] = {}
_RESHAPES = {
    aten.reshape.default,
    aten.view.default,
    PrivateAten.unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
}


def canonicalise(context: Context, *, share_arithmetic: bool) -> None:
    seen: dict[Hashable, Node] = {}
    for node in list(context.graph.nodes):
        if is_erased(node) or node.op != "call_function" or context.sizes.depends_on_data(node):
            continue
        if node.target in _RESHAPES:
            _skip_reshapes(node, context)
        respell = _RESPELL.get(node.target)
        twin = respell(node, *arguments(node)) if respell and _is_strided(node) else None
        if twin and _can_stand_in(twin, node) and _merge(node, twin, context):
            continue
        if _is_repeatable(node) and (share_arithmetic or is_view(node) or is_cast(node)):
            twin = seen.setdefault((node.target, _key(arguments(node))), node)
            if twin is not node and (is_erased(twin) or not _merge(node, twin, context)):
                seen[node.target, _key(arguments(node))] = node
    context.graph.eliminate_dead_code()


def _is_strided(node: Node) -> bool:
    values = [tensor(each) for each in (node, *node.all_input_nodes) if is_tensor(each)]
    return all(each.layout == torch.strided and not each.is_nested for each in values)


def _can_stand_in(original: Node, copy: Node) -> bool:
    """Whether no user could tell that it has the original's memory, where it had other memory with those values."""
    memory = base_of(original)
    if memory is base_of(copy):
        return True
    # A copy of a written input is a snapshot. With it, the write can stay a write.
    if any(calls(user, aten.copy_.default) and user.args[0] is memory for user in memory.users):
        return False
    return not placement_shows(copy) and (not storage_is_inherited(copy) or fills_new_storage(original))


def _merge(node: Node, twin: Node, context: Context) -> bool:
    """Use `twin` in place of `node`, unless the caller or a user could tell them apart."""
    if any(user.op == "output" for user in node.users) or (not is_view(node) and escapes(node)):
        return False
    if not context.layout_is_free(node) and not same_layout(tensor(node), current_value(twin)):
        return False
    node.replace_all_uses_with(twin)
    erase_if_unused(node)
    return True


def _is_repeatable(node: Node) -> bool:
    random = has_tag(node, torch.Tag.nondeterministic_seeded)
    pure = is_aten(node) and not random and not node.is_impure() and packet(node) not in ALLOCATIONS
    return pure and is_tensor(node) and _is_strided(node)


def _key(argument: Any) -> Hashable:
    if isinstance(argument, list | tuple):
        return tuple(map(_key, argument))
    # The text tells 1 from 1.0 from True, and 0.0 from -0.0.
    return argument if isinstance(argument, Node) else repr(argument)


def _respells(*targets: Any) -> Callable[[Respell], Respell]:
    def register(respell: Respell) -> Respell:
        _RESPELL.update(dict.fromkeys(targets, respell))
        return respell

    return register


def _become(node: Node, target: Any, *args: Any, **kwargs: Any) -> None:
    node.target, node.args, node.kwargs = target, args, kwargs


def _if_same_kind(node: Node, x: Any) -> Node | None:
    same = is_tensor(x) and _element_type(tensor(x)) == _element_type(tensor(node))
    return x if same and provably_equal(tensor(x).shape, tensor(node).shape) else None


def _element_type(value: torch.Tensor) -> Hashable:
    return value.dtype, value.device, value.is_conj(), value.is_neg()


@_respells(aten.alias.default, aten.detach.default, aten.clone.default, aten.expand.default)
def _identity(node: Node, x: Node, *_: Any) -> Node | None:
    return _if_same_kind(node, x)


@_respells(aten.copy.default, aten.slice_scatter.default)
def _overwrite(node: Node, destination: Node, source: Node, *_: Any) -> Node | None:
    return _if_same_kind(node, source)


def _skip_reshapes(node: Node, context: Context) -> None:
    """Reshape the first of a chain directly, unless one on the way makes a copy whose strides are needed."""
    source = operand(node)
    while calls(source, aten.reshape.default):
        source = operand(source)
    if source is operand(node):
        return
    wanted = tensor(node)
    only_views = storage_id(wanted) == storage_id(tensor(source))
    if only_views or context.layout_is_free(node) or same_layout(current_value(source).reshape(wanted.shape), wanted):
        _become(node, aten.reshape.default, source, [plain(size) for size in wanted.shape])


@_respells(*_RESHAPES)
def _reshape(node: Node, source: Node, *_: Any) -> Node | None:
    # A reshape stays a view even where a pass has changed strides that nothing could tell.
    _become(node, aten.reshape.default, source, [plain(size) for size in tensor(node).shape])
    return _if_same_kind(node, source)


@_respells(aten.permute.default)
def _permute(node: Node, x: Node, order: list[int]) -> Node | None:
    order = [dim % len(order) for dim in order]
    if calls(x, aten.permute.default):
        x, order = operand(x), [arguments(x)[1][dim] for dim in order]
    _become(node, aten.permute.default, x, order)
    return x if order == sorted(order) else None


@_respells(aten.transpose.int, aten.t.default)
def _transpose(node: Node, x: Node, first: int = 0, second: int = -1) -> Node | None:
    order = list(range(tensor(x).dim()))
    if order:
        order[first], order[second] = order[second], order[first]
    return _permute(node, x, order)


@_respells(aten.slice.Tensor)
def _slice(node: Node, x: Node, dim: int, start: Any, end: Any, step: Any) -> Node | None:
    dim %= tensor(x).dim()
    size, start = plain(tensor(x).shape[dim]), start if start is not None else 0
    if all(isinstance(each, int | None) for each in (size, start, end, step)):
        start, end, step = slice(start, end, step).indices(size)
    _become(node, aten.slice.Tensor, x, dim, start, end, step)
    joined = calls(x, aten.cat.default, aten.slice_scatter.default)
    if joined and all(isinstance(each, int) for each in (size, start, end)) and step == 1 and not escapes(node):
        piece = _if_same_kind(node, x) or _piece_of_joined(node, x, dim, start, end)
        # A copy that only gave the joining its strides is no longer needed.
        if piece and calls(piece, aten.clone.default) and _can_stand_in(operand(piece), node):
            return _if_same_kind(node, operand(piece)) or piece
        return piece
    return _if_same_kind(node, x)


def _piece_of_joined(node: Node, x: Node, dim: int, start: int, end: int) -> Node | None:
    """A slice that takes back one of the pieces that x was put together from."""
    if calls(x, aten.cat.default) and arguments(x)[1] == dim:
        # An empty vector may be joined to tensors of any rank.
        parts = [part for part in arguments(x)[0] if tensor(part).dim() == tensor(x).dim()]
        starts = accumulate((tensor(part).shape[dim] for part in parts), initial=0)
        return next(
            (
                _if_same_kind(node, part)
                for part, at in zip(parts, starts, strict=False)
                if provably_equal([at], [start])
            ),
            None,
        )
    if calls(x, aten.slice_scatter.default):
        base, written, written_dim, *place = arguments(x)
        if written_dim % tensor(x).dim() == dim and all(isinstance(each, int | None) for each in place):
            first, last, step = slice(*place).indices(plain(tensor(x).shape[dim]))
            if (first, last, step) == (start, end, 1):
                return _if_same_kind(node, written)
            if (end <= first or last <= start) and same_layout(tensor(base), tensor(x)) and not placement_shows(node):
                node.update_arg(0, base)
    return None


@_respells(aten.select.int)
def _select(node: Node, x: Node, dim: int, index: Any) -> None:
    dim %= tensor(x).dim()
    _become(
        node, aten.select.int, x, dim, index + tensor(x).shape[dim] if isinstance(index, int) and index < 0 else index
    )


@_respells(operator.getitem)
def _piece(node: Node, pieces: Node, index: int) -> Node | None:
    if calls(pieces, aten.unbind.int):
        x, dim = arguments(pieces)
        return _select(node, x, dim, index)
    if calls(pieces, aten.split.Tensor, aten.split_with_sizes.default) and len(pieces.all_input_nodes) == 1:
        x, _, dim = arguments(pieces)
        start = plain(sum(piece.shape[dim] for piece in pieces.meta["val"][:index]))
        return _slice(node, x, dim, start, plain(start + tensor(node).shape[dim]), 1)
    return None


@_respells(aten.cat.default)
def _cat(node: Node, parts: list[Node], dim: int) -> Node | None:
    dtype = tensor(node).dtype
    kept = [
        part for part in parts if tensor(part).dtype != dtype or not statically_known_true(tensor(part).numel() == 0)
    ]
    _become(node, aten.cat.default, kept or parts, dim % tensor(node).dim())
    return _if_same_kind(node, kept[0]) if len(kept) == 1 else None


@_respells(PrivateAten.to_copy.default, torch.ops.prims.convert_element_type.default)
def _cast(node: Node, x: Node, *_: Any) -> Node | None:
    result, source = tensor(node), tensor(x)
    if node.kwargs.get("pin_memory") or (result.device, result.layout) != (source.device, source.layout):
        return None
    if node.kwargs.get("memory_format") not in (None, torch.preserve_format) and not same_layout(result, source):
        return None
    x = unwidened(x)
    _become(node, PrivateAten.to_copy.default, x, dtype=result.dtype)
    return _if_same_kind(node, x)


@_respells(aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar)
def _scale(node: Node, x: Node, factor: Any) -> Node | None:
    _become(node, packet(node).Tensor, x, factor)
    # A complex infinity times 1 is NaN.
    is_one = isinstance(factor, int | float) and factor == 1 and not tensor(node).is_complex()
    return _if_same_kind(node, x) if is_one else None


@_respells(aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar)
def _shift(node: Node, x: Node, term: Any, alpha: Any) -> Node | None:
    _become(node, packet(node).Tensor, x, term, **({} if isinstance(alpha, int) and alpha == 1 else {"alpha": alpha}))
    # Adding 0 to a float changes -0.0.
    is_integer = not tensor(node).is_floating_point() and not tensor(node).is_complex()
    return _if_same_kind(node, x) if isinstance(term, int) and term == 0 and is_integer else None

"""Give each operation one spelling, drop those that do nothing, and compute equal values once.

Views become reshape, permute, slice, select and expand, with dimensions counted from the front.
"""

import operator
from collections.abc import Callable, Hashable
from itertools import accumulate
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ascend_compile._torch import is_erased
from ascend_compile.rewrite.emit import Context, erase_if_unused
from ascend_compile.rewrite.nodes import (
    ALLOCATIONS,
    arguments,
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

aten = torch.ops.aten

Respell = Callable[..., Node | None]
"""Takes a node and its arguments. Changes the node, and returns an earlier one with the same values, if any."""

_RESPELL: dict[Any, Respell] = {}


def canonicalise(context: Context, *, share_arithmetic: bool) -> None:
    seen: dict[Hashable, Node] = {}
    for node in list(context.graph.nodes):
        if is_erased(node) or node.op != "call_function" or context.sizes.depends_on_data(node):
            continue
        respell = _RESPELL.get(node.target)
        if respell and (twin := respell(node, *arguments(node))) and _merge(node, twin, context):
            continue
        if _is_repeatable(node) and (share_arithmetic or is_view(node) or is_cast(node)):
            twin = seen.setdefault((node.target, _key(arguments(node))), node)
            if twin is not node and (is_erased(twin) or not _merge(node, twin, context)):
                seen[node.target, _key(arguments(node))] = node
    context.graph.eliminate_dead_code()


def _merge(node: Node, twin: Node, context: Context) -> bool:
    """Use `twin` in place of `node`, unless the caller or a user could tell them apart."""
    if any(user.op == "output" for user in node.users) or (not is_view(node) and escapes(node)):
        return False
    if not same_layout(tensor(node), tensor(twin)) and not context.layout_is_free(node):
        return False
    node.replace_all_uses_with(twin)
    erase_if_unused(node)
    return True


def _is_repeatable(node: Node) -> bool:
    random = has_tag(node, torch.Tag.nondeterministic_seeded)
    return is_aten(node) and is_tensor(node) and not random and not node.is_impure() and packet(node) not in ALLOCATIONS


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
    same = is_tensor(x) and tensor(x).dtype == tensor(node).dtype and tensor(x).device == tensor(node).device
    return x if same and provably_equal(tensor(x).shape, tensor(node).shape) else None


@_respells(aten.alias.default, aten.detach.default, aten.clone.default, aten.expand.default)
def _identity(node: Node, x: Node, *_: Any) -> Node | None:
    return _if_same_kind(node, x)


@_respells(aten.copy.default, aten.slice_scatter.default)
def _overwrite(node: Node, destination: Node, source: Node, *_: Any) -> Node | None:
    return _if_same_kind(node, source)


@_respells(
    aten.reshape.default,
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
def _reshape(node: Node, x: Node, *_: Any) -> Node | None:
    source = x
    while calls(source, aten.reshape.default):
        source = operand(source)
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
    if all(isinstance(each, int) for each in (size, start, end)) and step == 1 and not escapes(node):
        piece = _if_same_kind(node, x) or _piece_of_joined(node, x, dim, start, end)
        # A copy that only gave the joining its strides is no longer needed.
        return operand(piece) if piece and calls(piece, aten.clone.default) and not escapes(piece) else piece
    return _if_same_kind(node, x)


def _piece_of_joined(node: Node, x: Node, dim: int, start: int, end: int) -> Node | None:
    """A slice that takes back one of the pieces that x was put together from."""
    if calls(x, aten.cat.default) and arguments(x)[1] == dim:
        parts = arguments(x)[0]
        starts = accumulate((tensor(part).shape[dim] for part in parts if tensor(part).dim() > dim), initial=0)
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
            if (end <= first or last <= start) and same_layout(tensor(base), tensor(x)):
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


@_respells(aten._to_copy.default, torch.ops.prims.convert_element_type.default)
def _cast(node: Node, x: Node, *_: Any) -> Node | None:
    result, source = tensor(node), tensor(x)
    if node.kwargs.get("pin_memory") or (result.device, result.layout) != (source.device, source.layout):
        return None
    if node.kwargs.get("memory_format") not in (None, torch.preserve_format) and not same_layout(result, source):
        return None
    x = unwidened(x)
    _become(node, aten._to_copy.default, x, dtype=result.dtype)
    return _if_same_kind(node, x)


@_respells(aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar)
def _scale(node: Node, x: Node, factor: Any) -> Node | None:
    _become(node, packet(node).Tensor, x, factor)
    return _if_same_kind(node, x) if isinstance(factor, int | float) and factor == 1 else None


@_respells(aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar)
def _shift(node: Node, x: Node, term: Any, alpha: Any) -> Node | None:
    _become(node, packet(node).Tensor, x, term, **({} if isinstance(alpha, int) and alpha == 1 else {"alpha": alpha}))
    # Adding 0 to a float changes -0.0.
    return (
        _if_same_kind(node, x) if isinstance(term, int) and term == 0 and not tensor(node).is_floating_point() else None
    )

"""Questions about a match that several rules ask."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile._torch.operators import PrivateAten
from ascend_compile.rewrite.detour import Detour
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.nodes import arguments, calls, is_aten, is_cast, operand, packet, tensor
from ascend_compile.rewrite.pattern import Pattern
from ascend_compile.rewrite.rule import label

aten = torch.ops.aten

_MATMULS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm, PrivateAten.grouped_mm, aten.convolution)
_ROW_BY_ROW = (operator.getitem, *(op.functional for op in (ops.quick_gelu, ops.gated_activation, ops.rms_norm)))


def behind_steps(x: Pattern, reason: Callable[[list[str]], str | None]) -> Pattern:
    """x behind any steps but a matmul. `reason` takes their names, without casts and reshapes, if any are left."""

    def crosses(node: Node) -> bool:
        return node.target in _ROW_BY_ROW or (is_aten(node) and packet(node) not in _MATMULS)

    def reason_for(steps: Sequence[Node]) -> str | None:
        work = [node for node in steps if not is_cast(node) and not calls(node, aten.reshape.default, operator.getitem)]
        return reason(list(dict.fromkeys(map(label, work)))) if work else None

    return Detour(x, crosses, reason_for)


def narrowest_dtype(*nodes: Node) -> torch.dtype:
    """Of these values and of those that they were cast from, which a pattern looks through."""
    dtypes = []
    for node in nodes:
        dtypes.append(tensor(node).dtype)
        if is_cast(node):
            dtypes.append(narrowest_dtype(operand(node)))
    return min(dtypes, key=lambda dtype: dtype.itemsize)


def by_channel(emit: Emit, node: Node, rows: Node, name: str) -> Node:
    """As a vector, if it has one float for each channel of `rows`."""
    shape, dtype, width = tensor(node).shape, tensor(node).dtype, tensor(rows).shape[-1]
    fits = len(shape) <= tensor(rows).dim() and emit.sizes.equal(shape, (*[1] * (len(shape) - 1), width))
    require(fits and dtype.is_floating_point, f"the {name} is not one float for each channel")
    require(dtype.itemsize in (2, 4) or dtype == emit.dtype, f"the {name} is {dtype}, and needs 16 or 32 bits")
    return emit.reshape(node, [width])


def result_of(call: Node, index: int) -> Node | None:
    """One of a call's several results, if it is used."""
    return next((user for user in call.users if user.args[1] == index), None)


def last_dim_slice(node: Node) -> tuple[Node, Any, Any] | None:
    """The source, start and step of a slice of the last dimension."""
    if not calls(node, aten.slice.Tensor):
        return None
    source, dim, start, _, step = arguments(node)
    return (source, start, step) if dim == tensor(source).dim() - 1 and not isinstance(start, Node) else None


def joined_halves(emit: Emit, low: Node, high: Node) -> Node | None:
    """The tensor whose last dimension is `low` followed by `high`, if they are the halves of one."""
    first, second = last_dim_slice(low), last_dim_slice(high)
    if first is None or second is None or first[0] is not second[0]:
        return None
    (source, start, step), half = first, tensor(low).shape[-1]
    if not emit.sizes.equal((step, second[2], second[1], tensor(high).shape[-1]), (1, 1, start + half, half)):
        return None
    if emit.sizes.equal((start, 2 * half), (0, tensor(source).shape[-1])):
        return source
    if not emit.sizes.holds(start >= 0):
        return None
    return emit(aten.slice.Tensor, source, tensor(source).dim() - 1, start, start + 2 * half, 1)

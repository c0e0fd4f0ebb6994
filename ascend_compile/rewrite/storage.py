"""Which calls can tell a tensor from a copy of it: by its offset, by the memory around it, or by keeping it."""

import torch
from torch import Tensor
from torch.fx import Node

from ascend_compile._torch.aot import auto_functionalized_v2_dense, view_offsets
from ascend_compile._torch.operators import HigherOrderOperator, OpOverload
from ascend_compile._torch.symbolic import statically_known_true
from ascend_compile._torch.tensors import storage_id
from ascend_compile.rewrite.nodes import aliases, base_of, fake, is_tensor, is_view, operand, packet, tensor

aten = torch.ops.aten

_ADDRESS_STORAGE = {aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter}
_NEED_PLACEMENT = {aten.view_as_complex, aten.view_as_complex_copy, aten.set_, aten.set, aten.sym_storage_offset}
# The result of these is a copy of their first operand's whole storage, with that operand's offset and strides.
_INHERIT_STORAGE = {aten.copy, aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter}


def is_foreign(op: object) -> bool:
    """Whether this operator may run any code, which could keep its operands or return tensors that it has kept."""
    if isinstance(op, OpOverload):
        return op.namespace not in ("aten", "prims", "ascend", "profiler") and "c10d" not in op.namespace
    return isinstance(op, HigherOrderOperator) or op is auto_functionalized_v2_dense


def addresses_storage(node: Node) -> bool:
    """Whether the call finds elements by their position in an operand's storage."""
    return packet(node) in _ADDRESS_STORAGE or bool(view_offsets(node))


def _users(node: Node) -> list[tuple[Node, Node]]:
    return [(user, alias) for alias in aliases(node) for user in alias.users]


def is_addressed(node: Node) -> bool:
    return any(addresses_storage(user) for user, _ in _users(node))


def placement_shows(node: Node) -> bool:
    """Whether a result could depend on where this value lies in its storage, or on which storage that is."""
    return any(
        addresses_storage(user)
        or is_foreign(user.target)
        or packet(user) in _NEED_PLACEMENT
        or user.target in (aten.view.dtype, aten.view_copy.dtype)
        for user, _ in _users(node)
    )


def storage_is_inherited(node: Node) -> bool:
    return any(packet(user) in _INHERIT_STORAGE and user.args[0] is alias for user, alias in _users(node))


def storage_origin(node: Node) -> Node:
    """The node whose storage this one shares, or has a whole copy of."""
    while packet(node := base_of(node)) in (*_INHERIT_STORAGE, aten.as_strided_scatter):
        node = operand(node)
    return node


def fills_new_storage(node: Node) -> bool:
    """Whether the value is all of a storage that the graph allocates. An input's offset may differ at each call."""
    value = current_value(node)
    whole = value.untyped_storage().nbytes() == value.numel() * value.element_size()
    return storage_origin(node).op != "placeholder" and statically_known_true(whole)


def current_value(node: Node) -> Tensor:
    """The node's fake value. That of a view goes stale when a pass gives its base other strides."""
    views = []
    while is_view(node):
        views.append(node)
        node = operand(node)
    if not views or not is_tensor(node) or storage_id(tensor(views[0])) == storage_id(tensor(node)):
        return tensor(views[0] if views else node)
    value = tensor(node)
    with value.fake_mode:  # type: ignore[attr-defined]
        for view in reversed(views):
            value = view.target(value, *fake(view.args[1:]), **fake(view.kwargs))  # type: ignore[operator]
    return value

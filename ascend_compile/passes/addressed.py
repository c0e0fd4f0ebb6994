"""Keep the storage that as_strided addresses as it was traced, whatever rules put in its value's place.

A rule may replace a tensor with a slice of a larger one. So while passes run, as_strided reads a copy.
"""

from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from ascend_compile._torch.aot import view_offsets
from ascend_compile._torch.dynamo import is_erased
from ascend_compile.rewrite.nodes import base_of, calls, is_view, operand, tensor
from ascend_compile.rewrite.sizes import same_layout
from ascend_compile.rewrite.storage import addresses_storage, fills_new_storage

aten = torch.ops.aten


def copy_addressed_values(graph: Graph) -> list[Node]:
    """Before any rule. Returns the copies."""
    readers = [node for node in graph.nodes if addresses_storage(node) and not view_offsets(node)]
    copies = []
    for value in dict.fromkeys(base_of(operand(node)) for node in readers):
        updates_input = any(calls(each, aten.copy_.default) for each in (value, *value.users))
        if not updates_input and fills_new_storage(value):
            with graph.inserting_after(value):
                copies.append(copy := graph.call_function(aten.clone.default, (value,)))
            copy.meta.update(value.meta)
            value.replace_all_uses_with(copy, delete_user_cb=lambda user: user is not copies[-1])
    return copies


def drop_idle_copies(copies: Sequence[Node]) -> None:
    """After lowering: those of a value that still has a storage to itself."""
    for copy in copies:
        if is_erased(copy) or is_view(value := operand(copy)) or len(value.users) > 1:
            continue
        if fills_new_storage(value) and same_layout(tensor(value), tensor(copy)):
            copy.replace_all_uses_with(value)
            copy.graph.erase_node(copy)

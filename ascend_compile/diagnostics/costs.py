"""Count the bytes that a graph's launches read and write, as if no cache of the processor kept any."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Node

from ascend_compile._torch import OpOverload, schema, tree_leaves
from ascend_compile.rewrite.nodes import arguments, fake, launches_kernel, written_operands

# These read as much of their first operand as they give.
_LOOK_UPS = ("embedding", "index", "index_select", "gather")
# These read the weights of the chosen experts only.
_EXPERTS = ("moe", "npu_grouped_matmul", "_grouped_mm", "grouped_mm_fallback")


def bytes_moved(nodes: Iterable[Node]) -> int:
    """Sizes that vary count as those of the call that was traced."""
    return sum(_bytes_of_launch(node) for node in nodes if launches_kernel(node))


def _number(size: Any) -> int:
    return int(size.node.hint or 0) if isinstance(size, SymInt) else int(size)


def _bytes(value: Any) -> int:
    """What is broadcast counts once."""
    tensors = [
        each
        for each in tree_leaves(value)
        if isinstance(each, Tensor) and each.layout == torch.strided and not each.is_nested
    ]
    return sum(
        each.element_size()
        * math.prod(_number(size) for size, stride in zip(each.shape, each.stride(), strict=True) if _number(stride))
        for each in tensors
    )


def _bytes_of_launch(node: Node) -> int:
    op = node.meta.get("op", node.target)
    name, given = getattr(op, "__name__", "").split(".")[0], dict(enumerate(fake(arguments(node))))
    names = [each.name for each in schema(op).arguments] if isinstance(op, OpOverload) else []
    operands = {each: _bytes(fake(each)) for each in node.all_input_nodes}
    result = _bytes(fake(node))
    written = written_operands(node, op)
    if name in _LOOK_UPS:
        operands[node.all_input_nodes[0]] = result
    if name in _EXPERTS:
        rows = _number(given[3].numel() if name == "moe" else tree_leaves(given[0])[0].shape[0])
        for each in operands:
            if isinstance(value := fake(each), Tensor) and value.dim() == 3:
                operands[each] = operands[each] * min(rows, experts := _number(value.shape[0])) // max(experts, 1)
    table = given[names.index("block_table")] if "block_table" in names else None
    for each in operands:
        value = fake(each)
        if table is not None and isinstance(value, Tensor) and each in _caches(node, names):
            blocks = _number(value.shape[0])
            operands[each] = operands[each] * min(_number(table.numel()), blocks) // max(blocks, 1)
        elif each in written and "attention" not in name:
            # A write to part of a tensor moves no more than it was given.
            fresh = max((size for other, size in operands.items() if other not in written), default=operands[each])
            operands[each] = min(operands[each], fresh)
    returns_operand = (
        bool(written) and isinstance(op, OpOverload) and any(each.alias_info for each in schema(op).returns)
    )
    return sum(operands.values()) + (0 if returns_operand else result)


def _caches(node: Node, names: list[str]) -> list[Any]:
    by_name = dict(zip(names, arguments(node), strict=False))
    return [each for name, each in by_name.items() if name.endswith("_cache")] or [
        by_name.get(name) for name in ("key", "value", "key_rope")
    ]

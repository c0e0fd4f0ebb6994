"""Add a multiple of a tensor in one launch, as a mixture of experts does with its routed and its shared part."""

import torch
from torch.fx import Node

from ascend_compile._torch.operators import outside_dispatch_modes
from ascend_compile.rewrite.emit import Context, Emit, Refused
from ascend_compile.rewrite.nodes import arguments, calls, is_tensor, operand, tensor
from ascend_compile.rewrite.pattern import fits_float32

aten = torch.ops.aten


def fold_scales(context: Context) -> bool:
    changed = False
    for total in context.graph.find_nodes(op="call_function", target=aten.add.Tensor):
        for scaled, other in (total.args[:2], total.args[1::-1]):
            if len(total.args) == 2 and not total.kwargs and _is_foldable(scaled, other, total):
                changed |= _fold(Emit(context, total), scaled, other)
                break
    return changed


def _is_foldable(scaled: Node, other: Node, total: Node) -> bool:
    if not (calls(scaled, aten.mul.Tensor) and len(scaled.users) == 1 and is_tensor(other) and other is not scaled):
        return False
    x, factor = arguments(scaled)
    if not (is_tensor(x) and isinstance(factor, int | float) and fits_float32(factor)):
        return False
    values = [tensor(each) for each in (x, other, total)]
    dtype = values[0].dtype
    # The operator rounds its factor to a 16-bit input's dtype, where a multiplication keeps it in float32.
    is_exact = dtype.is_floating_point and (dtype.itemsize > 2 or _survives(factor, dtype))
    return is_exact and all((each.dtype, each.device) == (dtype, values[0].device) for each in values)


def _survives(factor: float, dtype: torch.dtype) -> bool:
    with outside_dispatch_modes():
        return bool(torch.tensor(factor, dtype=dtype).item() == factor)


def _fold(emit: Emit, scaled: Node, other: Node) -> bool:
    try:
        emit.replace(emit.root, emit(aten.add.Tensor, other, operand(scaled), alpha=scaled.args[1]))
    except Refused:
        # The operands' order decides the result's strides, which the program can see.
        emit.abandon()
        return False
    emit.commit()
    return True

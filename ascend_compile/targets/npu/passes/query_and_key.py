"""Launches that a layer's query and key can share. GE finds such savings by itself, so these are for ACL graphs."""

from itertools import accumulate

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile._torch.symbolic import is_contiguous_or_false, statically_known_true
from ascend_compile.rewrite.emit import Context, Emit
from ascend_compile.rewrite.nodes import aliases, arguments, base_of, calls, is_view, operand, tensor
from ascend_compile.rewrite.sizes import provably_equal
from ascend_compile.targets.npu import vendor

aten = torch.ops.aten

_READ_IN_PLACE = {ops.decode_attention, ops.rope_kv_write, ops.qkv_rope, ops.paged_attention_kv_write}

_UB_BYTES = 192 * 1024 - 256
"""What an operator may use of a vector core's buffer on A2 and A3."""


def split_projections(context: Context) -> None:
    """Copy the three parts of a projection out, as the operators that read them would, so that RoPE may write there.

    Each is a launch: on A2 and A3, split_with_sizes_copy makes one copy for each part too.
    """
    for whole in [node for node in context.graph.nodes if len(node.users) == 3]:
        if not all(calls(user, aten.slice.Tensor) for user in whole.users):
            continue
        bounds = {part: arguments(part)[1:] for part in whole.users}
        if not all(isinstance(each, int) for place in bounds.values() for each in place):
            continue
        parts = sorted(bounds, key=bounds.__getitem__)
        widths = [tensor(part).shape[-1] for part in parts]
        ends = list(accumulate(widths))
        wanted = [[tensor(whole).dim() - 1, end - width, end, 1] for end, width in zip(ends, widths, strict=True)]
        readers = [user for part in parts for alias in aliases(part) for user in alias.users if not is_view(user)]
        tiles = [bounds[part] for part in parts] == wanted and provably_equal(ends[-1:], tensor(whole).shape[-1:])
        if tiles and base_of(whole).op != "placeholder" and _need_copies(readers) and not _reads_any_strides(readers):
            for part in parts:
                emit = Emit(context, part)
                view = emit(aten.slice.Tensor, whole, *bounds[part])
                emit.replace(
                    part, emit(aten.clone.default, view, memory_format=torch.contiguous_format), any_strides=True
                )
                emit.commit()


def _reads_any_strides(readers: list[Node]) -> bool:
    return any(calls(each, ops.elementwise.functional) for each in readers)


def _need_copies(readers: list[Node]) -> bool:
    """The ops of paged attention read the parts where they lie, or copy for themselves."""
    found = {ops.OPS.get(each.target) for each in readers}
    return all(op and op.is_built_in for op in found) and not found <= _READ_IN_PLACE


def rotate_together(context: Context) -> None:
    """Of a lowered graph: one npu_apply_rotary_pos_emb in place of two npu_rotary_mul."""
    waiting: dict[tuple[Node, ...], Node] = {}
    for key in context.graph.find_nodes(op="call_function", target=vendor.npu_rotary_mul):
        if key.args[3] != "half" or not _may_be_overwritten(operand(key)):
            continue
        angles = operand(key, 1), operand(key, 2)
        query = waiting.pop(angles, None)
        if query is None or _is_read_before(query, key) or not _heads_fit(tensor(query), tensor(key)):
            waiting[angles] = key
            continue
        for view in sorted(each for each in aliases(query) if query < each < key)[::-1]:
            key.append(view)
        emit = Emit(context, key)
        rotated = emit.unpack(emit(vendor.npu_apply_rotary_pos_emb, operand(query), operand(key), *angles))
        for old, new in zip((query, key), rotated, strict=True):
            emit.replace(old, new)
        emit.commit()


def _is_read_before(value: Node, place: Node) -> bool:
    return any(user < place and not is_view(user) for alias in aliases(value) for user in alias.users)


def _heads_fit(query: torch.Tensor, key: torch.Tensor) -> bool:
    """The operator holds all of a token's heads in UB. The sum is that of CANN's manual, aclnnApplyRotaryPosEmb."""
    is_widened = query.dtype == torch.bfloat16
    heads = 5 * (query.shape[2] + key.shape[2]) * (4 if is_widened else query.itemsize)
    return statically_known_true(128 * (heads + 4 * query.itemsize + 8 * is_widened) <= _UB_BYTES)


def _may_be_overwritten(heads: Node) -> bool:
    memory = base_of(heads)
    readers = [user for alias in aliases(memory) for user in alias.users if not is_view(user)]
    fits = any(provably_equal(tensor(heads).shape[-1:], [size]) for size in (64, 128)) and is_contiguous_or_false(
        tensor(heads)
    )
    return fits and memory.op == "call_function" and len(readers) == 1

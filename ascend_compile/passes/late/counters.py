"""Do the arithmetic on every layer's counter at once. transformers' static cache keeps a length for each layer."""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Node

from ascend_compile._torch.operators import PrivateAten
from ascend_compile._torch.symbolic import is_contiguous_or_false
from ascend_compile.rewrite.emit import Context, Emit
from ascend_compile.rewrite.nodes import arguments, base_of, calls, escapes, fake, is_tensor, tensor
from ascend_compile.rewrite.storage import is_addressed

aten = torch.ops.aten


def batch_counters(context: Context) -> None:
    """Of a lowered graph. Counters are read together before the first use of any, and written together at the end."""
    by_step = defaultdict(list)
    for update in context.graph.find_nodes(op="call_function", target=aten.add_.Tensor):
        counter, step, alpha = arguments(update)
        if _is_counter(counter, update) and isinstance(step, int) and alpha == 1:
            by_step[step, tensor(counter).device].append(update)
    for (step, _), updates in by_step.items():
        if len(updates) < 2:
            continue
        counters = [arguments(update)[0] for update in updates]
        stacked = Emit(context, min(user for each in counters for user in each.users))(aten.stack.default, counters)
        _batch_sums(context, counters, stacked)
        emit = Emit(context, context.graph.output_node())
        advanced = emit(aten.add.Tensor, stacked, step)
        rows = [emit(aten.select.int, advanced, 0, index) for index in range(len(counters))]
        emit.add(PrivateAten.foreach_copy_.default, (counters, rows), {}, None)
        for update in updates:
            context.graph.erase_node(update)


def _is_counter(counter: Node, update: Node) -> bool:
    """An integer input that is only added to others, and then advanced."""
    readers = [user for user in counter.users if user is not update]
    plain = counter.op == "placeholder" and tensor(counter).dim() == 0 and tensor(counter).dtype == torch.int64
    return plain and not update.users and all(user < update and calls(user, aten.add.Tensor) for user in readers)


def _batch_sums(context: Context, members: list[Node], batch: Node) -> None:
    """Where one value is added to each member, add it to their batch."""
    sums: dict[Any, dict[int, Node]] = defaultdict(dict)
    for index, member in enumerate(members):
        for user in member.users:
            if calls(user, aten.add.Tensor) and not user.kwargs and not escapes(user) and not is_addressed(user):
                shared = user.args[user.args[0] is member]
                same_dtype = is_tensor(shared) and fake(shared).dtype == fake(user).dtype == torch.int64
                if same_dtype and is_contiguous_or_false(fake(user)):
                    sums[shared][index] = user
    for shared, users in sums.items():
        if len(users) < len(members) or base_of(shared).op == "placeholder":
            continue
        emit = Emit(context, min(users.values()))
        ones = [1] * (tensor(emit.root).dim() - tensor(members[0]).dim())
        total = emit(aten.add.Tensor, emit.reshape(batch, (len(members), *ones, *tensor(members[0]).shape)), shared)
        _replace_by_rows(emit, list(users.values()), total)
    _batch_lookups(context, members, batch)


def _batch_lookups(context: Context, members: list[Node], batch: Node) -> None:
    """Where each member looks its values up in one vector, their batch does."""
    lookups: dict[Any, dict[int, Node]] = defaultdict(dict)
    for index, member in enumerate(members):
        for user in member.users:
            is_lookup = calls(user, aten.index_select.default) and user.args[0] is not member
            if (
                is_lookup
                and tensor(user).dim() == tensor(member).dim() == 1
                and not (escapes(user) or is_addressed(user))
            ):
                lookups[user.args[0]][index] = user
    for table, users in lookups.items():
        if len(users) == len(members) and base_of(table).op != "placeholder":
            emit = Emit(context, min(users.values()))
            found = emit(aten.index_select.default, table, 0, emit.reshape(batch, [tensor(batch).numel()]))
            _replace_by_rows(emit, list(users.values()), emit.reshape(found, tensor(batch).shape))


def _replace_by_rows(emit: Emit, members: list[Node], batch: Node) -> None:
    rows = [emit(aten.select.int, batch, 0, index) for index in range(len(members))]
    for old, new in zip(members, rows, strict=True):
        old.replace_all_uses_with(new)
        emit.context.graph.erase_node(old)
    _batch_sums(emit.context, rows, batch)

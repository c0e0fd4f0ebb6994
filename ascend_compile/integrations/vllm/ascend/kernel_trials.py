"""Try one of our kernels as a graph runs it: replayed on operands that have changed, among slots that hold NaN."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch_npu
from torch import Tensor

from ascend_compile import ops
from ascend_compile._torch.tensors import tree_leaves
from ascend_compile.diagnostics.verify_ops import wrong_numbers
from ascend_compile.targets import packages
from ascend_compile.targets.lowering import Lowering
from ascend_compile.targets.served import ServedModel
from ascend_compile.targets.trials import trial_of

_npu: Any = torch_npu.npu


def wrong_in_a_graph(forms: Sequence[Lowering], model: ServedModel) -> str | None:
    """The vendor's operators are only called, since stock captures them too."""
    return wrong_numbers([_as_served(each) if each.package == packages.TRITON else each for each in forms], model)


def _as_served(form: Lowering) -> Lowering:
    def trial(op: ops.Op, model: ServedModel) -> Iterator[tuple[Any, ...]]:
        yield from (_with_nan_where_unread(op, args) for args in trial_of(form)(op, model))

    return dataclasses.replace(form, run=lambda *args: _replayed(form.run, args), trial=trial)


def _replayed(run: Callable[..., Any], args: Sequence[Any]) -> Any:
    """It is warmed up and captured on zeros, so whatever it keeps from them is wrong."""
    tensors = [each for each in tree_leaves(args) if isinstance(each, Tensor) and 0 not in each.stride()]
    values, graph = [each.clone() for each in tensors], _npu.NPUGraph()
    for each in tensors:
        each.zero_()
    run(*args)
    with _npu.graph(graph):
        results = run(*args)
    for each, value in zip(tensors, values, strict=True):
        each.copy_(value)
    graph.replay()
    _npu.synchronize()
    return results


def _with_nan_where_unread(op: ops.Op, args: tuple[Any, ...]) -> tuple[Any, ...]:
    named = dict(zip(op.parameters, op.bind(*args), strict=True))
    if named.get("block_table") is None:
        return args
    table, lengths = named["block_table"].cpu().long(), named["lengths"].cpu()
    for name, cache in [each for each in named.items() if each[0].endswith("_cache")]:
        blocks, size = cache.shape[:2]
        slots = (table[:, :, None] * size + torch.arange(size)).flatten(1)
        is_unread = torch.ones(blocks * size, dtype=torch.bool)
        is_unread[slots[torch.arange(slots.shape[1]) < lengths[:, None]]] = False
        named[name] = cache.new_empty_strided(cache.shape, cache.stride()).copy_(cache)
        named[name].masked_fill_(is_unread.view(blocks, size, 1, 1).to(cache.device), torch.nan)
    return tuple(named.values())

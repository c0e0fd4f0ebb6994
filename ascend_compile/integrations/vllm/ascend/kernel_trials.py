"""Try the calls of a compiled graph on the card as it runs them: replayed, on operands that have changed."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch_npu
from torch import Tensor

from ascend_compile import ops
from ascend_compile._torch.tensors import tree_leaves, tree_map_only
from ascend_compile.diagnostics.verify_ops import wrong_numbers
from ascend_compile.integrations.vllm.ascend.trial_operands import on_card, operands_of
from ascend_compile.integrations.vllm.rehearsal import ServedCall
from ascend_compile.targets import packages
from ascend_compile.targets.npu import NpuTarget
from ascend_compile.targets.served import PAGED_ATTENTIONS

_npu: Any = torch_npu.npu


def wrong_in_a_graph(calls: Iterable[ServedCall], device: Any) -> str | None:
    """How the first of them fails, if one does."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return next(filter(None, (_failure(each, device) for each in calls)), None)


def _failure(served: ServedCall, device: Any) -> str | None:
    (lowered, target, most_requests), op = served, served.op
    assert isinstance(target, NpuTarget)
    forms = [each for each in target.lowerings(op) if each.name == lowered.route]
    for operands in operands_of(op, lowered.args, target.longest_query, most_requests):
        call = ops.Call(op, tree_map_only(Tensor, partial(on_card, device=device), tuple(operands.values())))
        form = next((each for each in forms if not each.refusal(call, None)), forms[0])
        # The other routes of attention make a schedule outside the graph, or read their lengths on the host.
        is_captured = op not in PAGED_ATTENTIONS or form.package == packages.TRITON
        if reason := wrong_numbers(call, partial(_replayed, form.run) if is_captured else form.run):
            return reason
    return None


def _replayed(run: Callable[..., Any], *args: Any) -> Any:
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

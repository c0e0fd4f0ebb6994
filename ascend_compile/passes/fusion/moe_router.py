"""Fuse the router in front of fused experts. They sum over a token's choices, so the order of those cannot show."""

import operator
from typing import Any

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile._torch.operators import PrivateAten
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.formulas import reshape, sigmoid, softmax
from ascend_compile.rewrite.nodes import operands, tensor
from ascend_compile.rewrite.pattern import Argument, Call, Pattern, Scalar, Value
from ascend_compile.rewrite.rule import Stage, rule

aten = torch.ops.aten

_LAST_OF_TWO = (-1, 1)
_logits, _scale = Value("logits"), Scalar("scale")


def _over_last(node: Node) -> str | None:
    dims = operands(node)["dim"]
    last = tensor(operands(node)["self"]).dim() - 1
    return None if dims in (-1, last, [-1], [last]) else f"a step is over dimension {dims}, not the last"


def _topk(x: Pattern, count: Any) -> Pattern:
    return Call(aten.topk.default, x, count, ..., True, where=_over_last)


def _values(topk: Pattern) -> Pattern:
    return Call(operator.getitem, topk, 0)


def _indices(topk: Pattern) -> Pattern:
    return Call(operator.getitem, topk, 1)


def _sum(x: Pattern, *, keepdim: bool) -> Pattern:
    return Call(aten.sum.dim_IntList, x, ..., keepdim, where=_over_last)


def _experts(topk_ids: Pattern, topk_weights: Pattern) -> Pattern:
    return Call(ops.moe, topk_ids=topk_ids, topk_weights=topk_weights * _scale | topk_weights).named("experts")


def _routed(emit: Emit, experts: Node, topk_weights: Node, topk_ids: Node) -> Node:
    return emit(ops.moe, **operands(experts) | {"topk_ids": topk_ids, "topk_weights": topk_weights})


_of_probabilities = _topk(softmax(_logits, Argument("dim")), Argument("top_k")).named("topk")
_of_logits = _topk(_logits, Argument("top_k")).named("topk")
_chosen = _values(_of_probabilities)
_renormalized = (_chosen / _sum(_chosen, keepdim=True)).named("renormalized")


@rule(
    _experts(_indices(_of_probabilities), _renormalized | _chosen)
    | _experts(_indices(_of_logits), softmax(_values(_of_logits), Argument("dim")).named("renormalized")),
    name="moe_router",
    stage=Stage.JOIN,
    only_for=ops.topk_softmax,
)
def topk_softmax(
    emit: Emit, experts: Node, logits: Node, top_k: int, dim: int, renormalized: Node | None, scale: float = 1.0
) -> Node:
    require(dim in _LAST_OF_TWO, f"the softmax is over dimension {dim}, not the last")
    topk_weights, topk_ids = emit.unpack(emit(ops.topk_softmax, *emit.promoted(logits), top_k, bool(renormalized)))
    return _routed(emit, experts, topk_weights if scale == 1 else emit(aten.mul.Tensor, topk_weights, scale), topk_ids)


_scores = sigmoid(_logits).named("scores")
_biased = (_scores + Value("bias")).named("biased")
_group_scores = _sum(_values(_topk(reshape(_biased).named("by_group"), 2)), keepdim=False).named("group_scores")
_best_groups = _indices(_topk(_group_scores, Argument("topk_groups")))
_group_mask = Call(aten.scatter.value, Call(aten.zeros_like.default, _group_scores), Argument("dim"), _best_groups, 1)
_spread = Call(aten.expand.default, reshape(_group_mask).named("column")).named("spread")
_is_kept = Call(PrivateAten.to_copy.default, reshape(Call(aten.clone.default, _spread) | _spread)).named("is_kept")
_candidates = Call(aten.masked_fill.Scalar, _biased, Call(aten.bitwise_not.default, _is_kept), -torch.inf)
_ids = _indices(_topk(_candidates, Argument("top_k")).named("topk"))
_gathered = Call(aten.gather.default, _scores, Argument("dim"), _ids)
_total = _sum(_gathered, keepdim=True)


@rule(
    _experts(_ids, _gathered / (_total + Scalar("eps") | _total)),
    name="moe_router",
    stage=Stage.JOIN,
    only_for=ops.grouped_topk,
)
def grouped_topk(
    emit: Emit,
    experts: Node,
    logits: Node,
    bias: Node,
    scores: Node,
    biased: Node,
    by_group: Node,
    column: Node,
    spread: Node,
    is_kept: Node,
    dim: int,
    top_k: int,
    topk_groups: int,
    eps: float = 0.0,
    scale: float = 1.0,
) -> Node:
    require(tensor(scores).dtype == tensor(biased).dtype == torch.float32, "the experts are not scored in float32")
    require(tensor(logits).dim() == 2 and tensor(by_group).dim() == 3, "the groups are not of one token's experts")
    (tokens, expert_count), groups = tensor(logits).shape, tensor(by_group).shape[1]
    by_expert = (tokens, groups, expert_count // groups)
    shapes = {by_group: by_expert, spread: by_expert, column: (tokens, groups, 1), is_kept: (tokens, expert_count)}
    require(
        dim in _LAST_OF_TWO and all(emit.sizes.equal(tensor(node).shape, shape) for node, shape in shapes.items()),
        "the groups are not of one token's experts",
    )
    require(emit.sizes.equal(tensor(bias).shape, (expert_count,)), "the bias is not one for each expert")
    logits, bias = (emit.cast(each, torch.float32) for each in (logits, bias))
    return _routed(
        emit, experts, *emit.unpack(emit(ops.grouped_topk, logits, bias, top_k, groups, topk_groups, scale, eps))
    )

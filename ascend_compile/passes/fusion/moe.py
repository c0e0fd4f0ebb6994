"""Fuse a mixture of experts: from the chosen experts, through both projections, to the weighted sum."""

import operator
from collections.abc import Callable

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile._torch.operators import PrivateAten
from ascend_compile.passes.fusion.matching import behind_steps, narrowest_dtype
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.formulas import reshape, sigmoid
from ascend_compile.rewrite.nodes import arguments, calls, operand, tensor
from ascend_compile.rewrite.pattern import Argument, Call, Pattern
from ascend_compile.rewrite.rule import Stage, rule
from ascend_compile.rewrite.sizes import is_one

aten = torch.ops.aten

# Rows are sorted by expert, multiplied in groups, and put back in order.
_sort = Call(aten.sort.default, Argument("topk_ids"), ..., False)
_sorted, _order = (Call(operator.getitem, _sort, index) for index in (0, 1))
_counts = Call(aten.histc.default, _sorted | Call(PrivateAten.to_copy.default, _sorted)).named("counts")
_ends = Call(aten.cumsum.default, _counts).named("ends")
_each_row = Argument("each_row")
_inverse_order = Call(aten.index_put.default, Call(aten.empty_like.default, _order), [_order], _each_row, False)


def _grouped(rows: Pattern, weight: str) -> Pattern:
    operands = (rows, Argument(weight), _ends)
    # Where torch has no grouped matmul for a dtype, transformers calls an op of its own.
    return Call(PrivateAten.grouped_mm.default, *operands, None) | Call(
        "transformers.grouped_mm_fallback.default", *operands
    )


_rows = Call(aten.index.Tensor, Argument("x"), [Call(aten.floor_divide.default, _order, Argument("top_k"))])


def _biased(rows: Pattern, weight: str) -> Pattern:
    projected = _grouped(rows, weight)
    return projected | projected + Call(aten.index.Tensor, Argument(f"{weight}_biases"), [_sorted])


_both = _biased(_rows, "gate_up").named("both")
_gate, _up = Call(aten.slice.Tensor, _both, 1, 0, ..., 2), Call(aten.slice.Tensor, Argument("both"), 1, 1, ..., 2)
# gpt-oss's gates and their factors alternate.
_clamped = Call(ops.quick_gelu, Call(aten.clamp.default, _gate, None, 7)) * (Call(aten.clamp.default, _up, -7, 7) + 1)
_hidden = Call(ops.gated_activation, _both, None, Argument("activation")) | _clamped
_topk_weights = reshape(Call(aten.index.Tensor, Argument("topk_weights"), [_order])).named("column")
_by_token = reshape(Call(aten.index.Tensor, _biased(_hidden, "down") * _topk_weights, [_inverse_order])).named(
    "by_token"
)


def _steps_between_matmuls(steps: list[str]) -> str:
    found = f"between the experts' two matmuls there is {', '.join(steps)}"
    return f"{found}, and the rule needs a bias or none, and then a SiLU or GELU gate or gpt-oss's"


def _steps_beside_matmuls(place: str) -> Callable[[list[str]], str]:
    return lambda steps: f"{place} there is {', '.join(steps)}, and the rule takes no such step there"


_any_rows = behind_steps(_rows, _steps_beside_matmuls("before the experts' first matmul")) | Argument("rows")
_any_gate_up = _grouped(_any_rows, "gate_up")
_any_hidden = Call(ops.gated_activation, _any_gate_up, None) | behind_steps(_any_gate_up, _steps_between_matmuls)
_any_down = behind_steps(_grouped(_any_hidden, "down"), _steps_beside_matmuls("after the experts' second matmul"))
_any_experts = Call(aten.index.Tensor, _any_down * _topk_weights | _any_down, [_inverse_order])


@rule(Call(aten.sum.dim_IntList, _by_token, [1], False), resembles=_any_experts, stage=Stage.COMBINE)
def moe(
    emit: Emit,
    x: Node,
    gate_up: Node,
    down: Node,
    topk_ids: Node,
    topk_weights: Node,
    top_k: int,
    activation: str | None,
    both: Node,
    gate_up_biases: Node | None,
    down_biases: Node | None,
    counts: Node,
    ends: Node,
    column: Node,
    each_row: Node,
    by_token: Node,
) -> Node:
    require(tensor(x).dim() == 2 and tensor(gate_up).dim() == tensor(down).dim() == 3, "the weights are not stacked")
    (tokens, width), expert_count = tensor(x).shape, tensor(gate_up).shape[0]
    require(isinstance(top_k, int), "the number of experts for a token varies")
    require(emit.sizes.equal(tensor(by_token).shape, (tokens, top_k, width)), "the sum is not over a token's experts")
    # Layers have this in common, so it is an operand and not part of the formula.
    require(calls(each_row, aten.arange.default), "the rows are not put back in order")
    one_a_row = [(topk_ids, ()), (topk_weights, ()), (each_row, ()), (column, (1,))]
    require(
        all(emit.sizes.equal(tensor(each).shape, (tokens * top_k, *rest)) for each, rest in one_a_row),
        "there is not one expert and one weight for each choice",
    )
    require(emit.sizes.equal(arguments(counts)[1:], (expert_count, 0, expert_count - 1)), "the groups are not experts")
    counted_in = narrowest_dtype(operand(counts), operand(ends))
    require(counted_in.itemsize >= 4, f"the experts are counted in {counted_in}, and exact counts need 32 bits")
    require(tensor(x).dtype == tensor(gate_up).dtype == tensor(down).dtype, "the dtypes differ")
    weights = [emit.permute(each, (0, 2, 1)) for each in (gate_up, down)]
    routing = [emit.reshape(each, (tokens, top_k)) for each in (topk_ids, topk_weights)]
    require(tensor(x).dtype == emit.dtype or _is_only_rounded(emit.root, tensor(x).dtype), "the sum stays wide")
    takes_every_channel = emit.sizes.holds(tensor(both).shape[-1] == 2 * tensor(down).shape[1])
    require(takes_every_channel, "the gate leaves some channels out")
    for biases, weight in ((gate_up_biases, gate_up), (down_biases, down)):
        fits = biases is None or emit.sizes.equal(tensor(biases).shape, tensor(weight).shape[::2])
        require(fits, "a bias is not one value for each expert and channel")
    return emit(
        ops.moe, x, *weights, *routing, activation or ops.CLAMPED_SWIGLU, gate_up_biases, down_biases, None, None
    )


def _is_only_rounded(total: Node, dtype: torch.dtype) -> bool:
    return all(user.target is PrivateAten.to_copy.default and tensor(user).dtype == dtype for user in total.users)


_top_values, _top_ids = Argument("top_values"), Argument("top_ids")
_sparse_scores = sigmoid(
    Call(aten.scatter.src, Call(aten.full_like.default, ..., -torch.inf).named("blank"), 1, _top_ids, _top_values)
)
_by_expert = Call(aten.permute.default, _sparse_scores, [1, 0])
_column = reshape(_by_expert | Call(aten.clone.default, _by_expert)).named("column")
_scaled_rows = reshape(Call(aten.repeat.default, Argument("x"), Argument("repeats")) * _column).named("rows")
_every_gate = Call(
    ops.gated_activation, Call(aten.bmm.default, _scaled_rows, Argument("gate_up")), None, Argument("activation")
)


@rule(
    Call(aten.sum.dim_IntList, Call(aten.bmm.default, _every_gate, Argument("down")), [0], False),
    name="moe",
    stage=Stage.COMBINE,
)
def every_expert(
    emit: Emit,
    x: Node,
    gate_up: Node,
    down: Node,
    activation: str,
    top_values: Node,
    top_ids: Node,
    blank: Node,
    column: Node,
    rows: Node,
    repeats: list[int],
) -> Node:
    """Llama 4 gives each token to every expert, scaled by a score that is 0 for all but its own. Zeros give zeros."""
    router = operand(top_ids) if calls(top_ids, operator.getitem) else None
    is_top_k = router and calls(router, aten.topk.default) and arguments(router)[2] in (1, -1)
    require(is_top_k and tensor(x).dim() == tensor(top_ids).dim() == 2, "the experts are not each token's top k")
    require(emit.sizes.equal(tensor(top_values).shape, tensor(top_ids).shape), "there is not one score for each choice")
    (tokens, width), experts, top_k = tensor(x).shape, tensor(gate_up).shape[0], tensor(top_ids).shape[1]
    found = (*repeats, *tensor(blank).shape, tensor(top_ids).shape[0], *tensor(column).shape, *tensor(rows).shape)
    wanted = (experts, 1, tokens, experts, tokens, experts * tokens, 1, experts, tokens, width)
    require(emit.sizes.equal(found, wanted), "the rows are not one for each expert and token")
    require(tensor(x).dtype == tensor(gate_up).dtype == tensor(down).dtype == emit.dtype, "the dtypes differ")
    scores = emit.cast(emit(aten.sigmoid.default, emit.cast(top_values, torch.float32)), emit.dtype)
    scaled = emit(aten.mul.Tensor, emit.reshape(x, (tokens, 1, width)), emit.reshape(scores, (tokens, top_k, 1)))
    ids = emit.reshape(top_ids, (tokens * top_k, 1))
    ones = emit(aten.ones.default, [tokens * top_k, 1], dtype=torch.float32, device=tensor(x).device)
    weights = [emit.permute(each, (0, 2, 1)) for each in (gate_up, down)]
    results = emit(
        ops.moe, emit.reshape(scaled, (tokens * top_k, width)), *weights, ids, ones, activation, *ops.PLAIN_EXPERTS
    )
    return results if is_one(top_k) else emit(aten.sum.dim_IntList, emit.reshape(results, (tokens, top_k, width)), [1])

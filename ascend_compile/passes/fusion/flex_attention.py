"""Turn `flex_attention` into our attention, with its mask and its score function as that op's mask and softcap.

Both functions are written for one position. They are run for all at once, on indices that broadcast.
"""

import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from ascend_compile import ops
from ascend_compile._torch.operators import PrivateAten
from ascend_compile.rewrite.emit import Emit, Refused, require
from ascend_compile.rewrite.nodes import ALLOCATIONS, arguments, calls, has_tag, is_tensor, packet, tensor
from ascend_compile.rewrite.pattern import Call, constant_of
from ascend_compile.rewrite.rule import Stage, label, rule

aten = torch.ops.aten

_CONSTANTS = (aten.full, aten.ones, aten.zeros, aten.new_ones, aten.new_zeros, aten.scalar_tensor)
_ELEMENTWISE = (PrivateAten.to_copy, aten.floor_divide, aten.detach, aten.alias, aten.__and__, aten.__or__, aten.rsub)


@dataclass(frozen=True)
class _Score:
    """factor * tanh(slope * score) + bias where it is capped, and else factor * score + bias."""

    factor: float = 1.0
    slope: float | None = None
    bias: Node | None = None
    seen: Node | None = None


@rule(Call(operator.getitem, Call("flex_attention").named("call"), 0), stage=Stage.RECOGNISE)
def flex_attention(emit: Emit, call: Node) -> Node:
    query, key, value, score_mod, block_mask, scale, _, score_buffers, mask_buffers = arguments(call)
    require(len(call.users) == 1, "its log-sum-exp or its largest scores are used")
    require(isinstance(scale, float), "the scale varies between calls, and the kernel needs a constant")
    require(emit.sizes.holds(tensor(query).shape[0] == tensor(key).shape[0]), "the keys broadcast over the batch")
    indices = [
        emit.reshape(
            emit(aten.arange.default, size, dtype=torch.int32, device=tensor(query).device),
            [size if other == dim else 1 for other in range(4)],
        )
        for dim, size in enumerate((*tensor(query).shape[:3], tensor(key).shape[2]))
    ]
    score = _run(emit, score_mod, [_Score(), *indices, *score_buffers])
    require(isinstance(score, _Score), "the score function does not use the score")
    seen = _run(emit, block_mask[-1], [*indices, *mask_buffers])
    require(is_tensor(seen) and tensor(seen).dtype == torch.bool, "the mask function gives no bool")
    seen = _both(emit, score.seen, None if _is_always_true(seen) else seen)

    mask = seen
    if score.bias:
        mask = emit.cast(score.bias, torch.float32)
        hidden = emit(aten.scalar_tensor.default, -torch.inf, dtype=torch.float32, device=tensor(query).device)
        mask = emit(aten.where.self, seen, mask, hidden) if seen else mask
    softcap = 0.0 if score.slope is None else abs(score.factor)
    scale *= score.factor * (1.0 if score.slope is None else score.slope)
    mask = mask and emit.reshape(mask, [1, 1, 1, 1, *tensor(mask).shape][-4:])
    return emit(ops.attention, query, key, value, mask, scale, False, softcap=softcap)


def _is_always_true(seen: Node) -> bool:
    return packet(seen) in (aten.ones, aten.new_ones)


def _both(emit: Emit, first: Node | None, second: Node | None) -> Node | None:
    return emit(aten.logical_and.default, first, second) if first and second else first or second


def _run(emit: Emit, function: Node, given: list[Any]) -> Any:
    module: GraphModule = getattr(function.graph.owning_module, str(function.target))
    values = dict(zip(module.graph.find_nodes(op="placeholder"), given, strict=True))
    for node in module.graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        if node.op == "get_attr" or calls(node, aten.lift_fresh_copy.default):
            require(constant_of(node) is not None, "a function holds a constant tensor with dimensions")
            like = {"dtype": tensor(node).dtype, "device": tensor(emit.root).device}
            values[node] = emit(aten.scalar_tensor.default, constant_of(node), **like)
            continue
        args = map_arg(arguments(node), values.__getitem__)
        if any(isinstance(each, _Score) for each in args):
            values[node] = _change_score(emit, node, *args)
            continue
        is_elementwise = has_tag(node, torch.Tag.pointwise) or packet(node) in (*_CONSTANTS, *_ELEMENTWISE)
        is_number = not is_tensor(node) and isinstance(node.meta.get("val"), torch.SymInt)
        is_known = is_elementwise or calls(node, aten.index.Tensor)
        require(
            not is_number and is_known and tensor(node).dim() == 0 and packet(node) not in ALLOCATIONS,
            f"a function calls {label(node)}, and only elementwise ops and look-ups of single values can be fused",
        )
        made = emit(node.target, *map_arg(node.args, values.__getitem__), **map_arg(node.kwargs, values.__getitem__))
        values[node] = emit.cast(made, tensor(node).dtype)
    (result,) = module.graph.output_node().all_input_nodes
    return values[result]


def _change_score(emit: Emit, node: Node, *args: Any) -> _Score:
    name, scores = label(node), [each for each in args if isinstance(each, _Score)]
    score, others = scores[0], [each for each in args if each is not scores[0]]
    number = constant_of(others[0]) if others else None
    is_first, is_plain = args[0] is score, score.bias is None and score.seen is None
    if len(scores) > 1:
        raise Refused("the score function uses the score twice")
    if name in ("detach", "alias") or (name == "_to_copy" and tensor(node).dtype == torch.float32):
        return score
    if name == "tanh" and is_plain and score.slope is None:
        return _Score(1.0, score.factor)
    if name in ("mul", "div") and is_plain and number and (is_first or name == "mul") and len(args) == 2:
        return replace(score, factor=score.factor * (number if name == "mul" else 1 / number))
    if name in ("add", "sub") and is_tensor(others[0]) and others[1] == 1 and (is_first or name == "add"):
        term = emit.cast(others[0], torch.float32)
        term = emit(aten.neg.default, term) if name == "sub" else term
        return replace(score, bias=emit(aten.add.Tensor, score.bias, term) if score.bias else term)
    if name == "where" and not is_first and constant_of(others[1]) == -torch.inf:
        seen = args[0] if args[1] is score else emit(aten.logical_not.default, args[0])
        return replace(score, seen=_both(emit, score.seen, seen))
    raise Refused(f"the score goes through {name}, and the kernel takes a scale, a softcap, a bias and a mask")

"""Replace whole calls in Dynamo's graph with our ops, before AOTAutograd takes them apart."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from ascend_compile import ops
from ascend_compile._torch.dynamo import entering, has_dual_tensors, nodes_with_autocasts
from ascend_compile._torch.operators import any_autocast_enabled
from ascend_compile._torch.symbolic import guard_scalar, statically_known_true
from ascend_compile._torch.tensors import is_plain, is_transformed
from ascend_compile.diagnostics.report import Refusal
from ascend_compile.rewrite.emit import Refused, require
from ascend_compile.rewrite.nodes import calls, example, source_line
from ascend_compile.rewrite.sizes import inverse, memory_order, provably_equal, same_layout

Refusals = Callable[[Any, tuple[Any, ...]], str | None]


def retarget(module: GraphModule, refusal: Refusals, disabled: tuple[str, ...]) -> list[Refusal]:
    """Each kind of call is left alone if the rule of its name is disabled."""
    has_tangents, refused = has_dual_tensors(module), []
    for node, autocasts in nodes_with_autocasts(module.graph):
        if calls(node, F.multilabel_margin_loss):
            node.target = _multilabel_margin_loss
        for function, name, rewrite in _CALLS:
            if calls(node, function) and name not in disabled and isinstance(example(node), Tensor):
                try:
                    _require_plain_tensors(node, has_tangents)
                    with entering(autocasts):
                        _replace(node, *rewrite(example(node), *node.args, **node.kwargs), refusal)
                except Refused as reason:
                    refused.append(Refusal(name, str(reason), source_line(node)))
    return refused


def _multilabel_margin_loss(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """torch 2.13 and 2.14 trace a lone sample's unreduced loss as a vector, where eager gives a scalar."""
    loss = F.multilabel_margin_loss(input, *args, **kwargs)
    return loss if input.dim() == 2 else loss.reshape(())


def _require_plain_tensors(node: Node, has_tangents: bool) -> None:
    """Our ops have no rule for any transform. Tracing applies ATen's rules, and fusions then see what is left."""
    tensors = [each for each in example([node, *node.all_input_nodes]) if isinstance(each, Tensor)]
    require(not any(map(is_transformed, tensors)), "it is called under a torch.func transform, so it is traced as ATen")
    require(not has_tangents, "the graph takes forward derivatives, so it is traced as ATen")
    require(all(map(is_plain, tensors)), "an operand is a subclass, or is not a dense tensor")


def _replace(node: Node, op: ops.Op, args: tuple[Any, ...], refusal: Refusals) -> None:
    graph, wanted = node.graph, example(node)
    operands = tuple(_prepared(op, index, each, wanted.dtype) for index, each in enumerate(example(args)))
    dtypes = {
        each.dtype
        for name, each in zip(op.parameters, operands, strict=False)
        if name != "mask" and isinstance(each, Tensor)
    }
    require(dtypes == {wanted.dtype}, f"the operands are {' and '.join(sorted(map(str, dtypes)))}, and need one dtype")
    if reason := refusal(op.functional, operands):
        raise Refused(reason)
    result = op.fake(*operands)
    order = None if same_layout(result, wanted) else memory_order(wanted)
    with graph.inserting_before(node):
        call = graph.call_function(call_op, (op.functional, wanted.dtype, order, *args))
    node.replace_all_uses_with(call, propagate_meta=True)
    graph.erase_node(node)


def _prepared(op: ops.Op, index: int, operand: Any, dtype: torch.dtype) -> Any:
    if not isinstance(operand, Tensor):
        return operand
    if op.parameters[index] == "mask" and operand.dim() < 4:
        operand = operand[(None,) * (4 - operand.dim())]
    is_autocast = any_autocast_enabled() and not operand.is_meta and torch.is_autocast_enabled(operand.device.type)
    is_cast = is_autocast and operand.is_floating_point() and torch.float64 not in (operand.dtype, dtype)
    return operand.to(dtype) if is_cast else operand


def call_op(overload: Any, dtype: torch.dtype, order: list[int] | None, *args: Any) -> Tensor:
    """What AOTAutograd traces in the call's place. The result has the strides that the call's had."""
    op = ops.OPS[overload]
    result: Tensor = overload(*(_prepared(op, index, each, dtype) for index, each in enumerate(args)))
    return result if order is None else result.permute(order).contiguous().permute(inverse(order))


def _linear(result: Tensor, input: Node, weight: Node, bias: Node | None = None) -> tuple[ops.Op, tuple[Any, ...]]:
    require(example(weight).dim() == 2, "the weight is not a matrix")
    require(bias is None or provably_equal(example(bias).shape, result.shape[-1:]), "the bias broadcasts")
    return ops.linear, (input, weight, bias)


def _attention(
    result: Tensor,
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Node | None = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> tuple[ops.Op, tuple[Any, ...]]:
    q, k, v = example((query, key, value))
    require(q.dim() == k.dim() == v.dim() == 4, "query, key and value are not [batch, heads, tokens, channels]")
    require(guard_scalar(example(dropout_p)) == 0, "it has dropout")
    causal = guard_scalar(example(is_causal))
    require(not (causal and attn_mask), "it has both a mask and is_causal")
    require(not any(statically_known_true(each.numel() == 0) for each in (q, k, v)), "an operand is empty")
    # Where heads or batch entries broadcast, one of the sizes is a plain 1.
    require(q.shape[0] == k.shape[0] and k.shape[:2] == v.shape[:2], "the batch or the KV heads broadcast")
    require(q.shape[:2] == result.shape[:2] and q.shape[1] % k.shape[1] == 0, "the query broadcasts")
    scale = 1 / math.sqrt(guard_scalar(q.shape[-1]) or 1) if scale is None else guard_scalar(example(scale))
    # torch's fused kernel scales its causal mask with the scores, which then gives NaN.
    require(not causal or scale > 0, "it is causal, and its scale is not positive")
    return ops.attention, (query, key, value, attn_mask, float(scale), bool(causal))


_CALLS: tuple[tuple[Any, str, Callable[..., tuple[ops.Op, tuple[Any, ...]]]], ...] = (
    (F.linear, "linear", _linear),
    (F.scaled_dot_product_attention, "attention", _attention),
)

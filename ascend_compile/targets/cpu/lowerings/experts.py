"""A mixture of experts, and LoRA's adapters."""

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile.targets.cpu.graph import launch
from ascend_compile.targets.cpu.lowerings.activation import gate_operands
from ascend_compile.targets.cpu.lowerings.quantized import quantize
from ascend_compile.targets.cpu.operands import dense_rows, matrices, native_lowering, never_copied


@native_lowering(ops.moe, matrices("gate_up", "down"))
def moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    activation: str,
    gate_up_biases: Tensor | None,
    down_biases: Tensor | None,
    gate_up_scales: Tensor | None,
    down_scales: Tensor | None,
) -> Tensor:
    gate = gate_operands(
        _through_experts(dense_rows(x)[:, None], topk_ids, gate_up, gate_up_biases, gate_up_scales), None, activation
    )
    hidden = x.new_empty(gate["x"].shape, dtype=x.dtype if down_scales is None else torch.float32)
    launch("activation", out=hidden, **gate)
    by_expert, out = _through_experts(hidden, topk_ids, down, down_biases, down_scales), x.new_empty(x.shape)
    launch("weighted_sum", out=out, x=by_expert, topk_weights=dense_rows(topk_weights))
    return out


def _through_experts(
    x: Tensor, topk_ids: Tensor, weights: Tensor, biases: Tensor | None, weight_scales: Tensor | None
) -> Tensor:
    x_scales = None
    if weight_scales is not None:
        x, x_scales = quantize(x, *ops.PER_TOKEN)
        x_scales = x_scales.expand(*topk_ids.shape, -1)
    # In float32, so that a result is rounded only where it becomes an operand of the next matmul.
    out = x.new_empty((*topk_ids.shape, weights.shape[1]), dtype=torch.float32)
    launch(
        "expert_linear",
        out=out,
        x=x.expand(*topk_ids.shape, -1),
        weights=weights,
        topk_ids=topk_ids,
        biases=dense_rows(biases),
        x_scales=x_scales,
        weight_scales=weight_scales,
    )
    return out


@native_lowering(ops.adapter_linear, never_copied("weights"))
def adapter_linear(x: Tensor, weights: Tensor, adapters: Tensor) -> Tensor:
    out: Tensor = ops.adapter_linear.fake(x, weights, adapters)
    launch(
        "expert_linear",
        out=out[:, None],
        x=dense_rows(x)[:, None],
        weights=weights,
        topk_ids=adapters[:, None],
        allows_no_expert=True,
    )
    return out

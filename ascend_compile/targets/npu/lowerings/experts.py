"""Lowerings of a mixture of experts."""

from typing import Any

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile.ops.activation import clamped_swiglu
from ascend_compile.targets.limits import FLOAT16S, need, size_symbols
from ascend_compile.targets.lowering import lowering
from ascend_compile.targets.npu import vendor
from ascend_compile.targets.npu.limits import LARGE_CHIPS
from ascend_compile.targets.npu.lowerings.activation import activation_then_mul, swiglu
from ascend_compile.targets.npu.runtime.derived import from_weights

T, K, E, D, N = size_symbols("T K E D N")

_BIASES_AND_SCALES = ("gate_up_biases", "down_biases", "gate_up_scales", "down_scales")


def _gated(projected: Tensor, activation: str, silu_gate: Any = swiglu) -> Tensor:
    if activation == ops.CLAMPED_SWIGLU:
        return clamped_swiglu(projected.float()).to(projected.dtype)
    return (silu_gate if activation == "silu" else activation_then_mul)(projected, None, activation)


@from_weights
def _in_dtype(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype)


def _weighted_sum(rows: Tensor, topk_weights: Tensor) -> Tensor:
    """vllm-ascend reports that npu_moe_finalize_routing loses accuracy, and it takes no float32 weights."""
    return (rows.view(*topk_weights.shape, rows.shape[-1]) * topk_weights[..., None]).sum(1).to(rows.dtype)


@lowering(
    ops.moe,
    chips=LARGE_CHIPS,
    needs=[
        need(
            "16-bit activations and no biases beside int8 weights",
            lambda call: call["down_scales"] is None or (call.dtype in FLOAT16S and call["down_biases"] is None),
        )
    ],
    limits=(T > 0, E > 1, E <= 1024, D < 65536, N < 65536),
    source="op-plugin docs, npu_moe_init_routing_v2 and npu_grouped_matmul; on A5, vllm-ascend's use of them",
)
def grouped_matmul(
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
    count = int(gate_up.shape[0])
    rows, row_indices, counts, _ = vendor.npu_moe_init_routing_v2(
        x.contiguous(),
        topk_ids.to(torch.int32).contiguous(),
        expert_num=count,
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
        active_expert_range=[0, count],
    )

    def through_experts(rows: Tensor, weights: Tensor, biases: Tensor | None, scales: Tensor | None) -> Tensor:
        # With bfloat16 the operator wants float32 biases and bfloat16 scales; with float16, the reverse.
        more: dict[str, Any] = {}
        bfloat16 = x.dtype == torch.bfloat16
        if biases is not None:
            more["bias"] = [_in_dtype(biases, torch.float32 if bfloat16 else x.dtype)]
        if scales is not None:
            rows, per_token = vendor.npu_dynamic_quant(rows)
            scales = _in_dtype(scales, x.dtype if bfloat16 else torch.float32)
            more.update(scale=[scales], per_token_scale=[per_token], output_dtype=vendor.DTYPE_CODES[x.dtype])
        return vendor.npu_grouped_matmul(
            [rows], [weights.transpose(1, 2)], group_list=counts, split_item=2, group_type=0, group_list_type=1, **more
        )[0]

    results = through_experts(
        _gated(through_experts(rows, gate_up, gate_up_biases, gate_up_scales), activation),
        down,
        down_biases,
        down_scales,
    )
    return _weighted_sum(results.index_select(0, row_indices), topk_weights)


@lowering(
    ops.moe,
    chips=["310P"],
    needs=[need("float weights without biases", lambda call: all(call[name] is None for name in _BIASES_AND_SCALES))],
    limits=[T * K <= E],
    source="ATen. It copies the chosen experts' weights, so it serves only steps that choose fewer than there are",
)
def gathered_experts(
    x: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor, topk_weights: Tensor, activation: str
) -> Tensor:
    def through_experts(rows: Tensor, weights: Tensor) -> Tensor:
        return torch.bmm(rows[:, None], weights.index_select(0, topk_ids.flatten()).transpose(1, 2))[:, 0]

    rows = x[:, None].expand(*topk_ids.shape, -1).flatten(0, 1)
    hidden = _gated(through_experts(rows, gate_up), activation, activation_then_mul)
    return _weighted_sum(through_experts(hidden, down), topk_weights)


@lowering(ops.adapter_linear, source="ATen. Every adapter multiplies every token, which low ranks make cheap")
def every_adapter(x: Tensor, weights: Tensor, adapters: Tensor) -> Tensor:
    count, width, _ = weights.shape
    projected = (x @ weights.flatten(0, 1).t()).view(x.shape[0], count, width)
    others = adapters[:, None] != torch.arange(count, device=x.device)
    return projected.masked_fill(others[..., None], 0).sum(1)

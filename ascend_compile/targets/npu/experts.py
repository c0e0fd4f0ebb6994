"""Lowerings of a mixture of experts."""

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile.runtime.lowering import size_symbols
from ascend_compile.targets.npu import pointwise, vendor
from ascend_compile.targets.npu.registry import LARGE_CHIPS, lowering

T, K, E, D, N = size_symbols("T K E D N")


def _gated(projected: Tensor, activation: str) -> Tensor:
    return (pointwise.swiglu if activation == "silu" else pointwise.activation_then_mul)(projected, None, activation)


def _weighted_sum(rows: Tensor, shares: Tensor) -> Tensor:
    """vllm-ascend reports that npu_moe_finalize_routing loses accuracy, and it takes no float32 weights."""
    return (rows.view(*shares.shape, rows.shape[-1]) * shares[..., None]).sum(1).to(rows.dtype)


@lowering(
    ops.moe,
    chips=LARGE_CHIPS,
    limits=(T > 0, E > 1, E <= 1024, D < 65536, N < 65536),
    source="op-plugin docs, npu_moe_init_routing_v2 and npu_grouped_matmul; on A5, vllm-ascend's use of them",
)
def grouped_matmul(
    x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, shares: Tensor, activation: str
) -> Tensor:
    count = int(gate_up.shape[0])
    rows, places, counts, _ = vendor.npu_moe_init_routing_v2(
        x.contiguous(),
        experts.to(torch.int32).contiguous(),
        expert_num=count,
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
        active_expert_range=[0, count],
    )

    def through_experts(rows: Tensor, weights: Tensor) -> Tensor:
        return vendor.npu_grouped_matmul(
            [rows], [weights.transpose(1, 2)], group_list=counts, split_item=2, group_type=0, group_list_type=1
        )[0]

    results = through_experts(_gated(through_experts(rows, gate_up), activation), down)
    return _weighted_sum(results.index_select(0, places), shares)


@lowering(
    ops.moe,
    chips=["310P"],
    limits=[T * K <= E],
    source="ATen. It copies the chosen experts' weights, so it serves only steps that choose fewer than there are",
)
def gathered_experts(
    x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, shares: Tensor, activation: str
) -> Tensor:
    def through_experts(rows: Tensor, weights: Tensor) -> Tensor:
        return torch.bmm(rows[:, None], weights.index_select(0, experts.flatten()).transpose(1, 2))[:, 0]

    rows = x[:, None].expand(*experts.shape, -1).flatten(0, 1)
    hidden = pointwise.activation_then_mul(through_experts(rows, gate_up), None, activation)
    return _weighted_sum(through_experts(hidden, down), shares)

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
from ascend_compile.targets.npu.runtime import formats
from ascend_compile.targets.npu.runtime.derived import are_remade_at_each_step, from_weights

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


_GROUPED: dict[str, Any] = {
    "chips": LARGE_CHIPS,
    "needs": [
        need(
            "16-bit activations and no biases beside int8 weights",
            lambda call: call["down_scales"] is None or (call.dtype in FLOAT16S and call["down_biases"] is None),
        )
    ],
}
_GROUPED_LIMITS = (T * K * D * N > 0, E > 1, E <= 1024, D < 65536, N < 65536)
_NOT_QUANTISED, _PER_TOKEN = -1, 1
_WIDEST_FUSED_SWIGLU = 10240


@lowering(
    ops.moe,
    chips=["A5"],
    needs=[*_GROUPED["needs"], need("int8 weights", lambda call: call["gate_up_scales"] is not None)],
    limits=_GROUPED_LIMITS,
    source="As grouped_matmul_and_sum. On A5 npu_grouped_matmul_swiglu_quant_v2 takes no int8 in the NZ format",
)
def grouped_matmul_then_swiglu(topk_weights: Tensor, **operands: Any) -> Tensor:
    return grouped_matmul_and_sum(topk_weights, **operands, may_fuse_swiglu=False)


@lowering(
    ops.moe,
    **_GROUPED,
    modes=("aclgraph", "eager"),
    limits=(*_GROUPED_LIMITS, K <= 512),
    source="op-plugin docs, npu_moe_init_routing_v2, npu_grouped_matmul and its form with SwiGLU; "
    "vllm-ascend's use of npu_moe_token_unpermute, which has no GE converter",
)
def grouped_matmul(topk_weights: Tensor, **operands: Any) -> Tensor:
    results, row_indices = _sorted_results(**operands)
    return vendor.npu_moe_token_unpermute(results, row_indices, topk_weights.to(results.dtype))


@lowering(ops.moe, **_GROUPED, limits=_GROUPED_LIMITS, source="As grouped_matmul, with ATen's weighted sum")
def grouped_matmul_and_sum(topk_weights: Tensor, **operands: Any) -> Tensor:
    results, row_indices = _sorted_results(**operands)
    return _weighted_sum(results.index_select(0, row_indices), topk_weights)


def _sorted_results(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    topk_ids: Tensor,
    activation: str,
    gate_up_biases: Tensor | None,
    down_biases: Tensor | None,
    gate_up_scales: Tensor | None,
    down_scales: Tensor | None,
    may_fuse_swiglu: bool = True,
) -> tuple[Tensor, Tensor]:
    """Each choice's result, sorted by expert, and the row at which each choice stands."""
    count = int(gate_up.shape[0])
    rows, row_indices, counts, row_scales = vendor.npu_moe_init_routing_v2(
        x.contiguous(),
        topk_ids.to(torch.int32).contiguous(),
        expert_num=count,
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
        active_expert_range=[0, count],
        quant_mode=_NOT_QUANTISED if gate_up_scales is None else _PER_TOKEN,
    )

    def through_experts(
        rows: Tensor, row_scales: Tensor | None, weights: Tensor, biases: Tensor | None, scales: Tensor | None
    ) -> Tensor:
        # With bfloat16 the operator wants float32 biases and bfloat16 scales; with float16, the reverse.
        more: dict[str, Any] = {}
        bfloat16 = x.dtype == torch.bfloat16
        if biases is not None:
            more["bias"] = [_in_dtype(biases, torch.float32 if bfloat16 else x.dtype)]
        if scales is not None:
            scales = _in_dtype(scales, x.dtype if bfloat16 else torch.float32)
            more.update(scale=[scales], per_token_scale=[row_scales], output_dtype=vendor.DTYPE_CODES[x.dtype])
        return vendor.npu_grouped_matmul(
            [rows], [weights.transpose(1, 2)], group_list=counts, split_item=2, group_type=0, group_list_type=1, **more
        )[0]

    # The vendor has a grouped matmul with SwiGLU only for int8 weights in the NZ format.
    _, outputs, inputs = gate_up.shape
    fits = outputs <= _WIDEST_FUSED_SWIGLU and outputs % 32 == inputs % 16 == 0
    fuses_swiglu = may_fuse_swiglu and activation == "silu" and fits
    if gate_up_scales is not None and fuses_swiglu and not are_remade_at_each_step(gate_up):
        weights = [formats.transposed_to_nz(gate_up)], [_in_dtype(gate_up_scales, torch.float32)]
        hidden, scales = vendor.npu_grouped_matmul_swiglu_quant_v2(
            rows, *weights, row_scales, counts, group_list_type=1
        )
    else:
        gated = _gated(through_experts(rows, row_scales, gate_up, gate_up_biases, gate_up_scales), activation)
        hidden, scales = (gated, None) if down_scales is None else vendor.npu_dynamic_quant(gated)
    return through_experts(hidden, scales, down, down_biases, down_scales), row_indices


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

"""Lowerings of the weighted sum of the experts' results."""

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile.targets.limits import size_symbols
from ascend_compile.targets.lowering import lowering
from ascend_compile.targets.npu import vendor
from ascend_compile.targets.npu.limits import LARGE_CHIPS

T, K, D = size_symbols("T K D")

# Places are listed token by token in both modes. Only the second takes a place of -1.
_DROPLESS, _DROPPING = 2, 3


def _times(weights: Tensor, scale: float) -> Tensor:
    return weights if scale == 1 else weights * scale


@lowering(
    ops.combine_experts,
    chips=("A2", "A3"),
    limits=[T * K * D > 0],
    source="CANN docs, aclnnMoeFinalizeRoutingV2. vllm-ascend once found it inaccurate, so start-up tries it",
)
def finalize_routing(
    rows: Tensor, places: Tensor, weights: Tensor, has_gaps: bool, scale: float, addend: Tensor | None
) -> Tensor:
    weights = _times(weights, scale)
    if (rows.dtype, weights.dtype) != (torch.bfloat16, torch.float32):
        weights = weights.to(rows.dtype)
    # The dropping mode takes the rows in at least K groups, and counts places through all of them.
    rows = rows.reshape(weights.shape[1], weights.shape[0], rows.shape[1]) if has_gaps else rows
    mode = _DROPPING if has_gaps else _DROPLESS
    return vendor.npu_moe_finalize_routing(rows, addend, None, None, weights, places.int(), None, mode)


@lowering(
    ops.combine_experts,
    chips=LARGE_CHIPS,
    modes=("aclgraph", "eager"),
    limits=[T * K * D > 0, K <= 512],
    source="vllm-ascend's use of npu_moe_token_unpermute, whose kernel reads no row that has a weight of 0",
)
def token_unpermute(
    rows: Tensor, places: Tensor, weights: Tensor, has_gaps: bool, scale: float, addend: Tensor | None
) -> Tensor:
    if has_gaps:
        places, weights = places.abs(), weights * (places >= 0).view(weights.shape)
    total = vendor.npu_moe_token_unpermute(rows, places.int(), _times(weights, scale).to(rows.dtype))
    return total if addend is None else total + addend

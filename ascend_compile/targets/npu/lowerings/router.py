"""Lowerings of the router of a mixture of experts."""

from sympy import Eq, ceiling
from torch import Tensor

from ascend_compile import ops
from ascend_compile.targets.limits import need, size_symbols
from ascend_compile.targets.lowering import lowering
from ascend_compile.targets.npu import vendor

T, E, top_k, groups, topk_groups = size_symbols("T E top_k groups topk_groups")

_SIGMOID, _BY_BEST_TWO = 1, 1


@lowering(
    ops.topk_softmax,
    chips=("A2", "A3"),
    modes=("aclgraph", "eager"),
    limits=[T > 0, top_k > 0, top_k <= 1024],
    source="op-plugin docs, npu_moe_gating_top_k_softmax_v2, whose GE converter fails",
)
def gating_top_k_softmax(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    return vendor.npu_moe_gating_top_k_softmax_v2(logits.contiguous(), k=top_k, renorm=int(renormalize))[:2]


@lowering(
    ops.grouped_topk,
    chips=("A2", "A3"),
    needs=[need("a bias of the logits' dtype", lambda call: call["bias"].dtype == call.dtype)],
    limits=[
        T > 0,
        top_k > 0,
        topk_groups <= groups,
        Eq(E % groups, 0),
        2 * groups < E,
        groups * ceiling(E / groups / 32) <= 64,
        top_k * groups <= E * topk_groups,
    ],
    source="op-plugin docs, npu_moe_gating_top_k",
)
def gating_top_k(
    logits: Tensor, bias: Tensor, top_k: int, groups: int, topk_groups: int, scale: float, eps: float
) -> tuple[Tensor, Tensor]:
    return vendor.npu_moe_gating_top_k(
        logits,
        top_k,
        bias=bias,
        k_group=topk_groups,
        group_count=groups,
        group_select_mode=_BY_BEST_TWO,
        norm_type=_SIGMOID,
        routed_scaling_factor=scale,
        eps=eps,
    )[:2]

"""The NPU target's own passes, in the order that they run in."""

from typing import Any

from ascend_compile import ops
from ascend_compile.targets.npu.passes.attention_prolog import copy_unfused_heads, look_up_angles
from ascend_compile.targets.npu.passes.dense_heads import copy_heads_that_have_gaps
from ascend_compile.targets.npu.passes.query_and_key import rotate_together, split_projections
from ascend_compile.targets.npu.passes.router_input import widen_in_the_norm
from ascend_compile.targets.npu.passes.router_scale import scale_in_the_router
from ascend_compile.targets.npu.passes.scaled_add import fold_scales
from ascend_compile.targets.npu.passes.side_branches import overlap_branches
from ascend_compile.targets.target import Place, Target, TargetPass

BEFORE_CHAINS, BEFORE_LOWERING, AFTER_LOWERING = Place


def _is_under_vllm(target: Target) -> bool:
    return not target.guarded


def _shares_launches(target: Any) -> bool:
    """GE finds such savings by itself."""
    return bool(target.chip != "310P" and target.options.graph_mode != "ge")


def _has_routers(target: Target) -> bool:
    return target.has_lowering(ops.combine_experts)


def _fuses_chains(target: Target) -> bool:
    return target.has_lowering(ops.elementwise)


PASSES = (
    TargetPass("copy_unfused_heads", BEFORE_CHAINS, lambda graph, _: copy_unfused_heads(graph), _is_under_vllm, False),
    TargetPass("look_up_angles", BEFORE_CHAINS, look_up_angles, _is_under_vllm),
    TargetPass("router_input", BEFORE_CHAINS, lambda graph, _: widen_in_the_norm(graph), _shares_launches),
    TargetPass("router_scale", BEFORE_CHAINS, lambda graph, _: scale_in_the_router(graph), _has_routers),
    TargetPass("scaled_add", BEFORE_CHAINS, lambda graph, _: fold_scales(graph), _shares_launches),
    TargetPass("dense_heads", BEFORE_CHAINS, copy_heads_that_have_gaps, _fuses_chains),
    TargetPass("split_projections", BEFORE_LOWERING, lambda graph, _: split_projections(graph), _shares_launches),
    TargetPass("rotate_together", AFTER_LOWERING, lambda graph, _: rotate_together(graph), _shares_launches),
    TargetPass("side_stream", AFTER_LOWERING, lambda graph, _: overlap_branches(graph), _shares_launches),
)

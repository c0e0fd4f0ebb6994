"""Mixtures of experts on the CPU platform. vLLM has neither experts nor a router without its compiled extension."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from ascend_compile import ops
from ascend_compile.errors import AscendCompileError
from ascend_compile.targets.cpu import kernels


@CustomOp.register_oot(name="UnquantizedFusedMoEMethod")
class Experts(UnquantizedFusedMoEMethod):
    is_monolithic = False

    def process_weights_after_loading(self, layer: Any) -> None:
        unserved = {
            f"the activation {layer.activation.value}": layer.activation.value not in ops.ACTIVATIONS,
            "biases": self.moe.has_bias,
            "a clamped gate": getattr(layer, "swiglu_limit", None) is not None,
            "routing weights on their input": layer.apply_router_weight_on_input,
        }
        if found := [feature for feature, used in unserved.items() if used]:
            raise AscendCompileError(f"ascend_compile's CPU platform has no experts with {' or '.join(found)}")

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
        if layer.expert_map is not None:
            # Another rank's expert is -1 here.
            local = layer.expert_map[topk_ids]
            topk_weights, topk_ids = topk_weights * (local >= 0), local.clamp(min=0)
        moe = ops.moe.functional if torch.compiler.is_compiling() else kernels.moe
        return moe(x, layer.w13_weight, layer.w2_weight, topk_ids, topk_weights, layer.activation.value)


def _route(weights: Tensor, ids: Tensor, scores: Tensor, renormalize: bool, bias: Tensor | None, scale: float) -> None:
    chosen = (scores if bias is None else scores + bias).topk(ids.shape[1]).indices
    shares = scores.gather(1, chosen)
    shares = shares / shares.sum(-1, keepdim=True) if renormalize else shares
    weights.copy_(shares if scale == 1 else shares * scale)
    ids.copy_(chosen)


def topk_softmax(
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    e_score_correction_bias: Tensor | None = None,
    is_padding: None = None,
) -> None:
    _route(topk_weights, topk_ids, gating_output.float().softmax(-1), renormalize, e_score_correction_bias, 1)


def topk_sigmoid(
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    e_score_correction_bias: Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    is_padding: None = None,
) -> None:
    scores = gating_output.float().sigmoid()
    _route(topk_weights, topk_ids, scores, renormalize, e_score_correction_bias, routed_scaling_factor)

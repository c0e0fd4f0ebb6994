"""Mixtures of experts on the CPU platform. vLLM has neither experts nor a router without its compiled extension."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_int8 as int8_moe,
)

from ascend_compile import ops
from ascend_compile.errors import AscendCompileError
from ascend_compile.integrations.vllm.config import options_of, wants_ascend
from ascend_compile.integrations.vllm.cpu_platform.layer_kernels import call
from ascend_compile.integrations.vllm.hooks import Original


class _Experts:
    is_monolithic = False

    def process_weights_after_loading(self, layer: Any) -> None:
        clamp = 7.0 if layer.activation.value == ops.CLAMPED_SWIGLU else None
        unserved = {
            f"the activation {layer.activation.value}": layer.activation.value not in ops.GATES,
            "a clamped gate": getattr(layer, "swiglu_limit", None) not in (None, clamp),
        }
        if found := [feature for feature, used in unserved.items() if used]:
            raise AscendCompileError(f"ascend_compile's CPU platform has no experts with {' or '.join(found)}")

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
        if layer.apply_router_weight_on_input:
            # Each choice then has an input of its own, so it counts as a token.
            weighted = (x[:, None] * topk_weights[..., None]).to(x.dtype).flatten(0, 1)
            choices = torch.ones_like(topk_weights).view(-1, 1), topk_ids.reshape(-1, 1)
            results = self._weighted_sum(layer, weighted, *choices)
            return results if topk_ids.shape[1] == 1 else results.view(*topk_ids.shape, -1).sum(1)
        return self._weighted_sum(layer, x, topk_weights, topk_ids)

    def _weighted_sum(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        if layer.expert_map is not None:
            # Another rank's expert is -1 here.
            local = layer.expert_map[topk_ids]
            topk_weights, topk_ids = topk_weights * (local >= 0), local.clamp(min=0)
        biases = getattr(layer, "w13_bias", None), getattr(layer, "w2_bias", None)
        quantized = layer.w2_weight.dtype == torch.int8
        scales = (layer.w13_weight_scale[..., 0], layer.w2_weight_scale[..., 0]) if quantized else (None, None)
        routed = layer.w13_weight, layer.w2_weight, topk_ids, topk_weights
        return call(ops.moe, x, *routed, layer.activation.value, *biases, *scales)


@CustomOp.register_oot(name="UnquantizedFusedMoEMethod")
class Experts(_Experts, UnquantizedFusedMoEMethod):
    pass


class Int8Experts(_Experts, int8_moe.CompressedTensorsW8A8Int8MoEMethod):
    def __init__(self, weight_quant: Any, input_quant: Any, moe: Any, layer_name: str | None = None) -> None:
        FusedMoEMethodBase.__init__(self, moe)
        if (weight_quant.strategy, input_quant.strategy, input_quant.dynamic) != ("channel", "token", True):
            raise AscendCompileError(
                "int8 experts need a scale for each weight channel, and dynamic ones for each token"
            )
        self.weight_quant, self.input_quant, self.static_input_scales = weight_quant, input_quant, False


def select_forward(opaque_forward: Original, runner: Any) -> Any:
    config = get_current_vllm_config()
    # Tokens that cross ranks are counted in the forward context, which a compiled graph does not read again.
    crosses_ranks = runner.moe_config.dp_size > 1 or runner.moe_config.is_sequence_parallel
    if not wants_ascend(config) or crosses_ranks or "moe" in options_of(config).disable_passes:
        return opaque_forward(runner)
    return moe_runner._moe_forward if runner._shared_experts is None else moe_runner._moe_forward_shared


def _route(weights: Tensor, ids: Tensor, scores: Tensor, renormalize: bool, bias: Tensor | None, scale: float) -> None:
    chosen = (scores if bias is None else scores + bias).topk(ids.shape[1]).indices
    gathered = scores.gather(1, chosen)
    topk_weights = gathered / gathered.sum(-1, keepdim=True) if renormalize else gathered
    weights.copy_(topk_weights if scale == 1 else topk_weights * scale)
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

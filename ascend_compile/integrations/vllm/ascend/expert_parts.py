"""The parts of vllm-ascend's block of experts, as functions to trace, and what keeps each from being traced."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_ep_group
from vllm.forward_context import get_forward_context
from vllm_ascend.ascend_config import get_ascend_config
from vllm_ascend.ascend_forward_context import MoECommType, select_moe_comm_method
from vllm_ascend.ops.fused_moe.dataclass.shared_experts import PreparedSharedExpertInput, RoutedMoEMilestones
from vllm_ascend.ops.fused_moe.dataclass.token_dispatcher import MoETokenDispatchOutput
from vllm_ascend.ops.fused_moe.fused_moe import AscendMoERunner
from vllm_ascend.ops.fused_moe.moe_utils import enable_fusion_gmmswigluquant
from vllm_ascend.ops.fused_moe.shared_experts import SharedExpertParallelMode
from vllm_ascend.ops.fused_moe.token_dispatcher import DeviceOperator
from vllm_ascend.quantization.quant_type import QuantType

from ascend_compile import ops
from ascend_compile.foreign import read
from ascend_compile.integrations.vllm.ascend.exchange import all_gather_method
from ascend_compile.integrations.vllm.ascend.tracing import restoring
from ascend_compile.integrations.vllm.hooks import Original
from ascend_compile.rewrite.emit import require
from ascend_compile.targets.npu import vendor

_WITHOUT_COLLECTIVES = (SharedExpertParallelMode.TENSOR_PARALLEL, SharedExpertParallelMode.SEQUENCE_PARALLEL_SEDP)
_INTEGER_OR_PLAIN = (QuantType.NONE, QuantType.W8A8, QuantType.W4A8, QuantType.W4A16)
# As npu_moe_init_routing_v2 numbers them.
_ALL_ROWS, _AS_THEY_ARE, _PER_TOKEN, _RUNNING_TOTALS, _COUNTS = -1, -1, 1, 0, 1


def require_separate_parts(runner: Any, config: VllmConfig) -> None:
    """The block must be a gate, routed experts and shared experts, which only meet in their sum."""
    require(type(runner) is AscendMoERunner, f"it is an {type(runner).__name__}")
    require(config.lora_config is None, "it may have LoRA adapters")
    require(not get_ascend_config().ascend_compilation_config.enable_super_kernel, "it is part of a super kernel")
    require(not runner.moe_config.deepgemm_mega_moe, "DeepGEMM runs it")
    require(not read(runner, "_use_latent_moe_overlap")(), "it overlaps its latent projection with the router")
    if shared := runner.ascend_shared_experts:
        require(not shared.megamoe_shared_weights_ready, "MegaMoe runs its shared experts with the routed ones")
        require(shared.finegrained_tp_group is None, "its shared experts span data-parallel ranks")
        is_entwined = shared.multistream_overlap or read(runner, "_shared_gate_add_enabled")
        require(not (is_entwined and shared_experts_communicate(runner)), "it overlaps its shared experts' collectives")


def shared_experts_communicate(runner: Any) -> bool:
    return runner.ascend_shared_experts.parallel_mode() not in _WITHOUT_COLLECTIVES


def ways_to_exchange(config: VllmConfig, most_tokens: int) -> list[MoECommType]:
    """For the shortest and the longest step. Another data-parallel rank's step may be of any length."""
    if config.parallel_config.data_parallel_size > 1:
        most_tokens = config.scheduler_config.max_num_batched_tokens
    return [select_moe_comm_method(tokens, config) for tokens in (1, most_tokens)]


def require_plain_routing(runner: Any, config: VllmConfig) -> None:
    """Nothing may follow or change the router's choices."""
    layer, router = runner.routed_experts, runner.router
    require(not config.parallel_config.enable_eplb, "their load is balanced dynamically")
    require(not get_ascend_config().enable_force_eplb, "their load is forced to be even")
    require(not config.aux_output_config.enable_return_routed_experts, "the router's choices are recorded")
    require(vars(router).get("_expert_pool_binding") is None, "they are offloaded")
    require(runner.moe_config.pcp_size == 1, "their tokens are gathered over the prefill context")
    require(layer.quant_type in _INTEGER_OR_PLAIN, f"their weights are {layer.quant_type.name}")
    require(not layer.apply_router_weight_on_input, "the router's weights scale their inputs")
    if (places := layer.ascend_expert_map) is not None:
        held = _held(runner)
        first, own = get_ep_group().rank_in_group * held, (places.cpu() != -1).nonzero().flatten().tolist()
        require(own == list(range(first, first + held)), "this rank's experts are not consecutive")


def _held(runner: Any) -> int:
    return int(runner.moe_config.num_local_experts)


def gate(runner: Any, x: Tensor, given: Tensor) -> Tensor:
    logits: Tensor = read(runner, "_compute_router_logits")(x, given)
    return logits


def shared_experts(runner: Any, x: Tensor) -> Tensor:
    with restoring(vars(shared := runner.ascend_shared_experts)):
        shared.multistream_overlap = False
        results: Tensor = shared.forward(PreparedSharedExpertInput(x), RoutedMoEMilestones())
    return results


class Dispatcher(NamedTuple):
    """In place of vllm-ascend's, which fixes the number of tokens, and masks the weights of other ranks' experts."""

    runner: Any
    combine: Callable[..., Tensor] = ops.combine_experts

    def token_dispatch(self, token_dispatch_input: Any) -> Any:
        given, routing = token_dispatch_input, token_dispatch_input.routing
        x, is_int8, has_gaps = given.hidden_states, given.quant.dispatch_with_quant, routing.expert_map is not None
        held = _held(self.runner)
        first = get_ep_group().rank_in_group * held if has_gaps else 0
        # The int8 matmul with SwiGLU takes running totals, which would else be a launch of their own.
        counting = _RUNNING_TOTALS if given.quant.quant_type == QuantType.W8A8 else _COUNTS
        rows, places, counts, scales = DeviceOperator.npu_moe_init_routing(
            x,
            given.topk_ids,
            scale=routing.pertoken_scale,
            active_num=_ALL_ROWS,
            expert_num=len(routing.expert_map) + routing.global_redundant_expert_num if has_gaps else held,
            expert_tokens_num_type=counting,
            active_expert_range=[first, first + held],
            quant_mode=_PER_TOKEN if is_int8 and x.dtype != torch.int8 else _AS_THEY_ARE,
        )
        return MoETokenDispatchOutput(
            hidden_states=rows,
            dynamic_scale=scales if is_int8 else None,
            group_list=counts,
            group_list_type=counting,
            combine_metadata=(places, given.topk_weights, has_gaps),
        )

    def token_combine(self, hidden_states: Tensor, combine_metadata: Any) -> Any:
        return self.combine(hidden_states, *combine_metadata, 1.0, None)


def routed_experts(runner: Any, x: Tensor, logits: Tensor, scales: Tensor | None = None) -> Tensor:
    """Of tokens that have been gathered already."""
    layer, method, step = runner.routed_experts, all_gather_method(runner), get_forward_context().additional_kwargs
    with restoring(step, vars(method), vars(layer), vars(runner.router)):
        step.update(moe_comm_type=MoECommType.ALLGATHER, moe_comm_method=method)
        method.token_dispatcher, layer.ascend_pertoken_scale = Dispatcher(runner), scales
        weights, ids = read(layer, "_select_experts")(x, logits, False)
        results: Tensor = layer.quant_method.apply(
            layer=layer, x=x, topk_weights=weights, topk_ids=ids, shared_experts=None, shared_experts_input=None
        ).routed_out
    return results


def clipped_swiglu(_written_out: Original, x: Tensor, alpha: float = 1.702, limit: float = 7.0) -> Tensor:
    results: Tensor = vendor.load_torch_npu().npu_clipped_swiglu(x, alpha=alpha, limit=limit)
    return results


def kind_of_counts(ask_vllm_ascend: Original, given: Any) -> int:
    """Without the fused matmul, the int8 SwiGLU takes each expert's own count, and would derive it in two launches."""
    is_unfused = given.quant.quant_type == QuantType.W8A8 and not enable_fusion_gmmswigluquant()
    return _COUNTS if is_unfused else int(ask_vllm_ascend(given))


def widen_biases(prepare_weights: Original, method: Any, layer: Any) -> None:
    prepare_weights(method, layer)
    for bias in (layer.w13_bias, layer.w2_bias) if method.moe.has_bias else ():
        bias.data = bias.data.float()

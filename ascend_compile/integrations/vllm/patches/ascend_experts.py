"""What the lifter expects of vllm-ascend's block of experts, and the launches that we save inside its code."""

from ascend_compile.integrations.vllm.patches.common import LAYERS, Group
from ascend_compile.integrations.vllm.patching import Patch, Wrap

_MOE, _PARTS = "vllm_ascend.ops.fused_moe", ".ascend.expert_parts"
_RUNNER, _ROUTED = f"{_MOE}.fused_moe:AscendMoERunner", f"{_MOE}.routed_experts:AscendRoutedExperts"
_BLOCK = "hidden_states, router_logits, shared_experts_input, input_ids"
_EXTRAS = "prequantized_mx, image_token_mask"
_SUMS = "vllm_ascend.ops.register_custom_ops"

EXPERTS: Group = {
    "The lifter puts the parts of a block of experts in its place, and one all-reduce in the place of two sums.": [
        Patch(f"{LAYERS}.fused_moe.runner.moe_runner:_moe_forward({_BLOCK}, layer_name, hidden_dim_unpadded)"),
        Patch(f"{_RUNNER}._forward_impl(self, {_BLOCK}, {_EXTRAS})"),
        Patch(f"{_RUNNER}._compute_router_logits(self, hidden_states, router_logits)"),
        Patch(
            f"{_ROUTED}.forward_impl(self, hidden_states, router_logits, input_ids, topk_after, mega_gate, {_EXTRAS})"
        ),
        Patch(f"{_ROUTED}._select_experts(self, hidden_states, router_logits, enable_force_load_balance, input_ids)"),
        Patch(
            f"{_MOE}.token_dispatcher:TokenDispatcherWithAllGather.token_combine(self, hidden_states, "
            "combine_metadata, bias)"
        ),
        Patch(f"{_SUMS}:_maybe_all_reduce_shared_expert_impl(shared_output, layer_name)"),
        Patch(f"{_SUMS}:_maybe_all_reduce_tensor_model_parallel_impl(states, layer_name)"),
        Patch(f"{_SUMS}:_tensor_model_parallel_all_reduce_inplace(tensor)"),
    ],
    "It gathers the ranks' results into a list, with a copy for each, even where an all-reduce follows.": [
        Wrap(
            f"{_MOE}.prepare_finalize:PrepareAndFinalizeWithAll2All.finalize(self, hidden_states, reduce_results, "
            "padded_hidden_states_shape)",
            ".ascend.exchange:finalize",
        )
    ],
    "It writes out an activation for which torch_npu has one operator, and casts the experts' biases at each step.": [
        Wrap(
            "vllm_ascend.ops.activation:AscendSwigluOAIAndMul.swiglu_oai_forward(x, alpha, limit)",
            f"{_PARTS}:clipped_swiglu",
        ),
        Wrap(
            f"{_MOE}.routed_experts:AscendUnquantizedFusedMoEMethod.process_weights_after_loading(self, layer)",
            f"{_PARTS}:widen_biases",
        ),
    ],
    "Its dispatch gives running totals of tokens, even to experts that need each one's count.": [
        Wrap(f"{_MOE}.token_dispatcher:_get_expert_token_nums_type(token_dispatch_input)", f"{_PARTS}:kind_of_counts")
    ],
    "Its all-reduce sums a copy, even of a projection's result, which nothing else reads.": [
        Wrap(f"{LAYERS}.linear:tensor_model_parallel_all_reduce(input_)", ".ascend.exchange:sum_a_projection")
    ],
}

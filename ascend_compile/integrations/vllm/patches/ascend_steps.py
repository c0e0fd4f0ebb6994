"""The patches by which a whole step of vllm-ascend's model runner becomes one graph."""

from ascend_compile.integrations.vllm.patches.common import RUNNER, Group
from ascend_compile.integrations.vllm.patching import Patch, Subclass, Wrap

_BASE, _NPU = f"{RUNNER}.model_runner:GPUModelRunner", "vllm_ascend.worker.v2.model_runner:NPUModelRunner"
_STEPS, _BATCH, _DRAFT = ".ascend.steps", f"{RUNNER}.input_batch", f"{RUNNER}.spec_decode"
_HOOKS, _SPECULATOR = f"{_STEPS}.hooks", f"{_DRAFT}.target_dependent_ar.speculator"

STEPS: Group = {
    "The runner captures the model alone, and launches its inputs, logits, sampling and drafts from Python.": [
        Wrap(f"{_BASE}.capture_model(self, profile_only)", f"{_STEPS}.startup:capture_model"),
        Wrap(
            f"{_BASE}.execute_model(self, scheduler_output, intermediate_tensors, dummy_run, skip_attn_for_dummy_run, "
            "is_profile, context_len, valid_dummy_state_slots, randomize_inputs)",
            f"{_HOOKS}:execute_model",
        ),
        Wrap(f"{_NPU}.gather_batch_req_state(self, scheduler_output, dummy_run)", f"{_HOOKS}:note_the_batch"),
        Wrap(
            f"{RUNNER}.model_runner:dispatch_cg_and_sync_dp(cudagraph_manager, num_reqs, num_tokens, "
            "uniform_token_count, *args, **kwargs)",
            f"{_HOOKS}:dispatch",
        ),
        Wrap(
            f"{_NPU}.prepare_inputs(self, scheduler_output, batch_req_state, batch_desc, num_active_loras)",
            f"{_HOOKS}:prepare_inputs",
        ),
        Wrap(f"{_BASE}.sample_tokens(self, grammar_output)", f"{_HOOKS}:sample_tokens"),
    ],
    "It counts no memory for graphs, and ours also hold the logits.": [
        Wrap(
            "vllm_ascend.worker.worker:NPUWorker.determine_available_memory(self)",
            f"{_STEPS}.startup:leave_room_for_graphs",
        )
    ],
    "Its MLA refuses to describe a prompt to a graph, since its own attention could not replay one.": [
        Wrap(
            "vllm_ascend.attention.mla_v1:AscendMLAMetadataBuilder.build_for_cudagraph_capture(self, "
            "common_attn_metadata, **kwargs)",
            f"{_STEPS}.mixed:build_for_a_prompt",
        )
    ],
    "Beyond MC2's capacity its experts wait for the host, which a graph cannot.": [
        Wrap(
            "vllm_ascend.ascend_forward_context:select_moe_comm_method(num_tokens, vllm_config, is_draft_model, "
            "draft_moe_quant_type)",
            f"{_STEPS}.gathering:choose_an_exchange",
        )
    ],
    "Each of these makes copies of its own, to addresses that change.": [
        Subclass(f"{RUNNER}.buffer_utils:UvaBackedTensor", f"{_STEPS}.uploads:Mirrored", adds="fill"),
        Subclass(f"{RUNNER}.buffer_utils:StagedWriteTensor", f"{_STEPS}.uploads:Staged"),
    ],
    "A step's graph calls these with padding requests.": [
        Patch(
            f"{_BATCH}:prepare_prefill_inputs(input_ids, next_prefill_tokens, idx_mapping, query_start_loc, "
            "all_token_ids, prefill_len, num_computed_tokens)"
        ),
        Patch(f"{_BATCH}:prepare_pos_seq_lens(idx_mapping, query_start_loc, num_computed_tokens, pos, seq_lens)"),
        Patch(
            f"{_BATCH}:combine_sampled_and_draft_tokens(input_ids, idx_mapping, last_sampled_tokens, query_start_loc, "
            "seq_lens, prefill_len, draft_tokens, cu_num_logits, num_logits, num_new_sampled_tokens)"
        ),
        Patch(f"{_BATCH}:get_num_sampled_and_rejected(num_sampled, seq_lens, cu_num_logits, idx_mapping, prefill_len)"),
        Patch(
            f"{_BASE}.postprocess_sampled(self, idx_mapping, sampled_tokens, num_sampled, num_rejected, "
            "query_start_loc, draft_tokens)"
        ),
        Patch(
            f"{_DRAFT}.rejection_sampler:gather_draft_sampled(input_ids, positions, logits_indices, "
            "expanded_idx_mapping, expanded_local_pos, prefill_len)"
        ),
        Patch(
            f"{_DRAFT}.rejection_sampler:RejectionSampler._verify(self, logits, draft_logits, draft_sampled, pos, "
            "cu_num_logits, idx_mapping, idx_mapping_np, expanded_idx_mapping, expanded_local_pos, "
            "seq_lens_upper_bound_np)"
        ),
        Patch(
            f"{_SPECULATOR}:prepare_prefill_inputs(last_token_indices, current_draft_step, input_buffers, input_batch, "
            "num_sampled, num_rejected, last_sampled, next_prefill_tokens, max_num_reqs)"
        ),
        Patch(
            f"{_SPECULATOR}:TargetDependentARSpeculator._prepare_decode_inputs(self, input_batch, num_rejected, "
            "num_reqs, skip_attn, batch_desc)"
        ),
    ],
}

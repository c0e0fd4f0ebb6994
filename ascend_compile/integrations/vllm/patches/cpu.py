"""The patches that let vLLM's GPU model runner serve on a CPU."""

from ascend_compile._torch import TRACE_PICKLER
from ascend_compile.integrations.vllm.patches.common import LAYERS, LINEAR, RUNNER, Group
from ascend_compile.integrations.vllm.patching import Add, Replace, StandIn, Subclass, Wrap

_CPU, _OURS, _INTERPRETER = ".cpu_platform", ".cpu_platform.stand_ins", "triton.runtime.interpreter"
_BACKEND, _EXPERTS = "vllm.v1.attention.backend", f"{_CPU}.experts"
_INT8_MOE = f"{LAYERS}.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w8a8_int8"
_SHARED = "shared_experts shared_experts_input"

CPU: Group = {
    "vLLM calls these at shutdown, and they raise without an accelerator.": [
        Replace("torch.accelerator:empty_cache(...)", lambda: None),
        Replace("torch.accelerator:empty_host_cache(...)", lambda: None),
    ],
}
RENAMED: Group = {
    "vLLM 0.36 has renamed it.": [Add(f"{LINEAR}:Int8LinearKernel", f"{LINEAR}:Int8ScaledMMLinearKernel", "<0.36")],
}
CPU_WORKER: Group = {
    "The runner captures with CUDA's names, and offers platforms no way in.": [
        Replace("torch.cuda:CUDAGraph", f"{_OURS}:CudaGraph"),
        Replace("torch.cuda:graph(...)", f"{_OURS}:capturing"),
        Replace(f"{RUNNER}.cudagraph_utils:graph_capture(device, stream)", f"{_OURS}:without_a_stream"),
    ],
    "These need vLLM's compiled extension, or one of its GPU kernels.": [
        # A piecewise graph's outputs keep their own memory instead.
        Replace("vllm.utils.torch_utils:weak_ref_tensor(tensor)", lambda tensor: tensor),
        Replace(
            "vllm._custom_ops:topk_softmax(topk_weights, topk_ids, token_expert_indices, gating_output, renormalize, "
            "e_score_correction_bias, is_padding)",
            f"{_EXPERTS}:topk_softmax",
        ),
        Replace(
            "vllm._custom_ops:topk_sigmoid(topk_weights, topk_ids, token_expert_indices, gating_output, renormalize, "
            "e_score_correction_bias, routed_scaling_factor, is_padding)",
            f"{_EXPERTS}:topk_sigmoid",
        ),
        Subclass(f"{_INT8_MOE}:CompressedTensorsW8A8Int8MoEMethod", f"{_EXPERTS}:Int8Experts", ignores=_SHARED),
        Replace(f"{_INT8_MOE}:CompressedTensorsW8A8Int8MoEMethod", f"{_EXPERTS}:Int8Experts"),
        Subclass(f"{LAYERS}.fused_moe:UnquantizedFusedMoEMethod", f"{_EXPERTS}:Experts", ignores=_SHARED),
        Subclass(f"{LINEAR}:Int8LinearKernel", f"{_CPU}.layer_kernels:Int8Linear"),
        Subclass(f"{LINEAR}:MPLinearKernel", f"{_CPU}.weight_only:WeightOnlyLinear"),
        Subclass(
            "vllm.lora.punica_wrapper.punica_base:PunicaWrapperBase",
            f"{_CPU}.lora:Adapters",
            ignores="buffer bias_stacked module_enabled",
        ),
    ],
    "GPTQ and AWQ ask for a GPU's kernel before they look in the registry of kernels.": [
        Replace(
            f"{LAYERS}.quantization.auto_awq:verify_marlin_supported(quant_type, group_size, has_zp)", lambda **_: None
        ),
        Replace(
            f"{LAYERS}.quantization.auto_gptq:verify_marlin_supported(quant_type, group_size, has_zp)",
            lambda **_: None,
        ),
        Replace(
            f"{LAYERS}.quantization.auto_awq:AutoAWQLinearMethod",
            f"{LAYERS}.quantization.auto_awq:AutoAWQMarlinLinearMethod",
        ),
    ],
    "These count each rank's tokens in tensors that are on the host even beside a GPU. A graph may freeze them.": [
        Wrap(
            "vllm.forward_context:DPMetadata.make(parallel_config, num_tokens, num_tokens_across_dp_cpu)",
            f"{_OURS}:uncaptured",
        ),
        Wrap(
            "vllm.forward_context:_compute_sp_num_tokens(num_tokens_across_dp_cpu, sequence_parallel_size, pcp_size, "
            "use_ep)",
            f"{_OURS}:uncaptured",
        ),
    ],
    "Except on its own CPU and TPU platforms, vLLM hides the router and all experts from the compiler.": [
        Wrap(f"{LAYERS}.fused_moe.runner.moe_runner:MoERunner._select_forward(self)", f"{_EXPERTS}:select_forward")
    ],
    "vLLM gets MLA's up-projection by running it on an identity matrix, which a static scale rounds.": [
        Wrap(
            f"{LAYERS}.attention.mla_attention:get_and_maybe_dequant_weights(layer, out_dtype)", f"{_OURS}:dequantised"
        )
    ],
    "Its merge of the ranks' attention is a Triton kernel that the interpreter cannot launch.": [
        Wrap(
            f"{LAYERS}.attention.mla_attention:MLADCPManager.__init__(self, vllm_config, device, num_heads, "
            "query_head_dim, output_head_dim, query_dtype, output_dtype, padded_num_heads, is_lse_base_on_e, use_pcp)",
            f"{_OURS}:with_our_merge",
        )
    ],
    "vLLM makes a request of each chunk, on the host, and so captures nothing. Our kernel knows of chunks.": [
        Replace(
            f"{LAYERS}.attention.chunked_local_attention:create_chunked_local_attention_backend("
            "underlying_attn_backend, attention_chunk_size)",
            lambda backend, _: backend,
        )
    ],
    "With ngram speculation it captures no step without drafts.": [
        Wrap(
            "vllm.config.vllm:VllmConfig.get_decode_cudagraph_query_lens(self, decode_query_len)",
            f"{_CPU}.ngram:also_without_drafts",
        )
    ],
    "It stores Dynamo's trace of its own models, and not of those that it takes from transformers.": [
        Wrap(
            "vllm.compilation.wrapper:TorchCompileWithNoGuardsWrapper.__init__(self, compile_prefix, is_encoder)",
            f"{_CPU}.stored_traces:allow",
        ),
        Wrap(
            f"{TRACE_PICKLER}.reducer_override(...)",
            f"{_CPU}.stored_traces:through_decorators",
        ),
    ],
    "It leaves torch one thread, as suits a GPU.": [
        Replace("vllm.v1.worker.gpu_worker:set_torch_threads_for_runtime()", lambda: None)
    ],
    "Triton's interpreter rejects its own masks, misses library functions, and writes behind a capture's back.": [
        Wrap(f"{_INTERPRETER}:InterpreterBuilder.create_masked_load(...)", f"{_OURS}:load"),
        Wrap(f"{_INTERPRETER}:InterpreterBuilder.create_masked_store(...)", f"{_OURS}:store"),
        Replace("triton.runtime:JITFunction.__call__(...)", f"{_OURS}:interpret"),
        Wrap(f"{_INTERPRETER}:InterpretedFunction.run(...)", f"{_OURS}:launch"),
    ],
    "vLLM has no platform and no attention for a CPU without its compiled extension.": [
        Subclass(
            "vllm.platforms.interface:Platform",
            f"{_CPU}.platform:CpuPlatform",
            ignores="mla_selector_config seed device",
            adds="graph_pool_handle",
        ),
        Subclass(
            f"{_BACKEND}:AttentionBackend", f"{_CPU}.mla:SparseMlaBackend", ignores="attn_type head_size head_size_v"
        ),
        Subclass(f"{_BACKEND}:AttentionMetadataBuilder", f"{_CPU}.mla:MlaBuilder"),
        Subclass(f"{_BACKEND}:AttentionImpl", f"{_CPU}.attention:Impl", adds="do_kv_cache_update scalars"),
        Subclass(
            f"{_BACKEND}:MLAAttentionImpl",
            f"{_CPU}.mla:MlaImpl",
            ignores="num_kv_heads alibi_slopes kv_cache_dtype logits_soft_cap attn_type kv_sharing_target_layer_name "
            "q_lora_rank qk_nope_head_dim qk_rope_head_dim qk_head_dim v_head_dim indexer q_pad_num_heads k_scale "
            "output_scale skip_scale",
            adds="split_cache scalars record_logical_topk_ready",
        ),
        Subclass("vllm.v1.worker.gpu_worker:Worker", f"{_CPU}.worker:CpuWorker", adds="ascend_report"),
    ],
}
RECURRENT: Group = {
    "vLLM's gated delta network needs GPU kernels.": [
        Subclass(
            f"{LAYERS}.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention", f"{_CPU}.recurrent:GatedDeltaNet"
        ),
        Subclass(
            "vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadataBuilder",
            f"{_CPU}.recurrent:RecurrentBuilder",
            ignores="vllm_config kv_cache_spec",
        ),
    ]
}
SPARSE: Group = {
    "vLLM 0.36 refuses graphs of sparse attention under prefill context parallelism, which ours can replay.": [
        Replace(f"{LAYERS}.attention:MLAAttention.supports_sparse_pcp_cudagraph", True, ">=0.36")
    ],
    "vLLM's indexer works in float8, and needs GPU kernels.": [
        Subclass("vllm.model_executor.models.deepseek_v2:Indexer", f"{_CPU}.sparse:Indexer"),
        Replace("vllm.model_executor.models.deepseek_v2:Indexer", f"{_CPU}.sparse:Indexer"),
        Replace(
            "vllm.model_executor.models.deepseek_v2:DeepseekV32IndexerCache(head_dim, dtype, prefix, cache_config)",
            f"{_CPU}.sparse:IndexerCache",
        ),
    ],
}
RAY: Group = {
    "vLLM's Ray executor takes a worker's device for an accelerator, with a number and a resource of its own.": [
        Replace("vllm.v1.executor.ray_executor_v2:RayWorkerProc", f"{_CPU}.ray_actor:CpuActor"),
        Replace(
            "vllm.v1.executor.ray_executor_v2:RayExecutorV2._get_actor_resource_kwargs()",
            staticmethod(lambda: {"num_gpus": 0}),
        ),
    ]
}

_BATCH, _SAMPLE, _DRAFT = f"{RUNNER}.input_batch", f"{RUNNER}.sample", f"{RUNNER}.spec_decode"
_EAGLE, _VERIFY = f"{_DRAFT}.target_dependent_ar.speculator", f"{_DRAFT}.rejection_sampler_utils:rejection_sample"
_REJECTED = f"{_BATCH}:_get_num_sampled_and_rejected_kernel"
_TOP_K = "vllm.v1.sample.ops.topk_topp_sampler:apply_top_k_top_p"
_batch, _sample, _draft = (f"{_CPU}.{each}_kernels:" for each in ("batch", "sampling", "draft"))
_verify, _UNREAD = f"{_CPU}.verification:rejection_sample", "expanded_local_pos skip_masked_vocab_blocks"
_WATERMARK = "contexts watermarking watermarking_skip_mask watermark_key"

KERNELS: Group = {
    "The runner launches these at each step. Interpreted, they take several times as long as the model.": [
        StandIn(f"{RUNNER}.buffer_utils:_apply_write_kernel", _batch + "apply_writes", ignores="multi_group"),
        StandIn(f"{_BATCH}:_prepare_prefill_inputs_kernel", _batch + "gather_prompt_tokens"),
        StandIn(f"{_BATCH}:_prepare_pos_seq_lens_kernel", _batch + "number_positions", ignores="max_num_reqs"),
        StandIn(f"{_BATCH}:_combine_sampled_and_draft_tokens_kernel", _batch + "place_sampled_and_draft_tokens"),
        StandIn(_REJECTED, _batch + "count_rejected", ">=0.36"),
        StandIn(_REJECTED, _batch + "count_rejected", "<0.36", lacks={"is_single_token": False}),
        StandIn(f"{_BATCH}:_post_update_kernel", _batch + "book_step", ignores="num_draft_tokens"),
        StandIn(f"{_BATCH}:_post_update_num_computed_tokens_kernel", _batch + "book_computed_tokens"),
        StandIn(f"{_BATCH}:_expand_idx_mapping_kernel", _batch + "states_by_logit"),
        StandIn(f"{RUNNER}.block_table:_gather_block_tables_kernel", _batch + "gather_block_tables"),
        StandIn(
            f"{RUNNER}.block_table:_compute_slot_mappings_kernel", _batch + "compute_slots", ignores="max_num_tokens"
        ),
        StandIn("vllm.v1.worker.utils:_zero_kv_blocks_kernel", _batch + "zero_blocks"),
    ],
    "The sampler's kernels read the whole vocabulary at each step.": [
        StandIn(f"{_SAMPLE}.gumbel:_temperature_kernel", _sample + "apply_temperature", ignores="vocab_size"),
        StandIn(f"{_SAMPLE}.gumbel:gumbel_sample", _sample + "gumbel_sample"),
        StandIn(_TOP_K, _sample + "apply_top_k_top_p", ">=0.36"),
        StandIn(_TOP_K, _sample + "apply_top_k_top_p", "<0.36", ignores="has_topp_only_rows"),
        StandIn(f"{_SAMPLE}.min_p:_min_p_kernel", _sample + "apply_min_p", ignores="vocab_size"),
        StandIn(f"{_SAMPLE}.logit_bias:_bias_kernel", _sample + "apply_bias", ignores="vocab_size"),
        StandIn(f"{_SAMPLE}.penalties:_bincount_kernel", _sample + "count_tokens"),
        StandIn(f"{_SAMPLE}.penalties:_penalties_kernel", _sample + "apply_penalties", ignores="vocab_size"),
        StandIn(
            f"{RUNNER}.structured_outputs:_apply_grammar_bitmask_kernel",
            _sample + "apply_grammar",
            ignores="vocab_size",
        ),
        StandIn(f"{_SAMPLE}.logprob:_topk_log_softmax_kernel", _sample + "gather_logprobs", ignores="topk vocab_size"),
        StandIn(f"{_SAMPLE}.logprob:_ranks_kernel", _sample + "rank_tokens", ignores="vocab_size"),
        StandIn(f"{_SAMPLE}.prompt_logprob:_prompt_logprobs_token_ids_kernel", _sample + "gather_next_prompt_tokens"),
        StandIn(f"{RUNNER}.metrics.logits:_num_nans_kernel", _sample + "count_nans", ignores="vocab_size"),
    ],
    "With speculation, these run at each step too.": [
        StandIn(_VERIFY, _verify, ">=0.36", _UNREAD, _WATERMARK),
        StandIn(_VERIFY, _verify, "<0.36", _UNREAD, _WATERMARK, {"draft_temperature": None}),
        StandIn(f"{_DRAFT}.ngram.speculator:_ngram_scan_kernel", _draft + "find_ngrams"),
        StandIn(
            f"{_DRAFT}.ngram.speculator:_ngram_finalize_kernel", _draft + "copy_what_followed", ignores="n_blocks k"
        ),
        StandIn(f"{_DRAFT}.rejection_sampler:_gather_draft_sampled_kernel", _draft + "gather_drafts"),
        StandIn(f"{_DRAFT}.rejection_sampler:_flatten_sampled_kernel", _draft + "flatten_sampled"),
        StandIn(f"{_EAGLE}:_prepare_prefill_inputs_kernel", _draft + "shift_the_targets_inputs"),
        StandIn(f"{_EAGLE}:_prepare_decode_inputs_kernel", _draft + "start_drafting"),
        StandIn(f"{_EAGLE}:_update_draft_inputs_kernel", _draft + "feed_a_draft_back"),
        StandIn(
            f"{_DRAFT}.standalone_ar.speculator:_prepare_prefill_inputs_kernel", _draft + "append_the_sampled_token"
        ),
        StandIn(f"{RUNNER}.model_states.mamba_hybrid:_scatter_num_accepted_kernel", _draft + "note_accepted_counts"),
        StandIn(f"{RUNNER}.model_states.mamba_hybrid:_fill_num_accepted_kernel", _draft + "note_accepted_count"),
    ],
}

"""The patches that put our compiler into vllm-ascend."""

from ascend_compile.integrations.vllm.patches.common import LAYERS, LOAD, PLATFORM, RUNNER, Group
from ascend_compile.integrations.vllm.patching import Add, Patch, Wrap

_ATTENTION, _WORKER = "vllm_ascend.attention", "vllm_ascend.worker.worker:NPUWorker"
_IMPL = f"{_ATTENTION}.attention_v1:AscendAttentionBackendImpl"
_W8A8 = "vllm_ascend.quantization.methods.w8a8.w8a8_static:AscendW8A8LinearMethod"
_CACHES, _KEEP = "vllm_ascend.worker.v2.attn_utils", ".ascend.metadata:build_and_keep"

ASCEND: Group = {
    # vllm-ascend plans to drop the first two with its compile path. vLLM then calls those of the base class.
    "vllm-ascend offers no way to choose a compiler, and turns compiling off where it captures nothing.": [
        Wrap(f"{PLATFORM}.get_compile_backend()", ".ascend.takeover:compiler"),
        Wrap(f"{PLATFORM}.get_pass_manager_cls()", ".ascend.takeover:pass_manager"),
        Wrap(f"{PLATFORM}.check_and_update_config(vllm_config)", ".ascend.takeover:keep_compiling"),
    ],
    "A worker is patched only if it serves our backend.": [Wrap(LOAD, ".ascend.takeover:prepare_worker")],
}
ASCEND_WORKER: Group = {
    "Its attention ignores a softcap, and its causal window may see one key too many.": [
        Wrap(
            f"{_IMPL}.__init__(self, num_heads, head_size, scale, num_kv_heads, alibi_slopes, sliding_window, "
            "kv_cache_dtype, logits_soft_cap, attn_type, kv_sharing_target_layer_name, sinks, **kwargs)",
            ".ascend.corrections:keep_settings",
        ),
        Wrap(
            f"{_IMPL}.forward_impl(self, query, key, value, kv_cache, attn_metadata, output)",
            ".ascend.corrections:attend",
        ),
    ],
    "A symmetric checkpoint has no zero point, and it would take whatever that memory holds for one.": [
        Wrap(f"{_W8A8}.get_pertensor_param(self, params_dtype, **kwargs)", ".ascend.corrections:zeroed"),
        Wrap(f"{_W8A8}.get_perchannel_param(self, output_size, params_dtype)", ".ascend.corrections:zeroed"),
    ],
    "Its kernels for multimodal RoPE copy the query and the key.": [
        Wrap(
            f"{LAYERS}.rotary_embedding:MRotaryEmbedding.__init__(self, head_size, rotary_dim, "
            "max_position_embeddings, base, is_neox_style, dtype, mrope_section, mrope_interleaved, positions_factor, "
            "scaling_factor, beta_fast, beta_slow, mscale, mscale_all_dim, attention_factor, truncate)",
            ".ascend.multimodal_rope:keep_axes",
        ),
        Wrap(
            "vllm_ascend.ops.rotary_embedding:AscendMRotaryEmbedding.forward_oot(self, positions, query, key)",
            ".ascend.multimodal_rope:rotate",
        ),
    ],
    "Its metadata keeps the host's lengths, and our graphs read the device's.": [
        Wrap(
            f"{_ATTENTION}.attention_v1:AscendAttentionMetadataBuilder.build(self, common_prefix_len, "
            "common_attn_metadata, fast_build)",
            _KEEP,
        ),
        Wrap(
            f"{_ATTENTION}.mla_v1:AscendMLAMetadataBuilder.build(self, common_prefix_len, common_attn_metadata, "
            "fast_build)",
            _KEEP,
        ),
        Wrap(
            f"{_ATTENTION}.sfa_v1:AscendSFAMetadataBuilder.build(self, common_prefix_len, common_attn_metadata, "
            "fast_build, **kwargs)",
            _KEEP,
        ),
    ],
    "vLLM cuts attention out of the graph, also for the steps that it captures whole.": [
        Wrap(
            "vllm.compilation.backends:VllmBackend.__call__(self, graph, example_inputs)",
            ".ascend.whole_graph:compile_both",
        )
    ],
    "Every rank measures its memory before its first step, and warms up before its first step with attention.": [
        Wrap(f"{_WORKER}.determine_available_memory(self)", ".ascend.startup_check:check_and_measure"),
        Wrap(f"{_WORKER}.compile_or_warm_up_model(self)", ".ascend.startup_check:check_and_warm_up"),
    ],
    "It captures, replays and updates the graphs. A replay runs none of our Python, and `stats()` counts each.": [
        Wrap(
            f"{RUNNER}.cudagraph_utils:CudaGraphManager.capture(self, create_forward_fn, progress_bar_desc, stream)",
            ".ascend.graphs:capture",
        ),
        Wrap("vllm_ascend.compilation.updatable_graph:UpdatableGraph.capture_end(self)", ".ascend.graphs:end_capture"),
        Wrap("torch:npu.NPUGraph.replay(self)", ".ascend.graphs:replay"),
        Wrap("torch:npu.graph_task_update_begin(...)", ".ascend.graphs:count_an_update"),
    ],
    "By default its compiler builds the static kernels, and ours takes its place.": [
        Wrap(
            "vllm_ascend.worker.v2.aclgraph_utils:AscendGraphManagerMixin._warmup_for_capture(self, forward_fn)",
            ".ascend.graphs:warm_up",
        )
    ],
    "Weights that are already in the kernels' format are copied in without the model's `load_weights`.": [
        Wrap(
            f"{RUNNER}.model_runner:GPUModelRunner.reload_weights(self, weights_iterator, weights_path, "
            "is_checkpoint_format)",
            ".hooks:note_a_reload",
        )
    ],
    "The lifter puts its parts in its place.": [
        Patch("vllm_ascend.ops.mla:mla_forward(hidden_states, output, layer_name)")
    ],
    "`collective_rpc` calls a worker's method by its name.": [Add(f"{_WORKER}.ascend_report", ".engine:ascend_report")],
}
GE: Group = {
    "By default keys and values share one allocation, block by block. GE would copy such views at each step.": [
        Wrap(
            f"{_CACHES}:requires_contiguous_pa_kv_cache(layer, vllm_config, spec)",
            ".ascend.ge_steps:requires_contiguous",
        ),
        Wrap(
            f"{_CACHES}:supports_strided_mla_cache(vllm_config, attn_module, kv_cache_spec)",
            ".ascend.ge_steps:supports_strided",
        ),
        Wrap(
            f"{_ATTENTION}.mla_v1:supports_strided_mla_cache(vllm_config, attn_module, kv_cache_spec)",
            ".ascend.ge_steps:supports_strided",
        ),
    ]
}

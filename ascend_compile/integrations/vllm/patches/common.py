"""The patches that every platform needs."""

from collections.abc import Mapping, Sequence

from ascend_compile.integrations.vllm.patching import Patch, Wrap

Group = Mapping[str, Sequence[Patch]]
"""Rows that are installed at the same moment."""

PLATFORM = "vllm.platforms:current_platform.__class__"
RUNNER, LAYERS, LINEAR = "vllm.v1.worker.gpu", "vllm.model_executor.layers", "vllm.model_executor.kernels.linear"
LOAD = (
    "vllm.model_executor.model_loader.base_loader:BaseModelLoader.load_model(self, vllm_config, model_config, prefix)"
)
_METRICS = "vllm.entrypoints.serve.instrumentator.metrics"

ANY_OTHER_PLATFORM: Group = {
    "vLLM ignores the backend's name and asks the platform, which would silently run another compiler.": [
        Wrap(f"{PLATFORM}.apply_config_platform_defaults(vllm_config)", ".hooks:apply_defaults")
    ]
}
LOADING: Group = {"vLLM tells a compiler only of the graphs that it traces itself.": [Wrap(LOAD, ".hooks:load_model")]}
_ATTEND = (
    f"{LAYERS}.attention.attention:unified_attention_with_output("
    "query, key, value, output, layer_name, output_scale, output_block_scale, kv_cache_dummy_dep"
)
LIFTED: Group = {
    "The lifter puts our ops in place of these.": [
        Patch(f"{_ATTEND}, unquantized_query)", versions=">=0.36"),
        Patch(f"{_ATTEND})", versions="<0.36"),
        Patch(
            f"{LAYERS}.attention.mla_attention:unified_mla_attention_with_output(q, kv_c_normed, k_pe, output, "
            "layer_name, output_scale, output_block_scale, kv_cache_dummy_dep, quant_group_size, quant_scale_ue8m0, "
            "quant_col_major, quant_tma_aligned, q_dcp_replicated, mqa_q_prepared)"
        ),
        Patch("vllm.distributed.parallel_state:all_reduce(tensor, group_name)"),
        Patch("vllm.distributed.parallel_state:reduce_scatter(tensor, dim, world_size, group_name)"),
    ]
}
SERVER: Group = {
    "The server has no way to add a metric.": [
        Wrap(f"{_METRICS}:get_prometheus_registry()", ".metrics:registry_with_counters"),
        Wrap(f"{_METRICS}:attach_router(app)", ".metrics:attach_and_refresh"),
    ]
}

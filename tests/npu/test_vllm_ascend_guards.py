"""Our hooks into vllm-ascend: which configurations they act on, and that each fails closed after an upstream rename."""

import os
from unittest import mock

import pytest

from ascend_compile.errors import AscendCompileError
from tests.npu.engines import engine, generate, in_a_process, model_of
from tests.vllm.model_inspection import inspecting_models_in_a_fork

DENSE_NAMES = ("alibi_slopes", "use_bnsd_kv_cache", "enable_c8_quant", "use_pcp", "scale", "sliding_window", "sinks")
MLA_NAMES = (
    *("fa_quant_layer", "enable_kv_nz", "enable_mlapo", "use_flashmla", "use_pcp", "use_dcp"),
    *("use_output_gate", "use_mla_rope", "scale", "sliding_window"),
)


def configure(folder, backend="ascend", **options):
    from vllm.engine.arg_utils import EngineArgs

    compilation = {"backend": backend, "inductor_compile_config": {"ascend": options}}
    with inspecting_models_in_a_fork():
        return EngineArgs(str(folder), compilation_config=compilation, skip_tokenizer_init=True).create_engine_config()


def compiler_for(config):
    from vllm.compilation.backends import make_compiler
    from vllm.config import set_current_vllm_config

    with set_current_vllm_config(config):
        return type(make_compiler(config.compilation_config, use_aot_compile=False)).__module__


@in_a_process
def test_what_each_configuration_selects(tmp_path):
    from ascend_compile.integrations.vllm import config, versions

    os.chdir(tmp_path)
    model_of("qwen3").save_pretrained(tmp_path)
    ours = configure(tmp_path)
    assert compiler_for(ours) == "ascend_compile.integrations.vllm.ascend.adapter"
    assert ours.compilation_config.cudagraph_mode.name == "FULL_AND_PIECEWISE"
    assert ours.parallel_config.worker_cls.startswith("vllm_ascend.")
    assert compiler_for(configure(tmp_path, backend="")) == "vllm_ascend.compilation.compiler_interface"
    assert not compiler_for(configure(tmp_path, backend="eager")).startswith("ascend_compile")

    compilation = configure(tmp_path, graph_mode="ge").compilation_config
    assert (compilation.mode.name, compilation.cudagraph_mode.name) == ("VLLM_COMPILE", "FULL_DECODE_ONLY")

    versions.version = lambda package: "0.36.0" if package == "vllm-ascend" else "0.35.0"
    config.logger = mock.Mock()
    configure(tmp_path)
    assert "tested with vllm-ascend 0.35.0rc1, and this is 0.36.0" in config.logger.warning.call_args.args[0]


def renamed(owner, name):
    """Takes the attribute from the object, or from the class that gives it. The result can undo that."""
    holders = owner.__mro__ if isinstance(owner, type) else (owner, *type(owner).__mro__)
    patch = pytest.MonkeyPatch()
    # A base class often has a default of the same name, which must not be patched in its place.
    patch.delattr(next(each for each in holders if name in vars(each)), name)
    return patch


def assert_each_read_fails_closed(llm, names):
    from ascend_compile.integrations.vllm.ascend.layers import attention_layers

    layer = attention_layers(llm.llm_engine.vllm_config)[0]
    assert layer.lasting_refusal() is None
    for name in names:
        patch = renamed(layer.module.impl, name)
        assert f"has no attribute {name!r}" in layer.lasting_refusal()
        patch.undo()
    with mock.patch.object(layer.module.impl, "use_pcp", True):
        assert layer.lasting_refusal() == "it is context-parallel"


@in_a_process
def test_after_a_rename_a_layer_keeps_the_platform_s_attention_and_a_patch_raises(tmp_path):
    import torch
    from vllm.compilation.backends import VllmBackend
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    from ascend_compile.integrations.vllm.ascend import metadata, patches

    steps, keep = [], metadata.DeviceMetadata.of
    metadata.DeviceMetadata.of = lambda common: steps.append(common) or keep(common)
    with engine(model_of("qwen3"), tmp_path, enforce_eager=True) as llm:
        generate(llm, [[(3, 1)]])
        assert_each_read_fails_closed(llm, (*DENSE_NAMES, "ascend_compile_softcap"))

    for name in ("seq_lens", "block_table_tensor", "query_start_loc", "query_start_loc_cpu", "num_reqs"):
        patch = renamed(steps[-1], name)
        with pytest.raises(AscendCompileError, match=f"has no attribute {name!r}"):
            keep(steps[-1])
        patch.undo()

    from vllm_ascend.attention import attention_v1, mla_v1
    from vllm_ascend.compilation.updatable_graph import UpdatableGraph
    from vllm_ascend.platform import NPUPlatform
    from vllm_ascend.worker.v2 import attn_utils
    from vllm_ascend.worker.worker import NPUWorker

    for owner, name, apply in (
        (NPUPlatform, "check_and_update_config", lambda: patches.take_over_compiling(NPUPlatform)),
        (attention_v1.AscendAttentionMetadataBuilder, "build", patches._keep_device_metadata),
        (mla_v1.AscendMLAMetadataBuilder, "build", patches._keep_device_metadata),
        (attention_v1.AscendAttentionBackendImpl, "forward_impl", patches._correct_causal_windows),
        (VllmBackend, "__call__", patches._compile_whole_graphs_too),
        (NPUWorker, "compile_or_warm_up_model", patches._check_routes_at_start_up),
        (UpdatableGraph, "capture_end", patches._count_what_it_captures),
        (torch.npu, "graph_task_update_begin", patches._count_what_it_captures),
        (GPUModelRunner, "reload_weights", patches._patch_worker.__wrapped__),
        (attn_utils, "requires_contiguous_pa_kv_cache", patches._allocate_contiguous_caches_for_ge),
        (mla_v1, "supports_strided_mla_cache", patches._allocate_contiguous_caches_for_ge),
    ):
        patch = renamed(owner, name)
        with pytest.raises(AscendCompileError, match=f"has no attribute {name!r}"):
            apply()
        patch.undo()
    attention_v1.AscendAttentionBackendImpl.__init__ = lambda self, softcap: None
    with pytest.raises(AscendCompileError, match="logits_soft_cap"):
        patches._keep_softcaps()


@in_a_process
def test_after_a_rename_an_mla_layer_keeps_the_platform_s_attention(tmp_path):
    with engine(model_of("deepseek_v3"), tmp_path, enforce_eager=True) as llm:
        assert_each_read_fails_closed(llm, MLA_NAMES)

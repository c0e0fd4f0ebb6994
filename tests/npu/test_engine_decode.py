"""Decode in the real vllm-ascend engine, judged by transformers, with host updates counted by the card."""

import dataclasses
from unittest import mock

import pytest
import torch

from ascend_compile import emulator
from tests.models import tiny_qwen2_vl
from tests.npu.engines import (
    TOLERANCE,
    assert_decodes_with_no_host_update,
    engine,
    generate,
    in_a_process,
    launches_of_a_layer,
    mla_block,
    model_of,
    worst_error,
)
from tests.vllm.engines import metric

LOCAL_THEN_GLOBAL = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}


def reload_other_weights(llm, model):
    for name, weight in model.named_parameters():
        if "proj" in name or "norm" in name:
            weight.copy_(weight.roll(1, 0))
    weights = [(name, weight.bfloat16()) for name, weight in model.named_parameters()]
    llm.collective_rpc(lambda worker: worker.reload_weights(weights_iterator=iter(weights)))
    llm.reset_prefix_cache()


@in_a_process
def test_qwen3_with_vllm_ascend_s_own_cache_through_chunks_prefix_hits_and_a_reload(tmp_path):
    with engine(model := model_of("qwen3"), tmp_path) as llm:
        layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
        assert not any(cache.is_contiguous() for layer in layers for cache in layer.kv_cache)
        report, seen = assert_decodes_with_no_host_update(llm, model)
        assert seen["triton::attend_tiles"] == 2 * seen["replay"]
        assert report["fused"]["attention_kv_write"] == 2 and report["fused"]["qk_norm_rope"] == 4
        assert report["refused"] == [] and metric(llm, "prefix_cache_hits") >= 256
        assert len([name for name in launches_of_a_layer(llm) if name != "triton::merge_splits"]) == 8

        reload_other_weights(llm, model)
        assert_decodes_with_no_host_update(llm, model, rounds=[[(9, 6), (130, 6)]])


@pytest.mark.sweep
@in_a_process
def test_stock_vllm_ascend_updates_each_layer_at_each_step(tmp_path):
    with engine(model := model_of("qwen3"), tmp_path, compilation_config={}) as llm, emulator.recording() as events:
        assert worst_error(generate(llm, [[(9, 6), (130, 6)]]), model) < TOLERANCE
    assert [event.kind for event in events].count("host_update") == 2 * 5


@in_a_process
def test_qwen3_moe_in_full_graphs(tmp_path):
    compilation = {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [1, 2, 4, 8, 32, 64]}
    with engine(model := model_of("qwen3_moe"), tmp_path, compilation=compilation) as llm:
        assert_decodes_with_no_host_update(llm, model)


@in_a_process
def test_deepseek_v3_with_vllm_ascend_s_own_latent_cache(tmp_path):
    with engine(model := model_of("deepseek_v3"), tmp_path) as llm:
        rounds = [[(9, 7), (1, 5), (124, 7)]]
        report, seen = assert_decodes_with_no_host_update(llm, model, "triton_mla", rounds=rounds)
        assert report["fused"]["mla_prolog"] == 2 and seen["npu::npu_mla_prolog_v3"] == seen["triton::attend_tiles"]
        assert len(mla_block(launches_of_a_layer(llm))) <= 5


@pytest.mark.sweep
@in_a_process
def test_multimodal_rope_joins_the_kv_write(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16, 24, 24]}
    model = tiny_qwen2_vl(
        hidden_size=256, num_attention_heads=2, head_dim=128, initializer_range=0.04, rope_parameters=rope
    )[0]
    with engine(model.bfloat16(), tmp_path, language_model_only=True, max_model_len=512) as llm:
        report, _ = assert_decodes_with_no_host_update(llm, model, rounds=[[(9, 7), (30, 7)]])
        assert report["fused"]["rope_kv_write"] == 2
        assert len([name for name in launches_of_a_layer(llm) if name != "triton::merge_splits"]) == 8
        with emulator.recording() as events:
            generate(llm, [[(170, 1)]])
        assert [event.name for event in events].count("triton::rope_and_cache") == 2 * 2, "in each layer of two chunks"
        assert_multimodal_rope_is_vllm_s(llm.llm_engine.vllm_config)


def assert_multimodal_rope_is_vllm_s(config):
    """A text's three positions are equal, and an image's are not."""
    from vllm.config import set_current_vllm_config
    from vllm_ascend.ops.rotary_embedding import AscendMRotaryEmbedding

    from ascend_compile.integrations.vllm.ascend.multimodal_rope import rotate

    for interleaved in (False, True):
        with set_current_vllm_config(config):
            layer = AscendMRotaryEmbedding(128, 128, 64, 1e2, True, torch.float32, [24, 20, 20], interleaved).npu()
        operands = torch.randint(64, (3, 5)).npu(), torch.randn(5, 256).npu(), torch.randn(5, 128).npu()
        with mock.patch.object(torch.compiler, "is_compiling", lambda: True):
            torch.testing.assert_close(rotate(None, layer, *operands), layer.forward_native(*operands))


@in_a_process
def test_llama_through_preemption_and_the_control_with_frozen_lengths(tmp_path):
    from ascend_compile.integrations.vllm.ascend.metadata import DeviceMetadata

    # vLLM wants room for one request of the longest length. The test then takes all but four of the blocks.
    with engine(model := model_of("llama"), tmp_path, num_gpu_blocks_override=260) as llm:
        blocks = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager.block_pool
        blocks.get_new_blocks(blocks.get_num_free_blocks() - 4)
        assert_decodes_with_no_host_update(llm, model, rounds=[[(122, 12), (123, 12), (124, 12), (125, 12)]])
        assert metric(llm, "num_preemptions") > 0
        assert len([name for name in launches_of_a_layer(llm) if name != "triton::merge_splits"]) == 8

        of_step, frozen = DeviceMetadata.of, {}

        def with_frozen_lengths(common):
            step = of_step(common)
            return dataclasses.replace(step, lengths=frozen.setdefault(len(step.lengths), step.lengths.clone()))

        DeviceMetadata.of = with_frozen_lengths
        llm.collective_rpc(capture_again)
        assert worst_error(generate(llm, [[(30, 6), (9, 6)]]), model) > 3 * TOLERANCE


def capture_again(worker):
    manager = worker.model_runner.cudagraph_manager
    # The graphs' memory pool would end with the last of them.
    worker.earlier_graphs = dict(manager.graphs)
    manager.release_graphs()
    worker.model_runner.capture_model()


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("gemma2", "FULL_DECODE_ONLY"),
        pytest.param("gemma3_text", "FULL_AND_PIECEWISE", marks=pytest.mark.sweep),
        pytest.param("gemma2", "FULL_AND_PIECEWISE", marks=pytest.mark.sweep),
        pytest.param("gemma3_text", "FULL_DECODE_ONLY", marks=pytest.mark.sweep),
    ],
)
@in_a_process
def test_gemma(tmp_path, family, mode):
    model = model_of(family, head_dim=256, query_pre_attn_scalar=64, attention="eager", **LOCAL_THEN_GLOBAL)
    with engine(model, tmp_path, compilation={"cudagraph_mode": mode}) as llm:
        report, seen = assert_decodes_with_no_host_update(llm, model)
        assert "_C_ascend::npu_gemma_rms_norm" not in seen and report["fused"]["attention_kv_write"] == 2
        reload_other_weights(llm, model)
        assert_decodes_with_no_host_update(llm, model, rounds=[[(9, 6), (30, 6)]])

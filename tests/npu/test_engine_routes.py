"""Which attention the real vllm-ascend engine ends up with."""

import sys
from unittest import mock

import pytest
import torch

from ascend_compile import emulator, ops
from ascend_compile.targets.limits import need
from tests.npu.engines import (
    FLASH_PACKAGE,
    TOLERANCE,
    assert_decodes_with_no_host_update,
    counted,
    engine,
    generate,
    in_a_process,
    model_of,
    worst_error,
)


@in_a_process
def test_each_full_graph_gets_its_own_flash_schedule(tmp_path):
    sys.path.append(FLASH_PACKAGE)
    compilation = {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [1, 2, 4, 8, 32, 64]}
    with engine(model := model_of("qwen3"), tmp_path, compilation=compilation) as llm:
        assert_decodes_with_no_host_update(llm, model, "flash_attn_with_kvcache")


def assert_keeps_the_platform_s_attention(llm, model):
    with counted() as seen:
        assert worst_error(generate(llm, [[(9, 6), (130, 6)]]), model) < TOLERANCE
    (report,) = llm.collective_rpc("ascend_report")
    assert report["host_updates"] == 2 and seen["host_update"] == 2 * 5
    return report


@in_a_process
def test_the_platform_s_attention_can_be_kept_and_its_host_updates_are_counted(tmp_path):
    options, compilation = {"attention_route": "platform", "strict": True}, {"cudagraph_mode": "FULL_AND_PIECEWISE"}
    with engine(model := model_of("qwen3"), tmp_path, options=options, compilation=compilation) as llm:
        fused = assert_keeps_the_platform_s_attention(llm, model)["fused"]
        assert fused["rope"] == fused["qkv_rope"] == 2


# Two layers that filled the card would each have a cache of more elements than the operator takes.
CONSTANT_LENGTH = {"options": {"attention_route": "constant_length_attention"}, "num_gpu_blocks_override": 2048}


@pytest.mark.sweep
@in_a_process
def test_a_route_can_be_forced(tmp_path):
    with engine(model := model_of("qwen3"), tmp_path, max_model_len=512, **CONSTANT_LENGTH) as llm:
        assert_decodes_with_no_host_update(llm, model, "constant_length_attention")


@pytest.mark.sweep
@in_a_process
def test_a_forced_route_that_does_not_fit_is_an_error_that_says_why(tmp_path):
    with (
        pytest.raises(Exception, match=r"'constant_length_attention' cannot serve .* block\*pages <= 8192"),
        engine(model_of("qwen3"), tmp_path, **CONSTANT_LENGTH),
    ):
        pass


@pytest.mark.parametrize("family", ["qwen3", pytest.param("deepseek_v3", marks=pytest.mark.sweep)])
@in_a_process
def test_ge_mode_starts_converts_and_answers(tmp_path, family):
    from ascend_compile.targets.npu.runtime import ge

    sizes, convert = [], ge.GeGraphs._specialised

    def convert_and_note(*args):
        sizes.append(args)
        return convert(*args)

    ge.GeGraphs._specialised = convert_and_note
    # GE takes a cache of fewer than 2^31 elements a layer.
    settings = {"options": {"graph_mode": "ge"}, "num_gpu_blocks_override": 300, "max_num_seqs": 4}
    with engine(model := model_of(family), tmp_path, **settings) as llm:
        assert len(sizes) == 3, "batches of 1, 2 and 4 are compiled at start-up"
        with emulator.recording() as events:
            assert worst_error(generate(llm, [[(9, 4), (130, 5), (3, 6)]]), model) < TOLERANCE
        (report,) = llm.collective_rpc("ascend_report")
    assert len(sizes) == 3 and "triton::attend_tiles" not in {event.name for event in events}
    assert any("tensor_length" in route for route in report["routes"]) and report["fallbacks"] == []
    assert not any("triton" in route for route in report["routes"])


STATIC_KERNELS = {"ascend_compilation_config": {"enable_static_kernel": True}}


def stand_in_for_the_static_kernel_compiler():
    """It needs CANN. Gives a list that receives, for each build, whether it has super kernels and what it ran."""
    from npugraph_ex._acl_concrete_graph import static_kernel

    builds = []

    def build(step, config):
        with emulator.recording() as events:
            step()
        builds.append((config["super_kernel_optimize"], {event.name for event in events}))

    static_kernel.compile_static_kernel, static_kernel.uninstall_static_kernel = build, mock.Mock()
    torch.npu.NPUGraph.super_kernel_optimize = mock.Mock()
    torch.npu.super_kernel_scope_begin = torch.npu.super_kernel_scope_end = mock.Mock()
    return builds


@in_a_process
def test_static_and_super_kernels_are_built_of_our_graph_with_a_cann_that_cannot_isolate_them(tmp_path):
    builds = stand_in_for_the_static_kernel_compiler()
    with engine(model := model_of("qwen3"), tmp_path, additional_config=STATIC_KERNELS, max_num_seqs=2) as llm:
        assert_decodes_with_no_host_update(llm, model, rounds=[[(9, 7)]])
    assert torch.npu.NPUGraph.super_kernel_optimize.called
    assert any(is_super and "triton::attend_tiles" in names for is_super, names in builds)


@in_a_process
def test_the_graph_that_ran_is_the_plan_that_the_report_prints(tmp_path):
    """The first layer's window makes the two layers differ, and no route of ours is allowed to take it."""
    from ascend_compile.targets.lowering import LOWERINGS

    for each in (each for each in LOWERINGS if each.op is ops.paged_attention):
        object.__setattr__(each, "needs", [*each.needs, need("no window", lambda call: not call["window"])])
    model = model_of("gemma3_text", sliding_window=16, layer_types=["sliding_attention", "full_attention"])
    with engine(model, tmp_path, max_num_seqs=1, compilation={"cudagraph_mode": "FULL_DECODE_ONLY"}) as llm:
        with emulator.recording() as events:
            assert worst_error(generate(llm, [[(30, 2)]]), model) < TOLERANCE
        (report,) = llm.collective_rpc("ascend_report")
    routes = {"triton::attend_tiles": "triton_attention", "npu::npu_fused_infer_attention_score": "platform"}
    for step, kind in (("replayed steps", "replayed_launch"), ("other steps", "launch")):
        ran = [route for each in events if each.kind == kind for name, route in routes.items() if name in each.name]
        assert ran == [each["route"] for each in report["plan"] if each["step"] == step], (ran, report["plan"])
    first, second = (each for each in report["plan"] if each["step"] == "replayed steps")
    assert (first["layer"], first["route"]) == ("model.layers.0.self_attn.attn", "platform")
    assert "needs no window" in first["reason"] and (second["route"], second["reason"]) == ("triton_attention", "")

"""Models that vLLM does not compile, and a vllm-ascend that has dropped its compile path."""

import os
import sys
from collections import Counter

import pytest

from ascend_compile import emulator
from tests.npu.engines import (
    TOLERANCE,
    assert_decodes_with_no_host_update,
    engine,
    generate,
    in_a_process,
    model_of,
    worst_error,
)
from tests.support import named_fusions

ROUNDS = [[(9, 7), (1, 5), (124, 7)]]


def without_its_compile_path():
    """As vllm-ascend's next release will be: no compiler, passes or hooks, and breakable graphs in their place."""
    from vllm_ascend.platform import NPUPlatform

    del NPUPlatform.get_compile_backend, NPUPlatform.get_pass_manager_cls, NPUPlatform.pass_key
    for name in ("compiler_interface", "graph_fusion_pass_manager", "passes"):
        assert sys.modules.setdefault(f"vllm_ascend.compilation.{name}", None) is None
    os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "1"


@in_a_process
def fusions_and_launches(folder, family, *settings):
    """The launches are those of a prefill and a decode step."""
    from tests.vllm import uncompiled

    kept = [getattr(uncompiled, each)() for each in settings if each != "no compile path"]
    for each in kept:
        each.__enter__()
    if "no compile path" in settings:
        without_its_compile_path()
    with engine(model := model_of(family), folder, max_num_seqs=4) as llm:
        route = "triton_mla" if family == "deepseek_v3" else "triton_attention"
        report, _ = assert_decodes_with_no_host_update(llm, model, route, rounds=ROUNDS)
        with emulator.recording() as events:
            generate(llm, [[(100, 2)]])
    return named_fusions(report), Counter(each.name for each in events if each.kind.endswith("launch"))


def fusions(*arguments):
    return fusions_and_launches(*arguments)[0]


@pytest.mark.parametrize("family", ["qwen3", pytest.param("qwen3_moe", marks=pytest.mark.sweep)])
def test_without_vllm_ascend_s_compile_path_and_a_compile_decorator_the_launches_are_the_same(tmp_path, family):
    fused, launches = fusions_and_launches(tmp_path, family, "no compile path", "no_compile_decorator")
    assert fused.items() >= {"rope_kv_write": 2, "add_rms_norm": 4}.items()
    assert launches == fusions_and_launches(tmp_path, family)[1]


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_the_fusions_are_those_of_vllm_s_own_graph(tmp_path, family):
    expected = fusions(tmp_path, family)
    assert (
        fusions(tmp_path, family, "breakable_graphs") == fusions(tmp_path, family, "no_compile_decorator") == expected
    )


@pytest.mark.sweep
@in_a_process
def test_what_cannot_be_traced_is_a_reported_step(tmp_path):
    from tests.vllm.uncompiled import breakable_graphs, untraceable_mlps

    model = model_of("qwen3")
    with breakable_graphs(), untraceable_mlps(model), engine(model, tmp_path, max_num_seqs=4) as llm:
        assert worst_error(generate(llm, ROUNDS), model) < TOLERANCE
        (report,) = llm.collective_rpc("ascend_report")
    assert report["host_updates"] == 0 and report["fused"].get("rope_kv_write") == 2, report
    assert {each["op"] for each in report["fallbacks"]} == {"a graph break", "a Triton kernel"}, report


@pytest.mark.parametrize("family", ["deepseek_v32", pytest.param("glm_moe_dsa", marks=pytest.mark.sweep)])
@in_a_process
def test_sparse_attention_over_a_context_beyond_its_top_k(tmp_path, family):
    with engine(model := model_of(family), tmp_path, max_num_seqs=4) as llm:
        report, seen = assert_decodes_with_no_host_update(llm, model, None, rounds=ROUNDS)
        assert seen["npu::npu_lightning_indexer"] > 0 and report["fused"]["add_rms_norm"] == 4, report
        dense = model_of(family, index_topk=512).float()
        assert worst_error(generate(llm, ROUNDS), dense) > 2 * TOLERANCE

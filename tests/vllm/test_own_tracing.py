"""Models that vLLM does not compile get their graph from us."""

import contextlib

import pytest

from tests.models import tiny
from tests.support import counting, named_fusions
from tests.vllm.engines import assert_matches, assert_replays_and_matches, engine, report, saved, serve, workload
from tests.vllm.uncompiled import breakable_graphs, no_compile_decorator, untraceable_mlps


def fusions(folder, model, setting=contextlib.nullcontext):
    with setting(), engine(folder) as llm:
        assert_replays_and_matches(llm, model, workload(256, 4))
        return named_fusions(report(llm))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", [breakable_graphs]),
        pytest.param("qwen3", [no_compile_decorator], marks=pytest.mark.sweep),
        pytest.param("deepseek_v3", [breakable_graphs, no_compile_decorator], marks=pytest.mark.sweep),
    ],
)
def test_the_fusions_are_those_of_vllm_s_own_graph(family, settings, tmp_path):
    saved(model := tiny(family), tmp_path)
    expected = fusions(tmp_path, model)
    assert expected["add_rms_norm"] == 4
    for setting in settings:
        assert fusions(tmp_path, model, setting) == expected


def test_what_cannot_be_traced_is_a_reported_step_and_no_branch_is_frozen(tmp_path):
    saved(model := tiny("qwen3"), tmp_path)
    with no_compile_decorator(), untraceable_mlps(model) as calls, engine(tmp_path) as llm:
        with counting() as counts:
            assert_matches(serve(llm, workload(256, 4)), model)
        found = report(llm)
    assert counts["replays"] > 15 and found["fused"]["attention_kv_write"] == 2
    assert {few for _, few in calls} == {True, False} and all(few == (tokens < 3) for tokens, few in calls)
    assert {each["op"] for each in found["fallbacks"]} == {"a graph break"}
    assert any("uncompiled.py" in each["reason"] for each in found["fallbacks"])


@pytest.mark.sweep
def test_enforce_eager_still_compiles_nothing(tmp_path):
    saved(model := tiny("qwen3"), tmp_path)
    with breakable_graphs(), counting() as counts, engine(tmp_path, enforce_eager=True) as llm:
        assert_matches(serve(llm, workload(256, 1)), model)
    assert counts["compiles"] == counts["cache_hits"] == counts["replays"] == 0


@pytest.mark.parametrize("family", ["deepseek_v32", pytest.param("glm_moe_dsa", marks=pytest.mark.sweep)])
def test_sparse_attention_over_a_context_beyond_its_top_k(family, tmp_path):
    # A padding token's embedding is 0, so all of its keys would tie.
    with engine(saved(model := tiny(family, pad_token_id=None), tmp_path), max_num_batched_tokens=24) as llm:
        assert llm.llm_engine.vllm_config.compilation_config.use_breakable_cudagraph
        served, _ = assert_replays_and_matches(llm, model, workload(256, 4))
        assert report(llm)["fused"]["moe"] == 1
    with pytest.raises(AssertionError):
        assert_matches(served, tiny(family, pad_token_id=None, index_topk=128))

"""What vllm-ascend serves, we serve rightly, or start-up stops with the cause."""

import os
import re
from unittest import mock

import pytest

from ascend_compile import emulator
from ascend_compile.errors import AscendCompileError, FallbackError
from tests.npu.engines import (
    TOLERANCE,
    assert_decodes_with_no_host_update,
    engine,
    generate,
    in_a_process,
    model_of,
    worst_error,
)
from tests.npu.test_engine_decode import LOCAL_THEN_GLOBAL


@pytest.mark.parametrize(
    ("heads", "kv_heads", "options"),
    [
        (96, 8, {}),
        pytest.param(40, 40, {}, marks=pytest.mark.sweep),
        pytest.param(96, 8, {"disable_passes": ["qkv_rope"]}, marks=pytest.mark.sweep),
    ],
)
@in_a_process
def test_a_rank_with_more_heads_than_the_vendor_s_joint_rope_takes(tmp_path, heads, kv_heads, options):
    model = model_of("qwen3", num_attention_heads=heads, num_key_value_heads=kv_heads, initializer_range=0.03)
    settings = {"options": {"attention_route": "triton_attention", **options}, "max_num_seqs": 1, "max_model_len": 256}
    with emulator.recording() as events, engine(model, tmp_path, **settings) as llm:
        assert_decodes_with_no_host_update(llm, model, rounds=[[(9, 6)]])
    assert "npu::npu_apply_rotary_pos_emb" not in {event.name for event in events}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "triton_attention for prompts was dropped at start-up"),
        pytest.param({"options": {"attention_route": "platform"}}, '"platform"', marks=pytest.mark.sweep),
        pytest.param({"enforce_eager": True}, "enforce_eager is set", marks=pytest.mark.sweep),
    ],
)
@in_a_process
def test_start_up_stops_where_no_attention_has_the_model_s_softcap(tmp_path, settings, cause):
    from ascend_compile.targets.npu.kernels import paged_attention

    paged_attention.attend = mock.Mock(side_effect=RuntimeError("MLIRCompilationError: ub overflow"))
    model = model_of("gemma2", attention="eager", **LOCAL_THEN_GLOBAL)
    with pytest.raises(AscendCompileError, match=f"ignores the softcap.*{cause}"), engine(model, tmp_path, **settings):
        pass


@in_a_process
def served_with_batch_invariance(folder, backend):
    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    compilation = {"backend": backend, "cudagraph_capture_sizes": [1, 2]}
    with engine(model := model_of("qwen3"), folder, compilation=compilation, max_num_seqs=2) as llm:
        with emulator.recording() as events:
            alone, _, in_a_batch = generate(llm, [[(9, 4)], [(30, 4), (9, 4)]])
        assert worst_error([alone], model) < TOLERANCE and alone[1].logprobs == in_a_batch[1].logprobs
        fallbacks = llm.collective_rpc("ascend_report")[0]["fallbacks"] if backend else None
    return [event.name for event in events], fallbacks


def test_batch_invariance_keeps_vllm_ascend_s_invariant_kernels(tmp_path):
    launched, (fallback,) = served_with_batch_invariance(tmp_path, "ascend")
    assert "VLLM_BATCH_INVARIANT" in fallback["reason"]
    assert not re.search("add_rms_norm|attend_tiles|rope_and_cache", " ".join(launched))


@pytest.mark.sweep
def test_with_batch_invariance_we_launch_what_stock_does(tmp_path):
    assert served_with_batch_invariance(tmp_path, "ascend")[0] == served_with_batch_invariance(tmp_path, "")[0]


@pytest.mark.sweep
@in_a_process
def test_strict_forbids_what_batch_invariance_leaves_to_vllm_ascend(tmp_path):
    with (
        mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"),
        pytest.raises(FallbackError, match="VLLM_BATCH_INVARIANT"),
        engine(model_of("qwen3"), tmp_path, options={"strict": True}),
    ):
        pass

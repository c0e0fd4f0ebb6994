"""GPTQ, AWQ and compressed-tensors checkpoints, judged by transformers with the dequantised weights."""

import pytest
import torch
import transformers

from benchmarks.checkpoints import save_quantised
from tests.models import tiny
from tests.vllm.engines import assert_replays_and_matches, engine, errors, report, serve, workload

SWEEP = pytest.mark.sweep


def assert_as_close_as_transformers(served, model, dtype):
    exact = model.float()
    ours = errors(served, exact)
    rounded = type(model)(model.config).to(dtype).eval()
    rounded.load_state_dict(exact.state_dict())
    assert ours.mean() < 1.5 * errors(served, exact, rounded).mean()


@pytest.mark.parametrize(
    ("family", "scheme", "settings"),
    [
        ("qwen2", ("compressed-tensors", 4, 32), {"symmetric": False, "with_head": True}),
        pytest.param("llama", ("compressed-tensors", 8, -1), {}, marks=SWEEP),
        pytest.param("llama", ("compressed-tensors", 8, 32), {"symmetric": False}, marks=SWEEP),
    ],
)
def test_compressed_tensors_checkpoints_replay_and_match(family, scheme, settings, tmp_path):
    model = tiny(family)
    with engine(save_quantised(model, tmp_path, *scheme, **settings)) as llm:
        assert_replays_and_matches(llm, model, workload(256, 3))
        assert report(llm)["fused"]["weight_only_linear"] == 8


@pytest.mark.parametrize(
    ("kind", "bits", "dtype"),
    [("gptq", 4, torch.float16), ("awq", 4, torch.bfloat16), pytest.param("gptq", 8, torch.bfloat16, marks=SWEEP)],
)
def test_gptq_and_awq_checkpoints_match(kind, bits, dtype, tmp_path):
    model = tiny("llama")
    with engine(save_quantised(model, tmp_path, kind, bits, 32, symmetric=kind == "gptq"), dtype=dtype) as llm:
        served, found = serve(llm, workload(256, 3)), report(llm)
    assert found["fused"]["weight_only_linear"] == 8 and found["fallbacks"] == []
    assert_as_close_as_transformers(served, model, dtype)


@SWEEP
@pytest.mark.parametrize(
    ("kind", "bits"), [("gptq", 4), ("awq", 4), ("compressed-tensors", 4), ("compressed-tensors", 8)]
)
def test_checkpoints_made_from_smollm2(kind, bits, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.bfloat16
    ).float()
    with engine(save_quantised(model, tmp_path, kind, bits, 64, symmetric=kind != "awq"), dtype="bfloat16") as llm:
        served = serve(llm, workload(49152, 2))
    assert_as_close_as_transformers(served, model, torch.bfloat16)


def test_quantised_experts_are_refused_by_name(tmp_path):
    folder = save_quantised(tiny("qwen3_moe"), tmp_path, "gptq", 4, 32)
    with pytest.raises(ValueError, match="no experts with weight-only"), engine(folder, dtype="float16"):
        pass

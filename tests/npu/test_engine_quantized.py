"""W8A8 checkpoints in the real vllm-ascend engine, judged by transformers with the same roundings."""

import copy

import pytest
import torch

from tests.npu import modelslim
from tests.npu.engines import counted, engine, generate, in_a_process, launches_of_a_layer, mla_block, model_of
from tests.vllm import w8a8
from tests.vllm.engines import errors

ROUNDS = [[(9, 8), (1, 6), (124, 7)]]
CHECKPOINTS = {
    "ModelSlim, static": lambda model, folder: modelslim.quantise(model, folder, norm_biases=True),
    "ModelSlim, dynamic": lambda model, folder: modelslim.quantise(model, folder, lambda _: False),
    "compressed-tensors, static": lambda model, folder: w8a8.quantise(model, folder, static=True),
    "compressed-tensors, dynamic": w8a8.quantise,
}


def is_within_bounds(found):
    """In 16 bits many values round to the other int8 step, so the typical error counts too."""
    return found.mean() < 0.04 and found.max() < 0.25


def assert_is_right_with_no_host_update(llm, model):
    with counted() as seen:
        served = generate(llm, ROUNDS)
    (report,) = llm.collective_rpc("ascend_report")
    assert is_within_bounds(found := errors(served, model)), (found.mean(), found.max())
    assert seen["host_update"] == 0 and report["fallbacks"] == [], report["fallbacks"]
    broken = copy.deepcopy(model)
    broken.model.layers[1].self_attn.o_proj.weight.mul_(0.5)
    assert not is_within_bounds(errors(served, broken))
    return report


@pytest.mark.parametrize(
    ("checkpoint", "dtype"),
    [
        ("ModelSlim, static", torch.bfloat16),
        pytest.param("ModelSlim, static", torch.float16, marks=pytest.mark.sweep),
        *(pytest.param(each, torch.bfloat16, marks=pytest.mark.sweep) for each in list(CHECKPOINTS)[1:]),
    ],
)
@in_a_process
def test_every_norm_and_activation_of_a_dense_layer_quantises_in_its_own_launch(tmp_path, checkpoint, dtype):
    CHECKPOINTS[checkpoint](model := model_of("qwen3").to(dtype), tmp_path / "model")
    with engine(model, tmp_path) as llm:
        report = assert_is_right_with_no_host_update(llm, model)
        assert report["fused"].items() >= {"norm_quant": 4, "activation_quant": 2, "rope_kv_write": 2}.items(), report
        assert len(launches_of_a_layer(llm)) == 10


@in_a_process
def test_deepseek_v3_gives_the_int8_weights_that_vllm_ascend_prepared_to_the_prolog(tmp_path):
    # The one static scale is far too coarse for the small values that o_proj reads, so that finds its own.
    model = model_of("deepseek_v3")
    modelslim.quantise(model, tmp_path / "model", lambda name: name.endswith(modelslim.IN_MLA_S_PROLOG))
    with engine(model, tmp_path) as llm:
        assert assert_is_right_with_no_host_update(llm, model)["fused"]["mla_prolog"] == 2
        assert len(mla_block(launches_of_a_layer(llm))) <= 7

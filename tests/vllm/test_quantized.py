"""compressed-tensors W8A8 checkpoints, judged by transformers with the same roundings."""

import json

import pytest

from tests.models import tiny
from tests.support import counting
from tests.vllm.engines import engine, report, serve, workload
from tests.vllm.w8a8 import assert_has_the_same_roundings, quantise


@pytest.mark.parametrize(("family", "static"), [("qwen3", True), pytest.param("llama", False, marks=pytest.mark.sweep)])
def test_static_and_dynamic_checkpoints_fuse_and_replay(family, static, tmp_path):
    model = tiny(family)
    with engine(quantise(model, tmp_path, static=static)) as llm, counting() as counts:
        served, found = serve(llm, workload(256, 4)), report(llm)
    assert_has_the_same_roundings(served, model, tiny(family))
    assert found["fused"].items() >= {"norm_quant": 4, "activation_quant": 2, "int8_linear": 8}.items()
    assert found["fallbacks"] == found["refused"] == [] and counts["replays"] > 30


def test_disabling_quantize_leaves_it_unfused_and_right(tmp_path):
    model, options = tiny("llama"), {"ascend": {"disable_passes": ["quantize", "elementwise"]}}
    settings = {"backend": "ascend", "inductor_compile_config": options}
    with engine(quantise(model, tmp_path, static=False), compilation_config=settings) as llm:
        served, found = serve(llm, workload(256, 2)), report(llm)
    assert_has_the_same_roundings(served, model, tiny("llama"))
    assert not {"quantize", "norm_quant", "activation_quant"} & {*found["fused"], *found["routes"]}
    assert found["fused"]["int8_linear"] == 8 and found["aten_ops"]["aten.round.default"] == 8


def test_another_scheme_is_refused_by_name(tmp_path):
    config = quantise(tiny("qwen3"), tmp_path) / "config.json"
    settings = json.loads(config.read_text())
    settings["quantization_config"]["config_groups"]["group_0"]["input_activations"]["symmetric"] = False
    config.write_text(json.dumps(settings))
    with pytest.raises(ValueError, match="input_activations are asymmetric int8"), engine(tmp_path):
        pass

"""`ascend-compile explain`."""

import json
import os

import pytest
import torch
import transformers
from torch import nn

import ascend_compile
from ascend_compile.compiler.pass_list import parse_options
from ascend_compile.tools import cli, sharding
from tests.models import SIZES, tiny
from tests.support import with_triton_ascend


@pytest.mark.slow
def test_a_huge_model_is_planned_from_its_configuration(tmp_path, capsys):
    transformers.DeepseekV3Config(num_hidden_layers=4).save_pretrained(tmp_path)
    page = tmp_path / "plan.html"
    assert cli.main(["explain", str(tmp_path), "--target", "npu", "--chip", "A3", "--json", "--html", str(page)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["target"] == "npu (A3, aclgraph)" and report["host_updates"] == 0
    assert report["fused"]["moe"] == report["routes"]["grouped_matmul"] == 1
    assert "<td>1 x</td><td>grouped_matmul" in page.read_text()


def test_the_default_is_a_text_report_for_the_cpu(tmp_path, capsys):
    tiny("llama", num_hidden_layers=1).config.save_pretrained(tmp_path)
    assert cli.main(["explain", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert "1 graph for cpu" in output and "1 x attention_kv_write" in output
    assert output.startswith(f"{tmp_path}: one decode step in bfloat16, batch 1, context 2,048")
    assert f"ascend-compile compare {tmp_path}" in output


@pytest.mark.parametrize("config", [None, "{", '{"model_type": "vit"}'])
def test_an_unreadable_model_is_one_clear_line(tmp_path, capsys, config):
    if config:
        (tmp_path / "config.json").write_text(config)
    assert cli.main(["explain", str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{tmp_path} is not a causal language model" in line


def test_one_rank_of_a_tensor_parallel_model_is_planned_without_the_fused_all_reduce(tmp_path, capsys):
    tiny("llama", num_hidden_layers=1).config.save_pretrained(tmp_path)
    command = ["explain", str(tmp_path), "--target", "npu", "--json", "--batch", "300", "--tensor-parallel-size"]
    assert cli.main([*command, "4"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert "mm_all_reduce" not in report["routes"] and report["fallbacks"] == []
    assert [each["reason"] for each in report["refused"]] == ["mm_all_reduce needs the option fused_all_reduce"] * 2
    assert cli.main([*command, "3"]) == 2 and "num_attention_heads is 4" in capsys.readouterr().err


def settings_of(kind, **changes):
    sizes = {**SIZES, "num_hidden_layers": 1}
    return json.loads(transformers.AutoConfig.for_model(kind, **sizes).to_json_string()) | changes


def explain(folder, settings, *flags, encoding="utf-8"):
    (folder / "config.json").write_text(json.dumps(settings), encoding=encoding)
    return cli.main(["explain", str(folder), *flags])


_TEXT_OF_QWEN2_5_VL = {
    **SIZES,
    "num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]},
}
PLANNED = {
    "GPT-NeoX": lambda: settings_of("gpt_neox"),
    "OPT": lambda: settings_of("opt"),
    "dynamic RoPE": lambda: settings_of("llama", rope_parameters=None, rope_scaling={"type": "dynamic", "factor": 2.0}),
    "flash attention": lambda: settings_of("llama", _attn_implementation="flash_attention_2"),
    "a known architecture": lambda: settings_of("llama", model_type="own", architectures=["LlamaForCausalLM"]),
    "nested": lambda: {"model_type": "qwen2_5_vl", "text_config": _TEXT_OF_QWEN2_5_VL, "vision_config": {"depth": 1}},
    "nested in an unknown model": lambda: {"model_type": "own", "llm_config": settings_of("qwen2")},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", PLANNED)
def test_a_configuration_as_people_have_it_is_planned(tmp_path, capsys, case):
    assert explain(tmp_path, PLANNED[case](), "--json", encoding="utf-8-sig") == 0
    assert json.loads(capsys.readouterr().out)["fused"]["attention_kv_write"] == 1


@pytest.mark.slow
def test_experts_are_planned_in_float16_for_a_card_as_its_label_names_it(tmp_path, capsys):
    assert explain(tmp_path, settings_of("mixtral"), "--target", "npu", "--chip", "ascend310p3") == 0
    assert "in float16, batch 1, context 2,048; 1 graph for npu (310P, aclgraph)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kind", "changes", "flags", "cause"),
    [
        ("bert", {}, [], "bert is an encoder"),
        ("llama", {"hidden_size": "64"}, [], 'hidden_size is the text "64"'),
        ("llama", {"num_hidden_layers": 100_000}, [], "num_hidden_layers is 100,000, and explain plans at most 256"),
        ("llama", {"num_attention_heads": 0}, [], "num_attention_heads is 0, and must be positive"),
        ("llama", {"model_type": "own"}, [], "knows neither the model_type 'own'"),
        ("llama", {"rope_parameters": {"rope_theta": None}}, [], "rope_theta"),
        ("llama", {"hidden_act": "gelu2"}, [], 'hidden_act is "gelu2", which'),
        ("llama", {}, ["--context", "9" * 20], "The context may be at most 16,777,216"),
        ("llama", {}, ["--html", "missing/page.html"], "There is no folder missing"),
        ("mamba", {"num_attention_heads": None}, ["--tensor-parallel-size", "2"], "has no attention heads"),
    ],
)
def test_what_cannot_be_planned_is_refused_in_one_line(tmp_path, capfd, kind, changes, flags, cause):
    assert explain(tmp_path, settings_of(kind, **changes), *flags) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line


def test_a_folder_whose_name_is_not_utf_8(tmp_path, capsys):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    assert explain(folder, settings_of("llama"), "--html", str(tmp_path / "page")) == 0
    assert "caf\\udce9" in capsys.readouterr().out and "caf\\udce9" in (tmp_path / "page").read_text()


def test_a_plan_without_triton_says_so_and_gives_each_op_s_source():
    def layer():
        return nn.Sequential(*(kind for _ in range(4) for kind in (nn.Linear(8, 8), nn.Tanh(), nn.Sigmoid())))

    plan = ascend_compile.explain(nn.Sequential(layer(), layer()), {"target": "npu"})
    report = plan(torch.ones(2, 8)).to_dict()
    assert "needs triton-ascend" in report["notes"][0] and report["unfused"]
    assert all("torch/nn/modules/activation.py:" in each["source"] for each in report["unfused"])
    with with_triton_ascend():
        assert plan(torch.ones(2, 8)).to_dict()["notes"] == []


def test_a_missing_folder_is_called_that(tmp_path, capsys):
    assert cli.main(["explain", str(tmp_path / "missing")]) == 2
    assert "there is no such folder" in capsys.readouterr().err


def test_a_rank_of_a_hybrid_model_has_its_share_of_every_block():
    def sizes_of_blocks(ranks):
        config = tiny("qwen3_next").config
        sharding.shard(config, ranks)
        with torch.device("meta"):
            blocks = sharding.blocks_to_sum(transformers.AutoModelForCausalLM.from_config(config), config)
        return [sum(each.numel() for each in block.parameters()) for block in blocks]

    # Norms and routers are not split.
    assert sizes_of_blocks(2) == pytest.approx([size / 2 for size in sizes_of_blocks(1)], rel=0.03)
    assert len(sizes_of_blocks(2)) == 4


@pytest.mark.parametrize(
    ("names", "chip"),
    [
        (["a2", "910B", "910b4", "Ascend910B3", "Ascend 910B2C", "910B4-1"], "A2"),
        (["910C", "Ascend910_9382", "ASCEND910_93"], "A3"),
        (["950", 950, "Ascend950PR_9599"], "A5"),
        (["310p", "310P3"], "310P"),
    ],
)
def test_a_chip_may_be_named_as_on_its_card(names, chip):
    assert {parse_options({"chip": name}).chip for name in names} == {chip}

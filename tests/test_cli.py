"""`ascend-compile explain`."""

import json

import pytest
import transformers

from ascend_compile.tools import cli
from tests.models import tiny


@pytest.mark.slow
def test_a_huge_model_is_planned_from_its_configuration(tmp_path, capsys):
    transformers.DeepseekV3Config(num_hidden_layers=4).save_pretrained(tmp_path)
    page = tmp_path / "plan.html"
    assert cli.main(["explain", str(tmp_path), "--target", "npu", "--chip", "A3", "--json", "--html", str(page)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["target"] == "npu (A3, aclgraph)" and report["host_updates"] == 0
    assert report["fused"]["moe"] == report["routes"]["grouped_matmul"] == 1
    assert "1 x grouped_matmul" in page.read_text()


def test_the_default_is_a_text_report_for_the_cpu(tmp_path, capsys):
    tiny("llama", num_hidden_layers=1).config.save_pretrained(tmp_path)
    assert cli.main(["explain", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert "1 graph for cpu" in output and "1 x attention_kv_write" in output


@pytest.mark.parametrize("config", [None, "{", '{"model_type": "vit"}'])
def test_an_unreadable_model_is_one_clear_line(tmp_path, capsys, config):
    if config:
        (tmp_path / "config.json").write_text(config)
    assert cli.main(["explain", str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{tmp_path} is not a causal language model" in line


@pytest.mark.parametrize(("chip", "batch", "fused"), [("A2", "300", 2), ("A2", "1", 0), ("A3", "300", 0)])
def test_one_rank_of_a_tensor_parallel_model_is_planned(tmp_path, capsys, chip, batch, fused):
    tiny("llama", num_hidden_layers=1).config.save_pretrained(tmp_path)
    command = ["explain", str(tmp_path), "--target", "npu", "--chip", chip, "--json", "--batch", batch]
    command.append("--tensor-parallel-size")
    assert cli.main([*command, "4"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["fused"].get("matmul_all_reduce", 0) == report["routes"].get("mm_all_reduce", 0) == fused
    assert report["fallbacks"] == [] and len(report["refused"]) == 2 - fused
    assert cli.main([*command, "3"]) == 2 and "num_attention_heads is 4" in capsys.readouterr().err

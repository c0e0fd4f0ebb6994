"""Plans for the NPU, on a machine without torch_npu."""

import importlib.util
import sys

import pytest
import torch
import transformers

import ascend_compile
from ascend_compile import ops
from ascend_compile.targets.cpu.lowerings import activation
from ascend_compile.tools import cli
from ascend_compile.tools.planning import explain_decode
from tests.models import tiny
from tests.paged_llama import PagedLlama
from tests.support import CPU_OPS, compiled
from tests.test_models import LLAMA_FUSIONS, decode_report

pytestmark = pytest.mark.skipif(importlib.util.find_spec("torch_npu") is not None, reason="torch_npu is installed")


def plan(model, *args, **options):
    return ascend_compile.explain(model, {"target": "npu", **options})(*args).to_dict()


@pytest.mark.parametrize("mode", ["aclgraph", "ge"])
@pytest.mark.parametrize(
    "chip", ["A2", pytest.param("A3", marks=pytest.mark.slow), pytest.param("A5", marks=pytest.mark.slow)]
)
def test_a_static_cache_decode_step_needs_no_host_update_and_half_the_launches(chip, mode):
    report = decode_report(tiny("llama", torch.bfloat16), target="npu", chip=chip, graph_mode=mode)
    assert report["fused"] == LLAMA_FUSIONS
    assert report["host_updates"] == 0 and report["fallbacks"] == []
    assert 2 * report["launches"]["after"] <= report["launches"]["before"]
    assert sum(times for route, times in report["routes"].items() if route.endswith("+fused_infer_attention")) == 2
    assert "torch_npu" not in sys.modules


def test_the_plan_names_the_route_and_the_package_that_would_be_better():
    model = PagedLlama(num_hidden_layers=1)
    report = plan(model, *model.inputs({0: 1}))
    assert "scatter_pa_kv_cache+constant_length_attention" in report["routes"]
    assert "flash_attn_npu_3" in report["notes"][1]


def test_a_long_prefill_without_the_flash_package_takes_host_lengths_and_says_so():
    query, keys = (
        torch.empty(4096, 32, 128, dtype=torch.float16, device="meta"),
        torch.empty(64, 128, 8, 128, dtype=torch.float16, device="meta"),
    )
    table, lengths, starts = (torch.empty(shape, dtype=torch.int32, device="meta") for shape in ((1, 32), 1, 2))
    report = plan(
        lambda *args: ops.paged_attention.functional(*args, None, 0.1, True, 0, 0.0),
        query,
        keys,
        keys,
        table,
        lengths,
        starts,
    )
    assert report["routes"] == {"host_length_attention": 1}
    assert report["host_updates"] == 1
    assert report["fallbacks"][0]["reason"] == "takes lengths from the host, so the graph runs uncaptured"


@pytest.mark.parametrize(
    ("chip", "dtype", "width", "reason"),
    [
        ("A2", torch.float16, 1024, "rotary_mul needs R < 896, and R is 1024"),
        ("310P", torch.bfloat16, 64, "310P has no bfloat16; use float16"),
    ],
)
def test_outside_its_limits_an_op_is_refused_with_the_reason(chip, dtype, width, reason):
    def rope(x, cos, sin):
        return x * cos + torch.cat((-x[..., width // 2 :], x[..., : width // 2]), -1) * sin

    report = plan(rope, *torch.randn(3, 2, 4, width, dtype=dtype).unbind(), chip=chip)
    assert [each["reason"] for each in report["refused"]] == [reason]


def test_running_for_the_npu_with_cpu_tensors_is_a_clear_error():
    with pytest.raises(Exception, match="the model's tensors are on cpu"):
        compiled(lambda x: x + 1, target="npu")(torch.ones(2))


@pytest.mark.slow
@pytest.mark.usefixtures("without_asking_vllm")
def test_the_doctor_checks_the_cpu_target(capsys):
    assert cli.main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert "- torch-npu: not installed" in output and "flash_attn_with_kvcache (needs flash_attn_npu_3)" in output
    assert all(f"| cpu | {op.name} | {op.name} | ok |" in output for op in CPU_OPS)
    assert "| capture and replay | aclgraph | ok | 4 replays, 0 host updates" in output


@pytest.mark.slow
@pytest.mark.usefixtures("without_asking_vllm")
def test_the_doctor_finds_a_wrong_kernel_and_a_missing_card(capsys, monkeypatch):
    monkeypatch.setitem(activation.ACTIVATION_CODES, "quick_gelu", 0)
    assert cli.main(["doctor"]) == 1
    assert "| quick_gelu | quick_gelu | FAILED |" in capsys.readouterr().out
    assert cli.main(["doctor", "--target", "npu"]) == 2
    assert "No NPU was found" in capsys.readouterr().err


@pytest.mark.parametrize(("family", "most"), [("llama", 13), pytest.param("qwen3", 15, marks=pytest.mark.slow)])
def test_under_freeze_weights_a_transformers_layer_needs_few_launches(family, most):
    models = [tiny(family, torch.bfloat16, head_dim=128, num_hidden_layers=layers) for layers in (2, 3)]
    one, two = (decode_report(model, batch=2, target="npu", freeze_weights=True) for model in models)
    assert two["launches"]["after"] - one["launches"]["after"] <= most
    assert two["routes"]["joint_matmul"] == 6 and two["bytes_moved"]["after"] < two["bytes_moved"]["before"]


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["A2", "A3"])
@pytest.mark.parametrize(("frozen", "route"), [(True, "mla_prolog_v3"), (False, "kv_rmsnorm_rope_cache")])
def test_nothing_of_deepseek_v3_is_refused_at_real_sizes(chip, frozen, route, tmp_path):
    transformers.DeepseekV3Config(num_hidden_layers=2, first_k_dense_replace=1).save_pretrained(tmp_path)
    options = {"target": "npu", "chip": chip, "freeze_weights": frozen}
    report = explain_decode(str(tmp_path), options, batch=2, context=2048, dtype=torch.bfloat16).to_dict()
    assert report["refused"] == report["fallbacks"] == [] and report["routes"][route] == 2
    # 16 of 256 experts are read, beside about 1.7 billion other weights.
    assert 3e9 < report["bytes_moved"]["after"] < 6e9

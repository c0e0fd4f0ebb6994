"""No layer of ours launches more than stock vllm-ascend's at its best, in any kind of step."""

import json

import pytest

from ascend_compile.tools.compare import Workload
from benchmarks.configurations import write_configuration
from tests.npu.support import counted

PLATFORM = json.dumps({"inductor_compile_config": {"ascend": {"attention_route": "platform"}}})

# The launches in a layer of stock at its best, and in ours: in a decode step, and then in a prefill.
IN_CI = {("A2", "Qwen3-8B", None): [10, 9, 11, 10], ("A3", "Qwen3-30B-A3B", None): [16, 13, 17, 14]}
MODELS = {
    "Qwen3-8B": (None, "static", "dynamic"),
    "Llama-3.1-8B": (None, "static", "dynamic"),
    "Qwen3-30B-A3B": (None, "dynamic"),
    "DeepSeek-V3": (None, "dynamic"),
}
CASES = [(chip, name, w8a8) for chip in ("A2", "A3") for name, formats in MODELS.items() for w8a8 in formats]


@pytest.mark.parametrize(
    ("chip", "name", "w8a8"), [pytest.param(*each, marks=() if each in IN_CI else pytest.mark.sweep) for each in CASES]
)
def test_no_layer_launches_more_than_stock_s_at_its_best(tmp_path, chip, name, w8a8):
    sizes, flags = {"num_hidden_layers": 3, "vocab_size": 256, "max_position_embeddings": 4096}, []
    if name == "DeepSeek-V3":
        sizes, flags = sizes | {"first_k_dense_replace": 1}, ["-tp", "16", "--enable-expert-parallel"]
    flags = [write_configuration(tmp_path, name, w8a8, **sizes), *flags]

    def steps_of(side, *more):
        decode = counted(side, Workload([*flags, *more], batch=64, tokens=608, more_steps=["prefill"]), chip)
        return decode, *decode["more_steps"]

    best, ours, platform = steps_of("best"), steps_of("ours"), steps_of("ours", "-cc", PLATFORM)
    for step, stock_s in zip(ours + platform, best + best, strict=True):
        assert step["report"]["fallbacks"] == []
        assert 0 < len(step["layer"]) <= len(stock_s["layer"]), (step["layer"], stock_s["layer"])
        assert step["launches"] + step["host_launches"] <= stock_s["launches"] + stock_s["host_launches"]
    assert (ours[0]["host_updates"], platform[0]["host_updates"]) == (0, best[0]["host_updates"])
    lengths = [len(each["layer"]) for pair in zip(best, ours, strict=True) for each in pair]
    assert IN_CI.get((chip, name, w8a8), lengths) == lengths


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("chip", "name", "w8a8", "flags"),
    [
        ("A2", "Qwen3-30B-A3B", None, "-tp 2"),
        ("A2", "Qwen3-30B-A3B", "dynamic", "-dp 2 -ep"),
        ("A3", "Qwen3-30B-A3B", None, "-dp 2 -tp 2 -ep"),
        ("A2", "DeepSeek-V3", "dynamic", "-tp 8 -ep"),
        ("A3", "DeepSeek-V3", None, "-dp 4 -tp 4 -ep"),
        ("A2", "gpt-oss-120b", None, "-tp 4"),
        ("A3", "gpt-oss-120b", None, "-tp 4 -ep"),
        ("A2", "Mixtral-8x7B", None, "-tp 4 -ep"),
    ],
)
def test_the_share_of_stock_s_launches_in_a_layer_with_experts(tmp_path, chip, name, w8a8, flags):
    sizes = {"num_hidden_layers": 4, "vocab_size": 256, "max_position_embeddings": 4096}
    sizes |= {"first_k_dense_replace": 0} if name == "DeepSeek-V3" else {}
    workload = Workload([write_configuration(tmp_path, name, w8a8, **sizes), *flags.split()], batch=16)
    best, ours = (counted(side, workload, chip) for side in ("best", "ours"))
    assert ours["report"]["fallbacks"] == []
    counts = len(ours["layer"]), len(best["layer"])
    if (name, w8a8) == ("Qwen3-30B-A3B", None):
        # It is one launch over. The vendor fuses SwiGLU with the experts' matmul only in int8.
        assert counts == (15, 19)
    else:
        assert 0 < counts[0] <= 0.75 * counts[1], (ours["layer"], best["layer"])


@pytest.mark.sweep
def test_experts_whose_load_is_balanced_stay_whole_and_the_report_says_why(tmp_path):
    model = write_configuration(tmp_path, "Qwen3-30B-A3B", num_hidden_layers=2, vocab_size=256)
    step = counted("ours", Workload([model, "-tp", "4", "-ep", "--enable-eplb"], batch=4))
    assert (step["replays"], step["host_updates"]) == (1, 0)
    assert "vllm::ascend_compile_routed_experts" in step["blocks_in_layer"]
    assert any("their load is balanced dynamically" in each for each in step["report"]["notes"])

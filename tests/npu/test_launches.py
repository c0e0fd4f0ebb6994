"""No layer of ours launches more than stock vllm-ascend's at its best, in any kind of step."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ascend_compile.emulator.activity import SHAPES_ONLY_VARIABLE
from ascend_compile.tools.compare import Workload
from ascend_compile.tools.compare.counting import count_a_step
from benchmarks.configurations import flags_that_help_stock, write_configuration
from tests.generated_docs import ROOT
from tests.npu.engines import in_a_process
from tests.npu.support import environment_without_a_card
from tests.vllm.quick_start import starting_quickly

PLATFORM = json.dumps({"inductor_compile_config": {"ascend": {"attention_route": "platform"}}})


@in_a_process
def counted(folder, side, *flags):
    os.chdir(folder)
    with starting_quickly():
        return count_a_step(Workload([folder, *flags], batch=64, context=None, prompt_tokens=608), side, Path(folder))


def figures_of(folder, chip, flags):
    """The card with shapes only is chosen as a process starts. That process then forks for each engine."""
    import torch_npu

    environment = environment_without_a_card() | {"XDG_CACHE_HOME": str(Path(torch_npu.__file__).parents[4])}
    emulate = [Path(sys.executable).with_name("ascend-compile"), "emulate", "--chip", chip, "--"]
    program = f"from {__name__} import count_each_engine; count_each_engine({str(folder)!r}, {flags!r})"
    subprocess.run(
        [*emulate, sys.executable, "-c", program], env=environment | {SHAPES_ONLY_VARIABLE: "1"}, cwd=ROOT, check=True
    )
    return json.loads((folder / "figures.json").read_text())


def count_each_engine(folder, flags):
    figures = {
        "best": counted(folder, "baseline_with_qk_norm_pass", *flags_that_help_stock(folder), *flags),
        "ours": counted(folder, "ours", *flags),
        "platform": counted(folder, "ours", "-cc", PLATFORM, *flags),
    }
    Path(folder, "figures.json").write_text(json.dumps(figures))


# The launches in a layer of stock at its best, and in ours: in a decode step, and then in a prefill.
IN_CI = {("A2", "Qwen3-8B", None): [10, 9, 11, 11], ("A3", "Qwen3-30B-A3B", None): [16, 15, 17, 17]}
MODELS = {
    "Qwen3-8B": (None, "static", "dynamic"),
    "Llama-3.1-8B": (None, "static", "dynamic"),
    "Qwen3-30B-A3B": (None, "dynamic"),
    "DeepSeek-V3": (None, "dynamic"),
}
CASES = [(chip, name, w8a8) for name, formats in MODELS.items() for w8a8 in formats for chip in ("A2", "A3")]


@pytest.mark.parametrize(
    ("chip", "name", "w8a8"), [pytest.param(*each, marks=() if each in IN_CI else pytest.mark.sweep) for each in CASES]
)
def test_no_layer_launches_more_than_stock_s_at_its_best(tmp_path, chip, name, w8a8):
    sizes, flags = {"num_hidden_layers": 3, "vocab_size": 256, "max_position_embeddings": 4096}, []
    if name == "DeepSeek-V3":
        sizes, flags = sizes | {"first_k_dense_replace": 1}, ["-tp", "16", "--enable-expert-parallel"]
    write_configuration(tmp_path, name, w8a8, **sizes)
    best, ours, platform = figures_of(tmp_path, chip, flags).values()
    for each in (ours, platform):
        assert each["report"]["fallbacks"] == []
        for step, stock_s in ((each, best), (each["prefill"], best["prefill"])):
            assert 0 < len(step["layer"]) <= len(stock_s["layer"]), (step["layer"], stock_s["layer"])
            assert step["launches"] + step["host_launches"] <= stock_s["launches"] + stock_s["host_launches"]
    assert (ours["host_updates"], platform["host_updates"]) == (0, best["host_updates"])
    lengths = [len(each["layer"]) for each in (best, ours, best["prefill"], ours["prefill"])]
    assert IN_CI.get((chip, name, w8a8), lengths) == lengths

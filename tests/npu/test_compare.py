"""`ascend-compile compare`, from folders that hold only a configuration."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from ascend_compile.tools.compare import Workload
from ascend_compile.tools.compare.engine import time_decoding
from benchmarks.configurations import write_configuration
from tests.npu.engines import in_a_process, model_of
from tests.npu.support import environment_without_a_card

COMMAND = [str(Path(sys.executable).with_name("ascend-compile")), "compare"]
MTP = json.dumps({"method": "mtp", "num_speculative_tokens": 1})


def compare(*arguments):
    import torch_npu

    # The emulator is in the user's cache, and the tests keep a cache of their own.
    environment = environment_without_a_card() | {"XDG_CACHE_HOME": str(Path(torch_npu.__file__).parents[4])}
    return subprocess.run([*COMMAND, *map(str, arguments)], env=environment, capture_output=True, text=True)


def assert_ours_does_no_more(*arguments):
    finished = compare(*arguments, "--json")
    assert finished.returncode == 0, finished.stderr
    sides = json.loads(finished.stdout)
    ours, best = sides["ours"], sides["baseline"].get("with_qk_norm_pass", sides["baseline"])
    assert ours["launches"] + ours["host_launches"] <= best["launches"] + best["host_launches"]
    assert ours["bytes_moved"] <= best["bytes_moved"] and ours["host_updates"] == 0 < best["host_updates"]
    assert ours["report"]["fallbacks"] == [] and "ms_per_token" not in ours
    return sides


def test_one_rank_of_a_dense_model_is_counted_on_both_sides(tmp_path):
    sizes = {"num_hidden_layers": 2, "vocab_size": 256, "max_position_embeddings": 4096}
    model = write_configuration(tmp_path / "<b>model", "Llama-3.1-8B", **sizes)
    sides = assert_ours_does_no_more(model, "-tp", 2, "--batch", 3, "--context", 100, "--html", tmp_path / "page.html")
    ours, page = sides["ours"], (tmp_path / "page.html").read_text()
    assert sides["baseline"]["host_updates"] == 2
    assert len([name for name in ours["layer"] if not name.startswith(("hccl::", "aten::clone"))]) == 10
    # This rank's half of each layer's weights.
    assert ours["bytes_moved"] == pytest.approx(2 * 218e6, rel=0.05)
    assert ">rope_and_cache<" in page and "&lt;b&gt;model" in page and "No card was used" in page


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "compare needs a model"),
        (["{folder}/missing"], "missing is no folder"),
        pytest.param(["{folder}"], "has no config.json", marks=pytest.mark.sweep),
        pytest.param(["{folder}/model", "--no-such-flag"], "--no-such-flag", marks=pytest.mark.sweep),
        pytest.param(["{folder}/model", "-tp", "3"], "must be divisible", marks=pytest.mark.sweep),
        pytest.param(["{folder}/model", "--context", "50000"], "more than the model's length", marks=pytest.mark.sweep),
    ],
)
def test_what_cannot_be_served_is_one_line(tmp_path, arguments, cause):
    write_configuration(tmp_path / "model", "Qwen3-8B", num_hidden_layers=1)
    finished = compare(*(each.format(folder=tmp_path) for each in arguments))
    (line,) = finished.stderr.splitlines()
    assert finished.returncode == 2 and cause in line


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("chip", "name", "w8a8", "flags", "most_in_a_layer"),
    [
        ("A2", "Qwen3-8B", None, [], 10),
        ("A3", "Qwen3-32B", "static", [], 11),
        ("A2", "Qwen3-32B", "dynamic", [], 11),
        ("A3", "Qwen3-30B-A3B", None, [], None),
        ("A2", "DeepSeek-V3", "dynamic", ["-tp", 16, "--enable-expert-parallel"], None),
        ("A3", "DeepSeek-V3", None, ["-tp", 16, "--speculative-config", MTP], None),
    ],
)
def test_well_known_models_at_their_real_widths(tmp_path, chip, name, w8a8, flags, most_in_a_layer):
    model = write_configuration(tmp_path, name, w8a8, num_hidden_layers=6)
    layer = assert_ours_does_no_more(model, "--chip", chip, *flags)["ours"]["layer"]
    assert most_in_a_layer in (None, len(layer))


@in_a_process
def timed(folder, side):
    return time_decoding(Workload([str(folder), "--max-model-len=128"], 2, 9), side, folder)


@pytest.mark.sweep
def test_what_is_timed_on_a_card_decodes_the_same_prompts_on_both_sides(tmp_path):
    model_of("qwen3").save_pretrained(tmp_path)
    baseline, ours = (timed(tmp_path, side) for side in ("baseline", "ours"))
    assert [len(each) for each in ours["tokens"]] == [64, 64] and ours["ms_per_token"] > 0
    assert [each[0] for each in ours["tokens"]] == [each[0] for each in baseline["tokens"]]

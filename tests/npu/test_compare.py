"""`ascend-compile compare`, from folders that hold only a configuration."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from ascend_compile.emulator.prices import HOST
from ascend_compile.errors import AscendCompileError
from ascend_compile.tools import compare as comparing
from ascend_compile.tools.compare import Workload, text, web_page
from benchmarks.configurations import write_configuration
from tests.npu.engines import model_of
from tests.npu.support import counted, environment_of_a_user

COMMAND = [str(Path(sys.executable).with_name("ascend-compile")), "compare"]
MTP = json.dumps({"method": "mtp", "num_speculative_tokens": 1})
SMALL = {"num_hidden_layers": 2, "vocab_size": 256, "max_position_embeddings": 4096}


def compare(*arguments):
    command = [*COMMAND, *map(str, arguments), "--json"]
    finished = subprocess.run(command, env=environment_of_a_user(), capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


def assert_ours_launches_no_more(sides):
    ours, best = sides["ours"], sides["best"]
    assert ours["launches"] + ours["host_launches"] <= best["launches"] + best["host_launches"]
    assert ours["host_updates"] == 0 < sides["baseline"]["host_updates"]
    assert ours["report"]["fallbacks"] == [] and "measured_ms" not in ours


def test_one_rank_of_a_dense_model_is_counted_and_modelled_on_three_sides(tmp_path):
    model = write_configuration(tmp_path / "<b>model", "Qwen3-8B", **SMALL)
    sides = compare(model, "-tp", 2, "--batch", 3, "--context", 4000, "--html", tmp_path / "page.html")
    assert_ours_launches_no_more(sides)
    (baseline, best, ours), page = sides.values(), (tmp_path / "page.html").read_text()
    assert list(sides) == ["baseline", "best", "ours"] and baseline["host_updates"] == 2
    assert best["changes"] == ["its QK-norm pass matching"] and len(best["layer"]) < len(baseline["layer"])
    assert len([name for name in ours["layer"] if not name.startswith("hccl::")]) == 9
    # This rank's half of each layer's weights and cache.
    assert ours["bytes_moved"] == pytest.approx(2 * (193e6 + 3 * 4000 * 2048), rel=0.03)
    for each in sides.values():
        step, card, host = each["modelled_ms"].values()
        assert each["replays"] >= 1 and max(card, host) <= step <= card + host
    # Stock gives attention its lengths from the host, and ours reads them on the card.
    attention = [each["modelled_ms_by_part"]["card"]["Attention"] for each in (baseline, ours)]
    assert attention[0] <= attention[1] < 1.2 * attention[0]
    assert ">attend_tiles<" in page and "&lt;b&gt;model" in page and "<b>model" not in page
    assert "<h1>Modelled, backend" in page and page.count("<div class='lane card'>") == 2


@pytest.mark.sweep
def test_stock_at_its_best_replays_a_mixed_step_that_its_host_would_limit(tmp_path):
    model = write_configuration(tmp_path, "Qwen3-30B-A3B", **SMALL | {"num_hidden_layers": 6})
    flags = ["-tp", 4, "--enable-expert-parallel", "-cc.cudagraph_mode=FULL_DECODE_ONLY"]
    baseline, best, ours = compare(model, *flags, "--step", "mixed", "--batch", 4, "--tokens", 100).values()
    assert baseline["replays"] == 0 and baseline["modelled_ms"]["host"] > 2 * baseline["modelled_ms"]["card"]
    assert best["replays"] == 1 and "the graph mode FULL" in best["changes"]
    assert best["modelled_ms"]["step"] < baseline["modelled_ms"]["step"] / 2
    assert "vllm::moe_forward" in best["blocks_in_layer"] and best["modelled_ms_by_part"]["blocks"]["vllm::moe_forward"]
    assert not any("moe" in block or "experts" in block for block in ours["blocks_in_layer"])


@pytest.mark.sweep
def test_stock_at_its_best_has_vllm_s_own_code_for_a_model_from_transformers(tmp_path):
    baseline, best, _ = compare(write_configuration(tmp_path, "Llama-3.1-8B", num_hidden_layers=12)).values()
    assert best["changes"] == ["the architecture MistralForCausalLM"]
    assert "triton::_triton_rope" in set(best["layer"]) - set(baseline["layer"])


@pytest.mark.sweep
def test_stock_at_its_best_has_its_flash_backend_where_it_would_take_it(tmp_path):
    model = write_configuration(tmp_path / "model", "Qwen3-8B", **SMALL | {"num_hidden_layers": 8})
    head = transformers.LlamaConfig(
        **SMALL | {"num_hidden_layers": 1}, architectures=["LlamaForCausalLMEagle3"], draft_vocab_size=256
    )
    head.save_pretrained(tmp_path / "draft")
    draft = {"method": "eagle3", "model": str(tmp_path / "draft"), "num_speculative_tokens": 2}
    workload = Workload([model, "--speculative-config", json.dumps(draft)], batch=4)
    baseline, best = (counted(side, workload, "A3") for side in ("baseline", "best"))
    assert "flash-attn-npu installed" in baseline["would_help"] and "flash::attention" in best["layer"]
    assert best["host_updates"] == 0 < baseline["host_updates"]


@pytest.mark.sweep
def test_a_step_has_one_time_and_waits_for_the_card_without_asynchronous_scheduling(tmp_path):
    model = write_configuration(tmp_path, "Qwen3-8B", **SMALL | {"num_hidden_layers": 8})
    first, again, in_turn = (
        counted("baseline", Workload([model, *flags]))["modelled_ms"] for flags in ([], [], ["--no-async-scheduling"])
    )
    assert first == again and first["step"] == pytest.approx(max(first["card"], first["host"]), rel=0.02)
    assert in_turn["step"] > in_turn["card"] + HOST["step"] / 1000


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("chip", "name", "w8a8", "flags", "launches_in_a_layer"),
    [
        ("A2", "Qwen3-8B", None, [], 9),
        ("A3", "Qwen3-32B", "static", [], 10),
        ("A2", "Qwen3-32B", "dynamic", [], 10),
        ("A3", "Qwen3-30B-A3B", None, [], None),
        ("A2", "DeepSeek-V3", "dynamic", ["-tp", 16, "--enable-expert-parallel"], None),
        ("A3", "DeepSeek-V3", None, ["-tp", 16, "--speculative-config", MTP], None),
    ],
)
def test_well_known_models_at_their_real_widths(tmp_path, chip, name, w8a8, flags, launches_in_a_layer):
    sides = compare(write_configuration(tmp_path, name, w8a8, num_hidden_layers=6), "--chip", chip, *flags)
    assert_ours_launches_no_more(sides)
    assert launches_in_a_layer in (None, len(sides["ours"]["layer"]))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model", "step", "flags"), [("qwen3", "mixed", []), ("qwen3_moe", "decode", ["-dp", "2", "-ep"])]
)
def test_a_card_is_timed_even_when_counting_fails(tmp_path, monkeypatch, model, step, flags):
    def not_installed(*_, **__):
        raise AscendCompileError("The emulator is not installed.")

    # The card of this process stands in for a real one.
    assert "ASCEND_COMPILE_EMULATED_SOC" in os.environ
    monkeypatch.setattr(comparing.installation, "environment", not_installed)
    model_of(model).save_pretrained(tmp_path)
    workload = Workload([str(tmp_path), "--max-model-len=128", "--max-num-seqs=4", *flags], 2, 80, step, 7)
    sides = comparing.compare(workload, "A2", on_card=True)
    baseline, ours = sides["baseline"], sides["ours"]
    assert ours["measured_ms"] > 0 and ours["ms_per_token"] > 0 and min(map(len, ours["tokens"])) >= 56
    assert [each[0] for each in ours["tokens"]] == [each[0] for each in baseline["tokens"]]
    ours["report_on_card"]["fallbacks"].append(
        {"op": "triton_attention", "reason": "was dropped at start-up: it is slow"}
    )
    for shown in (text.as_text("Model", sides), web_page.as_html("Model", "vllm serve", sides)):
        assert (
            "Measured on the card" in shown and "is not installed" in shown and "triton_attention was dropped" in shown
        )
    assert f"| vllm-ascend | {text.milliseconds(baseline['measured_ms'])} |" in text.for_an_issue(sides, {})


@pytest.mark.parametrize(
    ("best", "ours", "words"),
    [
        ((10, 10, 4), (9.5, 9.5, 2), ["1.05x", "a gain inside the error", "the card for both"]),
        ((20, 10, 20), (10, 10, 2), ["2.00x", "a gain beyond the error", "the host for it, and the card for us"]),
        ((10, 10, 4), (20, 12, 9), ["0.50x", "a loss beyond the error", "the host and the card in turn for us"]),
        ((40, 10, 40), (30, 10, 30), ["1.33x ± 0.67", "a gain inside the error", "the host for both"]),
        ((10, 10, 4), (10.01, 10, 2), ["1.00x", "no difference"]),
    ],
)
def test_the_verdict_gives_the_gain_its_error_and_the_limit(best, ours, words):
    sides = {
        side: {
            "modelled_ms": dict(zip(("step", "card", "host"), times, strict=True)),
            "modelled_ms_by_part": {"host": {"Launches": max(times[2] - 12, 0)}},
        }
        for side, times in {"best": best, "ours": ours}.items()
    }
    verdict = text.verdict(sides)
    assert verdict.startswith("Modelled") and "±" in verdict and all(each in verdict for each in words)


@pytest.mark.parametrize("start", [[], ["vllm", "serve"]])
def test_the_command_is_shown_without_its_secrets(start):
    flags = ["a model", "--api-key", "one", "two", "-tp", "2", "--hf_token=three", "--hf-overrides", "{}"]
    assert text.serve_command(start + flags) == "vllm serve 'a model' -tp 2 --hf-overrides '{}'"

"""vllm-ascend's block of experts, opened into our graph, on one and on two ranks. transformers judges the tokens."""

import json
from functools import partial

import pytest

from ascend_compile.emulator.installation import SOC_NAMES
from ascend_compile.options import EMULATED_CHIP_VARIABLE
from tests.npu import engines, int4_experts
from tests.npu.engines import TOLERANCE, engine, generate, in_a_process, launches_of_a_layer, model_of
from tests.npu.test_engine_experts import FOR_GPT_OSS, gpt_oss, qwen3_moe, sweep, with_the_ranks_experts_swapped
from tests.npu.test_engine_quantized import is_within_bounds
from tests.npu.test_engine_ranks import on_two_ranks
from tests.vllm import w8a8
from tests.vllm.engines import errors

# Steps of an odd and an even number of tokens, and of fewer tokens than there are ranks.
ROUNDS = [[(9, 3), (4, 5)], [(20, 2)]]
OVERLAP = {"additional_config": {"multistream_overlap_shared_expert": True}}
EP = {"enable_expert_parallel": True}
SP = {**EP, "additional_config": {"enable_flashcomm1": True}}
ROUTER = ["aten::mm.dtype", "npu::npu_moe_gating_top_k"]
ROUTED = [*ROUTER, "npu::npu_moe_init_routing_v2", "npu::npu_grouped_matmul"]
COMBINE = ["npu::npu_grouped_matmul", "npu::npu_moe_finalize_routing"]
MLP = ["aten::matmul", "npu::npu_swiglu", "aten::matmul"]


def deepseek_v3():
    """Both layers have routed and shared experts, and the routed ones are scaled."""
    return model_of("deepseek_v3", first_k_dense_replace=0, moe_intermediate_size=128, routed_scaling_factor=2.5)


def between_the_norms(layer):
    first, second = (index for index, name in enumerate(layer) if "add_rms_norm" in name)
    return layer[first + 1 : second]


def without_shared_experts(model):
    """A broken control. It changes `model`."""
    model.model.layers[-1].mlp.shared_experts.down_proj.weight.zero_()
    return model


@in_a_process
def test_the_scale_and_the_shared_experts_cost_the_combine_no_launch(tmp_path):
    with engine(model := deepseek_v3(), tmp_path, max_num_seqs=2, max_model_len=256, **OVERLAP) as llm:
        report, _ = engines.assert_decodes_with_no_host_update(llm, model, route=None, rounds=ROUNDS)
        served, layer = generate(llm, ROUNDS), launches_of_a_layer(llm)
    assert report["fused"].items() >= {"moe": 2, "expert_combine": 2}.items()
    assert between_the_norms(layer) == [*MLP, *ROUTED, "npu::npu_swiglu", *COMBINE]
    assert errors(served, without_shared_experts(model)).max() > TOLERANCE


@pytest.mark.sweep
@pytest.mark.parametrize("bits", [8, 4])
@in_a_process
def test_experts_on_int8_rows_are_counted_by_their_sort(tmp_path, bits):
    quantise = w8a8.quantise if bits == 8 else partial(int4_experts.quantise, scheme=int4_experts.W4A8)
    quantise(model := qwen3_moe(), tmp_path / "model")
    with engine(model, tmp_path, max_num_seqs=2, max_model_len=256) as llm:
        served, layer = generate(llm, ROUNDS), launches_of_a_layer(llm)
    assert is_within_bounds(errors(served, model))
    assert not is_within_bounds(errors(served, with_the_ranks_experts_swapped(model)))
    fused = f"_C_ascend::grouped_matmul_swiglu_quant_{'weight_nz' if bits == 8 else 'v2'}"
    assert between_the_norms(layer) == [*ROUTED[:-1], fused, *COMBINE], layer


@pytest.mark.sweep
@in_a_process
def test_the_block_stays_whole_where_the_pass_is_disabled(tmp_path):
    options = {"disable_passes": ["moe"]}
    with engine(model := qwen3_moe(), tmp_path, options=options, max_num_seqs=2, max_model_len=256) as llm:
        report, seen = engines.assert_decodes_with_no_host_update(llm, model, rounds=ROUNDS)
    assert "moe" not in report["fused"] and seen["npu::npu_moe_token_unpermute"]


@pytest.mark.sweep
@pytest.mark.parametrize("make", [qwen3_moe, deepseek_v3])
@in_a_process
def test_a_ge_graph_holds_the_opened_block(tmp_path, make):
    settings = {"options": {"graph_mode": "ge"}, "num_gpu_blocks_override": 16, "max_num_seqs": 2, "max_model_len": 256}
    with engine(model := make(), tmp_path, **settings) as llm:
        served, (report,) = generate(llm, ROUNDS), llm.collective_rpc("ascend_report")
    assert errors(served, model).max() < TOLERANCE < errors(served, with_the_ranks_experts_swapped(model)).max()
    assert report["fused"]["moe"] == 2 and report["fallbacks"] == [], report


_ON_TWO_RANKS = """
import json, sys, torch
from pathlib import Path
from tests.npu import test_engine_expert_block as tests

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    tests.serve_on_two_ranks(Path(sys.argv[1]), *json.loads(sys.argv[2]))
"""


def serve_on_two_ranks(folder, make, settings):
    settings = {"tensor_parallel_size": 2, "max_num_seqs": 2, "max_model_len": 256, **settings}
    with engine(model := globals()[make](), folder, **settings) as llm:
        served, reports = generate(llm, ROUNDS), llm.collective_rpc("ascend_report")
    assert errors(served, model).max() < TOLERANCE < errors(served, with_the_ranks_experts_swapped(model)).max()
    assert [each["fallbacks"] for each in reports] == [[], []], reports
    (folder / "notes.json").write_text(json.dumps(reports[0]["notes"]))


def last_replay(record):
    events = [json.loads(line) for line in record.read_text().splitlines()]
    start = max(index for index, each in enumerate(events) if each["kind"] == "replay")
    own = (each for each in events[start:] if each["pid"] == events[start]["pid"])
    return [each["name"] for each in own if each["kind"] == "replayed_launch"]


def last_block(launches):
    *_, first, second = (index for index, name in enumerate(launches) if "add_rms_norm" in name)
    return launches[first + 1 : second]


ALL_REDUCE = "hccl::all_reduce"


@pytest.mark.parametrize(
    ("make", "chip", "settings", "collectives", "note"),
    [
        sweep(deepseek_v3, "A3", EP, [ALL_REDUCE], "chooses at each step", name="dispatch and shared experts"),
        sweep(
            deepseek_v3,
            "A3",
            {**EP, "additional_config": {"enable_fused_mc2": 1}},
            [ALL_REDUCE],
            "chooses at each step",
            name="fused dispatch",
        ),
        sweep(qwen3_moe, "A3", EP, ["hccl::all_gather"], "chooses at each step", name="dispatch"),
        sweep(deepseek_v3, "A2", {**EP, **OVERLAP}, [ALL_REDUCE], None, name="all-gather and shared experts"),
        sweep(deepseek_v3, "A2", {}, [ALL_REDUCE], None, name="tensor parallelism alone"),
        sweep(gpt_oss, "A2", {**EP, **FOR_GPT_OSS}, [ALL_REDUCE], None, name="gpt-oss"),
        sweep(qwen3_moe, "A2", SP, None, None, name="sequence parallelism"),
        sweep(
            deepseek_v3,
            "A2",
            {**EP, "additional_config": {"enable_shared_expert_dp": True}},
            None,
            None,
            name="replicated shared experts",
        ),
    ],
)
def test_two_tensor_parallel_ranks(tmp_path, monkeypatch, make, chip, settings, collectives, note):
    monkeypatch.setenv(EMULATED_CHIP_VARIABLE, chip)
    monkeypatch.setenv("ASCEND_COMPILE_EMULATED_SOC", SOC_NAMES[chip])
    assert len(on_two_ranks(_ON_TWO_RANKS, tmp_path, json.dumps([make.__name__, settings]))) == 2
    notes = [each for each in json.loads((tmp_path / "notes.json").read_text()) if "experts stay" in each]
    assert [note in each for each in notes] == [True] * bool(note), notes
    if collectives:
        launches = last_replay(tmp_path / "record.jsonl")
        assert [name for name in last_block(launches) if "hccl" in name] == collectives
        assert "aten::clone" not in launches and "aten::copy_" not in last_block(launches)[-4:], launches

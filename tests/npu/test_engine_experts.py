"""Expert parallelism over two data-parallel ranks in the real vllm-ascend engine, judged by transformers."""

import os

import pytest
import torch

from ascend_compile import emulator
from ascend_compile.emulator.installation import SOC_NAMES
from ascend_compile.options import EMULATED_CHIP_VARIABLE
from tests.npu import int4_experts
from tests.npu.engines import TOLERANCE, engine, generate, model_of
from tests.npu.test_engine_quantized import is_within_bounds
from tests.npu.ties import without_ties
from tests.vllm import w8a8
from tests.vllm.engines import errors

DISPATCH, FUSED = "npu::npu_moe_distribute_dispatch_v2", "_C_ascend::dispatch_ffn_combine"
STOCK = {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}
DECODE_ONLY = {"compilation": {"cudagraph_mode": "FULL_DECODE_ONLY"}}
FUSING = {"additional_config": {"enable_fused_mc2": 1}}
UNFUSED_SWIGLU = {"additional_config": {"ascend_fusion_config": {"fusion_ops_gmmswigluquant": False}}}
# vLLM would capture larger sizes for this model, and vllm-ascend copies its whole cache in each step that is no replay.
FOR_GPT_OSS = {"compilation": {"cudagraph_capture_sizes": [1, 2]}, "num_gpu_blocks_override": 16}
# An A3 dispatches no fewer than 1024 channels.
WIDE = {"hidden_size": 1024, "initializer_range": 0.02}
# First one rank is idle. Then the ranks have different numbers of requests, which end at different steps.
ROUNDS = [[[(9, 4)], [(5, 3)]], [[], [(1, 6), (20, 4)]]]


def qwen3_moe():
    return without_ties(model_of("qwen3_moe", moe_intermediate_size=128, **WIDE))


def deepseek_v3():
    return model_of("deepseek_v3", first_k_dense_replace=1, moe_intermediate_size=128)


def gpt_oss():
    """Each token takes all the experts, so no choice can tie."""
    sizes = {"num_experts_per_tok": 4, "intermediate_size": 64, "head_dim": 64, "sliding_window": 128}
    return model_of("gpt_oss", attention="eager", **WIDE, **sizes)


def serve_a_rank(rank, folder, port, settings):
    ranks = {"RANK": rank, "RANK_LOCAL": rank, "SIZE": 2, "MASTER_IP": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({f"VLLM_DP_{name}": str(value) for name, value in ranks.items()})
    torch.set_num_threads(1)
    settings = {"enable_expert_parallel": True, "max_num_seqs": 2, "max_model_len": 256, **settings}
    # The worker stays in this process, whose events are recorded.
    settings["distributed_executor_backend"] = "uni"
    # The checkpoint is in the folder already, and the test holds its reference.
    with torch.no_grad(), engine(torch.nn.Module(), folder, **settings) as llm, emulator.recording() as events:
        served = generate(llm, ROUNDS[rank])
    torch.save((served, {(event.kind, event.name) for event in events}), folder / f"rank{rank}.pt")


def served_by_two_ranks(chip, folder, monkeypatch, settings):
    """The requests of both ranks, and the kinds of events that both had."""
    from vllm.utils.network_utils import get_open_port

    monkeypatch.setenv(EMULATED_CHIP_VARIABLE, chip)
    monkeypatch.setenv("ASCEND_COMPILE_EMULATED_SOC", SOC_NAMES[chip])
    torch.multiprocessing.spawn(serve_a_rank, (folder, get_open_port(), settings), nprocs=2)
    served, seen = zip(*(torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in range(2)), strict=True)
    return served[0] + served[1], seen[0] & seen[1]


def with_the_ranks_experts_swapped(model):
    """The broken control. It changes `model`."""
    down = model.model.layers[-1].mlp.experts.down_proj
    down.copy_(down.roll(len(down) // 2, 0))
    return model


def sweep(*case, name):
    return pytest.param(*case, id=name, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    ("make", "chip", "settings", "replayed"),
    [
        pytest.param(qwen3_moe, "A3", {}, DISPATCH, id="A3"),
        sweep(qwen3_moe, "A3", STOCK, DISPATCH, name="stock"),
        sweep(qwen3_moe, "A3", DECODE_ONLY, DISPATCH, name="all-to-all"),
        sweep(qwen3_moe, "A2", {}, "hccl::all_gather", name="A2"),
        sweep(qwen3_moe, "A3", FUSING, FUSED, name="fused"),
        sweep(deepseek_v3, "A3", {}, DISPATCH, name="DeepSeek"),
        sweep(gpt_oss, "A3", FOR_GPT_OSS, DISPATCH, name="gpt-oss"),
    ],
)
def test_two_ranks_share_their_experts(tmp_path, monkeypatch, make, chip, settings, replayed):
    (model := make()).save_pretrained(tmp_path / "model")
    served, seen = served_by_two_ranks(chip, tmp_path, monkeypatch, settings)
    assert errors(served, model.float()).max() < TOLERANCE < errors(served, with_the_ranks_experts_swapped(model)).max()
    assert ("replayed_launch", replayed) in seen
    # A prompt has more tokens than dispatch was sized for. Where we replay it, its tokens are gathered.
    is_launched = settings in (STOCK, DECODE_ONLY, FOR_GPT_OSS)
    assert (("launch", "hccl::all_to_all") in seen) == is_launched
    assert (("replayed_launch", "hccl::reduce_scatter") in seen) == (not is_launched and replayed != FUSED)
    assert any(kind == "host_update" for kind, _ in seen) == (settings is STOCK)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("settings", "replayed"),
    [({}, DISPATCH), (FUSING, FUSED), (UNFUSED_SWIGLU, "_C_ascend::npu_dequant_swiglu_quant")],
    ids=["dispatch", "fused", "unfused SwiGLU"],
)
def test_int8_experts_on_an_a3(tmp_path, monkeypatch, settings, replayed):
    w8a8.quantise(model := qwen3_moe(), tmp_path / "model")
    served, seen = served_by_two_ranks("A3", tmp_path, monkeypatch, settings)
    assert is_within_bounds(found := errors(served, model)), (found.mean(), found.max())
    assert not is_within_bounds(errors(served, with_the_ranks_experts_swapped(model)))
    assert ("replayed_launch", replayed) in seen


@pytest.mark.sweep
def test_w4a8_experts_on_an_a3(tmp_path, monkeypatch):
    int4_experts.quantise(model := qwen3_moe(), tmp_path / "model", int4_experts.W4A8)
    served, seen = served_by_two_ranks("A3", tmp_path, monkeypatch, {})
    assert is_within_bounds(found := errors(served, model)), (found.mean(), found.max())
    assert not is_within_bounds(errors(served, with_the_ranks_experts_swapped(model)))
    assert ("replayed_launch", DISPATCH) in seen


@pytest.mark.sweep
def test_int4_experts_on_an_a3(tmp_path, monkeypatch):
    int4_experts.quantise(model := qwen3_moe(), tmp_path / "model")
    served, seen = served_by_two_ranks("A3", tmp_path, monkeypatch, {})
    assert errors(served, model).max() < TOLERANCE < errors(served, with_the_ranks_experts_swapped(model)).max()
    assert ("replayed_launch", DISPATCH) in seen

"""The first start times our plan against stock's calls by the card's clock, and each size is served by the faster."""

import signal
import subprocess
import sys
from unittest import mock

import pytest

from ascend_compile import emulator
from ascend_compile.tools.compare import Workload
from benchmarks.configurations import write_configuration
from tests.npu import support
from tests.npu.engines import TOLERANCE, counted, engine, generate, in_a_process, model_of, worst_error
from tests.npu.test_engine_ranks import on_two_ranks
from tests.npu.test_engine_steps import model_and_drafts

sweep = pytest.mark.sweep
SMALL = {"options": {"race": True}, "max_num_seqs": 4, "max_num_batched_tokens": 64, "max_model_len": 512}
# The batch shrinks through each captured size.
ROUNDS = [[(9, 8), (3, 6), (5, 4), (7, 4)], [(40, 2)]]


def slow_down(is_slow):
    """Each launch of a Triton kernel that `is_slow` picks by its name and operands takes 2,000 times as long."""
    from ascend_compile.emulator import costs

    cost_of = costs.cost_of

    def slower(name, operands, *args, **kwargs):
        with mock.patch.object(costs, "_SLOWDOWN", 2000 if is_slow(name, operands) else 1):
            return cost_of(name, operands, *args, **kwargs)

    costs.cost_of = slower


def winners(llm):
    (report,) = llm.collective_rpc("ascend_report")
    return {(each["step"], each["tokens"]): each["kept"] for each in report["races"]}


def served(llm, model):
    with counted() as seen, emulator.recording() as events:
        assert worst_error(generate(llm, ROUNDS), model) < TOLERANCE
    return seen, {each.name for each in events}


@sweep
@pytest.mark.parametrize("kind", ["qwen3", "deepseek_v3", "qwen3_moe", "eagle"])
@in_a_process
def test_by_default_our_plan_is_kept(tmp_path, kind):
    model, drafting = model_and_drafts(kind, tmp_path)
    with engine(model, tmp_path, speculative_config=drafting, **SMALL) as llm:
        kept = winners(llm)
        # A launched step of MLA has no kernel of ours, and the tie goes to stock.
        launched = "stock's attention and kernels" if kind == "deepseek_v3" else "stock's attention"
        assert kept.pop(("a launched step", 64)) == launched and set(kept.values()) == {"ours"}, kept
        assert served(llm, model)[0]["host_update"] == 0


@in_a_process
def with_attention_slow_for_two_requests(folder):
    slow_down(lambda name, operands: name == "triton::attend_tiles" and len(operands["query"]) == 2)
    with emulator.recording() as events, engine(model := model_of("qwen3"), folder, **SMALL) as llm:
        updates_at_start_up = sum(each.kind == "host_update" for each in events)
        return winners(llm), served(llm, model)[0], updates_at_start_up


def test_only_the_size_at_which_our_attention_is_slow_goes_to_stock(tmp_path):
    kept, seen, _ = with_attention_slow_for_two_requests(tmp_path)
    lost = {step for step, name in kept.items() if name != "ours"}
    assert lost == {("a decode step", 2), ("a launched step", 64)} and len(kept) == 6
    assert seen["host_update"] == 2 * 2 and seen["triton::attend_tiles"] == 2 * (seen["replay"] - 2)


@sweep
def test_a_later_start_races_nothing_and_serves_the_same(tmp_path):
    first, later = (with_attention_slow_for_two_requests(tmp_path) for _ in range(2))
    assert later[:2] == first[:2] and later[2] == 0 < first[2]


@sweep
@pytest.mark.parametrize(("kind", "slow"), [("qwen3", "triton::"), ("qwen3", "rope"), ("mtp", "triton::")])
@in_a_process
def test_slow_kernels_are_not_served(tmp_path, kind, slow):
    slow_down(lambda name, _: slow in name)
    model, drafting = model_and_drafts(kind, tmp_path)
    with engine(model, tmp_path, speculative_config=drafting, **SMALL) as llm:
        seen, launched = served(llm, model)
        assert "triton::rope_and_cache" not in launched
        # In a decode step RoPE is a part of our attention.
        assert ("triton::attend_tiles" in launched, seen["host_update"] == 0) == (slow == "rope",) * 2


@sweep
@pytest.mark.parametrize("factor", [3, 200])
def test_with_slow_kernels_every_step_is_within_2_percent_of_the_better_side(tmp_path, factor):
    folder = write_configuration(tmp_path, "Qwen3-8B", num_hidden_layers=16)
    workload = Workload([folder], 8, tokens=248, more_steps=("mixed", "prefill"))
    unraced = Workload(
        [folder, '-cc.inductor_compile_config={"ascend": {"race": false}}'],
        8,
        tokens=248,
        more_steps=("mixed", "prefill"),
    )

    def milliseconds(side, workload):
        figures = support.counted(side, workload, slow_kernels=factor)
        return [each["modelled_ms"]["step"] for each in (figures, *figures["more_steps"])]

    sides = milliseconds("ours", workload), milliseconds("ours", unraced), milliseconds("baseline", workload)
    assert all(raced <= 1.02 * min(others) for raced, *others in zip(*sides, strict=True)), sides


_ON_TWO_RANKS = """
import sys
from pathlib import Path
from tests.npu import engines, test_engine_races

test_engine_races.slow_down(lambda name, _: name == "triton::attend_tiles")

if __name__ == "__main__":
    model, settings = engines.model_of("qwen3"), {"tensor_parallel_size": 2, **test_engine_races.SMALL}
    with engines.engine(model, Path(sys.argv[1]), **settings) as llm:
        assert engines.worst_error(engines.generate(llm, [[(9, 4)]]), model) < engines.TOLERANCE
        first, second = (report["races"] for report in llm.collective_rpc("ascend_report"))
        assert first == second and "ours" not in {each["kept"] for each in first}, first
"""


@sweep
def test_two_ranks_race_together_and_serve_the_same(tmp_path):
    assert len(on_two_ranks(_ON_TWO_RANKS, tmp_path)) == 2


_TRIAL = """
import os, sys, time
from pathlib import Path
from ascend_compile.integrations.vllm.ascend import verdicts

verdicts.LONGEST_TRIAL_SECONDS = 1
trials = {"hangs": lambda: time.sleep(600), "aborts": os.abort}
verdicts.verdict(Path(sys.argv[1]), "a kernel", (), verdicts.watched(trials[sys.argv[2]]))
"""


@sweep
@pytest.mark.parametrize(("fault", "status"), [("hangs", 1), ("aborts", -signal.SIGABRT)])
@in_a_process
def test_a_trial_that_ends_the_process_costs_one_start(tmp_path, fault, status):
    from ascend_compile.integrations.vllm.ascend import verdicts

    assert subprocess.run([sys.executable, "-c", _TRIAL, tmp_path, fault], check=False).returncode == status
    assert verdicts.verdict(tmp_path, "a kernel", (), lambda: None) == verdicts.UNFINISHED


@in_a_process
def test_what_is_held_against_a_kernel(tmp_path):
    import torch
    import torch_npu

    from ascend_compile.errors import AscendCompileError
    from ascend_compile.integrations.vllm.ascend import verdicts

    def verdict(name, *outcomes):
        return verdicts.verdict(tmp_path, name, (), mock.Mock(side_effect=outcomes))

    assert verdict("a passing error", RuntimeError("busy"), None) is None and verdict("a passing error") is None
    assert "memory is full" in verdict("memory", torch.OutOfMemoryError()) and verdict("memory", None) is None
    assert "ub overflow" in verdict("refused", *[RuntimeError("ub overflow")] * 2) == verdict("refused")
    with mock.patch.object(torch_npu.utils, "get_cann_version", lambda _: "a later release"):
        assert verdict("refused", None) is None
    with (
        mock.patch.object(torch, "ones", side_effect=RuntimeError),
        pytest.raises(AscendCompileError, match="Start again"),
    ):
        verdict("a device fault", RuntimeError("aicore exception"))
    assert "aicore exception" in verdict("a device fault")

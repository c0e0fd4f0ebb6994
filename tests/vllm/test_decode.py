"""Real and tiny models in the real engine, judged by transformers."""

import copy
import sys

import pytest
import torch
import transformers

from tests.models import tiny
from tests.support import counting, named_fusions
from tests.test_models import YARN
from tests.vllm.engines import assert_matches, engine, errors, metric, report, saved, serve, workload

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Too few blocks for four long requests, and too few tokens a step for a long prompt.
CRAMPED = {"block_size": 16, "num_gpu_blocks_override": 9, "max_num_batched_tokens": 24, "enable_prefix_caching": True}


def assert_serves_a_hard_workload(llm, reference):
    with counting() as counts:
        served = serve(llm, workload(reference.config.vocab_size))
    assert_matches(served, reference)
    assert metric(llm, "num_preemptions") > 0 and metric(llm, "prefix_cache_hits") > 0
    assert counts["replays"] > 30
    assert counts["compiles"] == counts["cache_hits"] == counts["captures"] == counts["host_updates"] == 0


def test_smollm2_gives_transformers_log_probabilities():
    with engine(SMOL, **CRAMPED) as llm:
        assert_serves_a_hard_workload(llm, transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32))
        fused = {"rms_norm": 61, "add_rms_norm": 60, "rope": 60, "gated_activation": 30, "attention_kv_write": 30}
        assert named_fusions(report(llm)) == fused
        assert report(llm)["fallbacks"] == report(llm)["refused"] == []


@pytest.mark.parametrize(
    ("family", "fusions"),
    [
        ("deepseek_v3", {"mla_absorb": 2, "mla_prolog": 2, "moe": 1}),
        pytest.param("deepseek_v2", {"mla_absorb": 2, "mla_prolog": 2, "moe": 1}, marks=pytest.mark.sweep),
        pytest.param("qwen3_moe", {"attention_kv_write": 2, "moe": 2}, marks=pytest.mark.sweep),
    ],
)
def test_mla_and_experts_decode_from_full_graphs(family, fusions, tmp_path):
    model = tiny(family, **({"rope_parameters": YARN} if family == "deepseek_v3" else {}))
    with engine(saved(model, tmp_path), **CRAMPED) as llm:
        assert_serves_a_hard_workload(llm, model)
        assert report(llm)["fused"].items() >= fusions.items() and report(llm)["fallbacks"] == []


class TestNativeGraph:
    @pytest.fixture(scope="class")
    def model(self):
        return tiny("qwen3")

    @pytest.fixture(scope="class")
    def llm(self, model, tmp_path_factory):
        with engine(saved(model, tmp_path_factory.mktemp("qwen3")), **CRAMPED) as llm:
            yield llm

    def test_it_gives_transformers_log_probabilities(self, llm, model):
        assert_serves_a_hard_workload(llm, model)

    def test_layers_share_their_metadata_and_no_cache_is_copied(self, llm):
        inputs = report(llm)["graph_inputs"]
        for name in ("seq_lens", "query_start_loc", "block_table", "slot_mapping"):
            assert sum(each.startswith(name) for each in inputs) == 1
        assert sum(each.endswith(("key_cache", "value_cache")) for each in inputs) == 4
        assert report(llm)["routes"]["paged_attention_kv_write"] == 2
        assert not any("copy_" in name or "clone" in name for name in report(llm)["aten_ops"])

    def test_one_graph_serves_every_context_length(self, llm, model):
        with counting() as counts:
            assert_matches(serve(llm, [(0, [5], 120)]), model)
        assert counts["replays"] >= 119
        assert counts["compiles"] == counts["captures"] == counts["host_updates"] == 0

    def test_sampling_runs_no_interpreted_kernel(self, llm, model, monkeypatch):
        from triton.runtime.interpreter import GridExecutor

        monkeypatch.setattr(GridExecutor, "__call__", lambda self, *_, **__: pytest.fail(f"{self.fn} was interpreted"))
        sampling = {
            "temperature": 0.8,
            "top_p": 0.9,
            "top_k": 40,
            "min_p": 0.01,
            "repetition_penalty": 1.1,
            "presence_penalty": 0.1,
            "logit_bias": {3: 1.0},
            "min_tokens": 2,
            "prompt_logprobs": 1,
            "seed": 7,
        }
        requests = workload(256, count=3)
        together, alone = serve(llm, requests, **sampling), serve(llm, requests[:1], **sampling)
        assert_matches(together, model)
        assert together[0][1].token_ids == alone[0][1].token_ids != serve(llm, requests[:1])[0][1].token_ids


def python_calls_of_a_decode_step(llm):
    from vllm import SamplingParams

    core, calls = llm.llm_engine, []
    core.add_request(
        "probe", {"prompt_token_ids": [3, 4, 5]}, SamplingParams(temperature=0, max_tokens=9, ignore_eos=True)
    )
    for _ in range(4):
        core.step()
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_qualname) if event == "call" else None)
    try:
        core.step()
    finally:
        sys.setprofile(None)
    while core.has_unfinished_requests():
        core.step()
    return calls


@pytest.mark.parametrize("depths", [(1, 2), pytest.param((2, 12), marks=pytest.mark.sweep)])
def test_a_decode_step_makes_the_same_python_calls_however_many_layers(tmp_path, depths):
    calls = []
    for layers in depths:
        with engine(
            saved(tiny("mistral", num_hidden_layers=layers, sliding_window=None), tmp_path / str(layers)),
            disable_log_stats=True,
        ) as llm:
            calls.append(python_calls_of_a_decode_step(llm))
    assert "CpuGraph.replay" in calls[0]
    assert calls[0] == calls[1]


def test_control_with_lengths_frozen_into_the_graph_the_tokens_go_wrong(tmp_path, monkeypatch):
    from vllm.platforms import current_platform  # noqa: F401 - selects the platform

    from ascend_compile.integrations.vllm.cpu_platform.adapter import CpuLayer

    lengths = CpuLayer.lengths
    monkeypatch.setattr(CpuLayer, "lengths", lambda layer: torch.tensor(lengths(layer).tolist()))
    model = tiny("qwen3")
    with engine(saved(model, tmp_path)) as llm:
        ((prompt, completion),) = served = serve(llm, [(0, [5, 6, 7], 20)])
    assert errors(served, model).max() > 0.5
    assert (
        list(completion.token_ids)
        != model(torch.tensor([prompt + list(completion.token_ids)])).logits[0, 2:-1].argmax(-1).tolist()
    )


def test_bfloat16_multi_head_attention_is_as_accurate_as_eager(tmp_path):
    model = tiny("llama", torch.bfloat16, num_key_value_heads=4)
    with engine(saved(model, tmp_path), dtype="bfloat16", **CRAMPED) as llm:
        served = serve(llm, workload(256))
        assert report(llm)["fused"]["attention_kv_write"] == 2
    exact = copy.deepcopy(model).double()
    ours, eager = errors(served, exact), errors(served, exact, other=model)
    assert ours.mean() <= 1.1 * eager.mean() and ours.max() <= 2 * eager.max()


@pytest.mark.parametrize(
    "settings",
    [{"enforce_eager": True}, pytest.param({"compilation_config": {"backend": "inductor"}}, marks=pytest.mark.sweep)],
    ids=["eager", "inductor"],
)
def test_the_baselines_run_without_our_compiler(tmp_path, settings):
    model = tiny("qwen3", num_hidden_layers=1)
    with counting() as counts, engine(saved(model, tmp_path), **settings) as llm:
        assert_matches(serve(llm, workload(256, count=3)), model)
    assert not any(counts.values())

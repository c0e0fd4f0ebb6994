"""At default settings a step is one replay, whether it decodes, prefills, mixes both or drafts."""

import json
import sys

import pytest

from ascend_compile import emulator
from tests.npu.engines import (
    FLASH_PACKAGE,
    TOLERANCE,
    engine,
    generate,
    in_a_process,
    model_of,
    random_prompt,
    worst_error,
)
from tests.npu.soak import CRAMPED, SOMETIMES_RARE, assert_each_step_is_one_replay, assert_right_tokens, soak
from tests.npu.test_engine_ranks import on_two_ranks
from tests.npu.test_engine_speculation import eagle_head, with_mtp
from tests.vllm.engines import metric

sweep = pytest.mark.sweep


def model_and_drafts(kind, folder):
    if kind == "mtp":
        return with_mtp("deepseek_v3", folder)
    if kind == "eagle":
        eagle_head(folder / "draft")
        return model_of("llama"), {"method": "eagle", "model": str(folder / "draft"), "num_speculative_tokens": 3}
    return model_of(kind), None


# A chosen mode keeps vLLM's own sizes, which would end before a prompt's.
_FULL = {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [1, 2, 4, 8, 48, 96]}


@pytest.mark.parametrize(
    ("kind", "steps", "settings"),
    [
        ("qwen3", 20, {}),
        pytest.param("qwen3", 2000, {}, marks=sweep),
        pytest.param("qwen3", 100, {"async_scheduling": False}, marks=sweep),
        pytest.param("qwen3", 100, {"compilation": _FULL}, marks=sweep),
        *(pytest.param(kind, 60, {}, marks=sweep) for kind in ("qwen3_moe", "deepseek_v3", "eagle", "mtp")),
    ],
    ids=str,
)
@in_a_process
def test_a_soak_with_chunks_prefixes_preemptions_and_aborts(tmp_path, kind, steps, settings):
    model, drafting = model_and_drafts(kind, tmp_path)
    with engine(model, tmp_path, speculative_config=drafting, **CRAMPED, **settings) as llm:
        with emulator.recording() as events:
            # A draft model does not take the last block of a prefix from the cache.
            assert_right_tokens(soak(llm, steps, shared=256 if drafting else 128), model)
        assert_each_step_is_one_replay([each[:2] for each in events], 0.7 * steps)
        assert metric(llm, "prefix_cache_hits") and metric(llm, "num_preemptions")
        if kind == "mtp":
            assert 0 < metric(llm, "spec_decode_num_accepted_tokens") < metric(llm, "spec_decode_num_draft_tokens")
        # vLLM's own steps then take turns with ours, on the same state.
        with emulator.recording() as events:
            assert_right_tokens(soak(llm, min(steps // 2, 60), seed=1, options=SOMETIMES_RARE), model)
        booked = {each.kind for each in events if each.name == "triton::_post_update_kernel"}
        assert booked == {"launch", "replayed_launch"} and not any(each.kind == "host_update" for each in events)


SAMPLINGS = [
    {"temperature": 1.0},
    {"temperature": 0.7},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    {"temperature": 1.3, "top_p": 0.5},
    {"temperature": 0},
]


@in_a_process
def sampled_with_seeds(folder, backend, kind):
    """The layers add nothing, so that the logits are the same to the bit under any compiler."""
    from vllm import SamplingParams

    model, drafting = model_and_drafts(kind, folder)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_(), layer.mlp.down_proj.weight.zero_()
    settings = {"max_num_seqs": 5, "max_num_batched_tokens": 32, "max_model_len": 128, "speculative_config": drafting}
    with engine(model, folder, compilation={"backend": backend}, **settings) as llm, emulator.recording() as events:
        tokens = []
        for batch in (SAMPLINGS[:2], SAMPLINGS):
            wanted = [
                SamplingParams(seed=seed, max_tokens=4 + seed, ignore_eos=True, **each)
                for seed, each in enumerate(batch)
            ]
            prompts = [{"prompt_token_ids": random_prompt(5 + 9 * number)} for number in range(len(batch))]
            tokens += [list(each.outputs[0].token_ids) for each in llm.generate(prompts, wanted, use_tqdm=False)]
    return tokens, [each[:2] for each in events]


@pytest.mark.parametrize("kind", ["qwen3", pytest.param("eagle", marks=sweep)])
def test_a_seed_gives_the_tokens_that_it_gives_in_stock(tmp_path, kind):
    (stock, _), (ours, events) = (sampled_with_seeds(tmp_path, backend, kind) for backend in ("", "ascend"))
    assert ours == stock
    assert_each_step_is_one_replay(events, 8)
    assert ("replayed_launch", "npu::npu_top_k_top_p") in events


@sweep
@in_a_process
def test_flash_attention_s_schedule_is_made_between_the_inputs_and_the_graph(tmp_path):
    sys.path.append(FLASH_PACKAGE)
    with engine(model := model_of("qwen3"), tmp_path) as llm, emulator.recording() as events:
        assert worst_error(generate(llm), model) < TOLERANCE
    assert {each.kind for each in events if each.name == "triton::_post_update_kernel"} == {"replayed_launch"}
    assert "triton::attend_tiles" not in {each.name for each in events}


@sweep
@in_a_process
def test_a_chosen_mode_is_kept_and_start_up_says_what_it_costs(tmp_path):
    with engine(model := model_of("qwen3"), tmp_path, compilation={"cudagraph_mode": "FULL_DECODE_ONLY"}) as llm:
        with emulator.recording() as events:
            assert worst_error(generate(llm, [[(30, 4)]]), model) < TOLERANCE
        assert [each.kind for each in events if each.name == "triton::_post_update_kernel"][:2] == [
            "launch",
            "replayed_launch",
        ]
        assert any(
            "Without that setting it is one replay" in each for each in llm.collective_rpc("ascend_report")[0]["notes"]
        )


_SOAK = """
import json, os, sys, torch
from pathlib import Path
from tests.npu import engines, soak, test_engine_steps

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    folder, (kind, settings) = Path(sys.argv[1]), json.loads(sys.argv[2])
    model, drafting = test_engine_steps.model_and_drafts(kind, folder)
    with engines.engine(model, folder, speculative_config=drafting, **soak.CRAMPED, **settings) as llm:
        record = Path(os.environ["ASCEND_COMPILE_EMULATOR_RECORD"])
        start = len(record.read_text().splitlines())
        soak.assert_right_tokens(soak.soak(llm, 60), model)
        # The workers answer only once the last step, which was scheduled ahead, has ended.
        llm.collective_rpc("ascend_report")
        events = list(map(json.loads, record.read_text().splitlines()[start:]))
    assert len(ranks := {each["pid"] for each in events}) == 2
    for rank in ranks:
        own = [(each["kind"], each["name"]) for each in events if each["pid"] == rank]
        soak.assert_each_step_is_one_replay(own, 40)
"""


@sweep
@pytest.mark.parametrize(
    ("kind", "settings"), [("qwen3", {}), ("qwen3_moe", {"enable_expert_parallel": True}), ("mtp", {})], ids=str
)
def test_a_soak_on_two_ranks(tmp_path, kind, settings):
    on_two_ranks(_SOAK, tmp_path, json.dumps([kind, {"tensor_parallel_size": 2, **settings}]))

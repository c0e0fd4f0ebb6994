"""Serving features that vllm-ascend implements around our graphs."""

import random

import pytest
import torch

from tests.npu.engines import (
    TOLERANCE,
    assert_decodes_with_no_host_update,
    counted,
    engine,
    generate,
    in_a_process,
    model_of,
    worst_error,
)
from tests.npu.test_engine_decode import reload_other_weights
from tests.vllm.engines import metric, saved, word_tokenizer
from tests.vllm.test_changing_weights import adapter

ROUNDS = [[(9, 7), (130, 7)]]


@pytest.mark.sweep
@in_a_process
def test_an_embedding_is_the_same_with_a_cached_prefix(tmp_path):
    saved(word_tokenizer(), saved(model := model_of("qwen3"), tmp_path / "model"))
    prompts = [random.Random(0).choices(range(3, 256), k=size) for size in (5, 133)]
    settings = {"runner": "pooling", "convert": "embed", "enable_prefix_caching": True, "skip_tokenizer_init": False}
    with engine(model, tmp_path, **settings) as llm, counted() as seen:
        runs = [[llm.embed({"prompt_token_ids": each}, use_tqdm=False)[0] for each in prompts] for _ in range(2)]
        assert metric(llm, "prefix_cache_hits") >= 128
    expected = torch.stack([model.model(torch.tensor([each])).last_hidden_state[0, -1] for each in prompts])
    for outputs in runs:
        actual = torch.tensor([each.outputs.embedding for each in outputs])
        torch.testing.assert_close(actual, torch.nn.functional.normalize(expected), rtol=0, atol=0.01)
    assert seen["replay"] > 0 == seen["host_update"], seen


@in_a_process
def test_lora_adapters_share_a_batch(tmp_path):
    from vllm import SamplingParams

    model, targets = model_of("qwen3"), ("q_proj", "v_proj", "o_proj", "gate_proj", "down_proj")
    with engine(model, tmp_path, enable_lora=True, max_loras=2, max_num_seqs=4) as llm:
        requests, models = zip(
            (None, model), *(adapter(model, tmp_path, each, targets) for each in (1, 3)), strict=True
        )
        prompts = [{"prompt_token_ids": list(range(5, 14))}] * 3
        settings = SamplingParams(temperature=0, max_tokens=7, ignore_eos=True, logprobs=3)
        with counted() as seen:
            outputs = llm.generate(prompts, settings, lora_request=list(requests), use_tqdm=False)
    served = [(each.prompt_token_ids, each.outputs[0]) for each in outputs]
    assert (errors := [worst_error([each], merged) for each, merged in zip(served, models, strict=True)])
    assert max(errors) < 2 * TOLERANCE < worst_error(served[1:], model), errors
    assert seen["replay"] >= 5 and seen["host_update"] == 0


@pytest.mark.sweep
@in_a_process
def test_qwen3_next(tmp_path):
    """The race's dummy steps write recurrent states, which no request may then see."""
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = model_of("qwen3_next", **sizes)
    # vllm-ascend looks for it where the published checkpoints have it.
    factor = {"partial_rotary_factor": model.config.rope_parameters["partial_rotary_factor"]}
    settings = {"max_num_seqs": 2, "max_model_len": 512, "max_num_batched_tokens": 64, "hf_overrides": factor}
    with engine(model, tmp_path, options={"race": True}, **settings) as llm:
        with counted() as seen:
            assert (error := worst_error(generate(llm, ROUNDS), model)) < TOLERANCE, error
        (report,) = llm.collective_rpc("ascend_report")
    assert seen["host_update"] == 0 and seen["fla_npu::recurrent_gated_delta_rule"] >= 5, seen
    assert report["fused"]["rope_kv_write"] == 1 and report["races"], report
    assert all("Triton" in each["op"] for each in report["fallbacks"]), report["fallbacks"]


@pytest.mark.sweep
@in_a_process
def test_a_layerwise_connector_keeps_its_calls_in_piecewise_graphs(tmp_path):
    from vllm.config import KVTransferConfig

    connector = KVTransferConfig(
        kv_connector="RecordingConnector", kv_role="kv_both", kv_connector_module_path="tests.npu.connector"
    )
    with engine(model := model_of("qwen3"), tmp_path, kv_transfer_config=connector, max_num_seqs=2) as llm:
        from tests.npu.connector import CALLS

        CALLS.clear()
        with counted() as seen:
            assert worst_error(generate(llm, [[(9, 5)]]), model) < TOLERANCE
    assert [(call, layer) for layer in (0, 1) for call in ("load", "save")] * 5 == CALLS, CALLS
    # Each decode step has three pieces. The prompt is longer than any captured size.
    assert seen["replay"] == 4 * 3, seen


@pytest.mark.parametrize("family", ["gemma3_text", pytest.param("deepseek_v3", marks=pytest.mark.sweep)])
@in_a_process
def test_graphs_are_right_after_sleep_and_a_reload(tmp_path, family):
    sizes = {"layer_types": ["full_attention"] * 2} if family == "gemma3_text" else {}
    # vllm-ascend refuses to wake weights that are in the NZ format.
    settings = {"enable_sleep_mode": True, "additional_config": {"weight_nz_mode": 0}}
    with engine(model := model_of(family, **sizes), tmp_path, max_num_seqs=2, **settings) as llm:
        llm.sleep(level=1), llm.wake_up()
        assert_decodes_with_no_host_update(llm, model, None, rounds=ROUNDS)
        llm.sleep(level=2), llm.wake_up()
        reload_other_weights(llm, model)
        assert_decodes_with_no_host_update(llm, model, None, rounds=ROUNDS)

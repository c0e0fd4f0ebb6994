"""Chunked attention, ALiBi, quantised KV caches and sleep mode."""

import psutil
import pytest
import torch
import transformers

from tests.models import tiny
from tests.support import counting
from tests.vllm.engines import assert_replays_and_matches, engine, errors, report, saved, serve, workload


def test_llama_4_s_chunked_attention_and_experts_replay(tmp_path):
    with engine(saved(model := tiny("llama4_text"), tmp_path), max_num_batched_tokens=24) as llm:
        assert_replays_and_matches(llm, model, workload(256, 4))
        assert report(llm)["fused"]["moe"] == 2


def test_alibi(tmp_path):
    with engine(saved(model := tiny("bloom", attention="eager"), tmp_path)) as llm:
        assert_replays_and_matches(llm, model, workload(256, 4))


def _with_rounded_keys_and_values(dtype, own_scales):
    largest = 127 if dtype == torch.int8 else torch.finfo(dtype).max

    def rounded(x):
        scale = x.abs().amax(-1, keepdim=True) / largest if own_scales else 1
        return ((x / scale).round() if dtype == torch.int8 else x / scale).to(dtype).float() * scale

    def attend(module, query, key, value, *args, **kwargs):
        sdpa = transformers.AttentionInterface()["sdpa"]
        return sdpa(module, query, rounded(key), rounded(value), *args, **kwargs)

    transformers.AttentionInterface.register("rounded_for_tests", attend)
    return tiny("qwen3", attention="rounded_for_tests")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("int8_per_token_head", torch.int8),
        ("fp8", torch.float8_e4m3fn),
        pytest.param("fp8_e5m2", torch.float8_e5m2, marks=pytest.mark.sweep),
        pytest.param("fp8_per_token_head", torch.float8_e4m3fn, marks=pytest.mark.sweep),
    ],
)
def test_a_quantised_kv_cache_has_the_roundings_of_its_dtype(name, dtype, tmp_path):
    with engine(saved(tiny("qwen3"), tmp_path), kv_cache_dtype=name) as llm, counting() as counts:
        served, found = serve(llm, workload(256, 4)), report(llm)
    reference = _with_rounded_keys_and_values(dtype, name.endswith("per_token_head"))
    assert errors(served, reference).median() < 0.1 * errors(served, tiny("qwen3")).median()
    assert counts["replays"] > 30 and found["fallbacks"] == []


def test_sleep_frees_memory_and_the_graphs_are_right_after_waking(tmp_path):
    model, cache_bytes = tiny("deepseek_v3"), 200 << 20
    with engine(saved(model, tmp_path), enable_sleep_mode=True, kv_cache_memory_bytes=cache_bytes) as llm:
        assert_replays_and_matches(llm, model, workload(256, 2))
        awake = psutil.Process().memory_info().rss
        llm.sleep(level=1)
        assert awake - psutil.Process().memory_info().rss > 0.9 * cache_bytes
        llm.wake_up()
        assert_replays_and_matches(llm, model, workload(256, 2))

        llm.sleep(level=2)
        saved(other := tiny("deepseek_v3", seed=1), tmp_path)
        llm.wake_up()
        llm.collective_rpc("reload_weights")
        assert_replays_and_matches(llm, other, workload(256, 2))

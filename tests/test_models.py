"""Whole models through torch.compile."""

import copy
from collections import Counter

import pytest
import torch
import transformers

import ascend_compile
from examples import gpt_fast
from tests.models import randomise_norms, tiny, tiny_qwen2_vl
from tests.support import assert_as_accurate, compiled, counting, in_float64, named_fusions, run

LLAMA_FUSIONS = {"rms_norm": 5, "add_rms_norm": 4, "rope": 4, "gated_activation": 2, "attention_kv_write": 2}


def decode(forward, model, tokens):
    """The logits of each step, after an eager prefill of four tokens."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=16)
    model(tokens[:, :4], cache=cache)
    return torch.cat([forward(tokens[:, [step]], cache=cache).logits for step in range(4, tokens.shape[1])], dim=1)


def decode_report(model, batch=1, **options):
    cache = transformers.StaticCache(config=model.config, max_cache_len=16)
    tokens = torch.tensor([[5, 6, 7, 8]] * batch, device=model.device)
    model(tokens[:, :3], cache=cache)
    return ascend_compile.explain(model, options)(tokens[:, [3]], cache=cache).to_dict()


@pytest.mark.parametrize(("dtype", "attention"), [(torch.float32, "sdpa"), (torch.bfloat16, "eager")])
def test_a_transformers_decode_step_fuses_and_replays_at_every_length(dtype, attention):
    model, tokens = tiny("llama", dtype, attention=attention), torch.randint(3, 256, (2, 12))
    with counting() as counts:
        actual = decode(compiled(model, strict=True), model, tokens)
    assert (counts["compiles"], counts["captures"], counts["replays"], counts["host_updates"]) == (1, 1, 7, 0)
    assert_as_accurate(actual, decode(model, model, tokens), in_float64(model, tokens).logits[:, 4:])
    report = decode_report(model)
    assert named_fusions(report) == {**LLAMA_FUSIONS, **({"attention": 2} if attention == "eager" else {})}
    assert report["refused"] == report["fallbacks"] == []


_QWEN3 = {**LLAMA_FUSIONS, "rms_norm": 9, "qk_norm_rope": 4}
_DEEPSEEK = {"add_rms_norm": 4, "rope": 4, "gated_activation": 3, "mla_absorb": 2, "mla_prolog": 2, "moe": 1}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "fusions"),
    [
        ("qwen3", {}, _QWEN3),
        ("gemma3_text", {"layer_types": ["full_attention"] * 2}, {**_QWEN3, "rms_norm": 13}),
        ("qwen3_moe", {}, {**_QWEN3, "moe": 2}),
        ("deepseek_v3", {"rope_parameters": YARN}, {**_DEEPSEEK, "rms_norm": 9}),
        ("deepseek_v2", {}, {**_DEEPSEEK, "rms_norm": 7}),
    ],
)
def test_model_families_fuse_and_replay(family, settings, fusions):
    model, tokens = tiny(family, **settings), torch.randint(3, 256, (2, 12))
    with counting() as counts:
        actual = decode(compiled(model, strict=True), model, tokens)
    assert (counts["compiles"], counts["replays"]) == (1, 7)
    torch.testing.assert_close(actual, decode(model, model, tokens), rtol=1e-4, atol=1e-4)
    report = decode_report(model.bfloat16())
    assert (named_fusions(report), report["refused"], report["fallbacks"]) == (fusions, [], [])


@pytest.mark.slow
def test_a_sliding_window_cache_replays_though_it_counts_in_python():
    model = tiny("gemma3_text", sliding_window=10, layer_types=["sliding_attention", "full_attention"])
    tokens = torch.randint(3, 256, (2, 16))
    with counting() as counts:
        actual = decode(compiled(model, strict=True), model, tokens)
    # One graph for the first position, then one for each side of the window's end.
    assert (counts["compiles"], counts["replays"]) == (3, 7)
    torch.testing.assert_close(actual, decode(model, model, tokens), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_oss", {"layer_types": ["sliding_attention", "full_attention"]}),
        ("llama4_text", {}),
        ("gemma2", {}),
    ],
)
def test_sinks_softcaps_and_unusual_experts_are_fused(family, settings):
    model, tokens = tiny(family, attention="eager", **settings), torch.randint(3, 256, (2, 5))
    result = run(lambda tokens: model(tokens, use_cache=False).logits, tokens, chains=True)
    assert (result.ops["attention"], result.ops.get("moe", 0)) == (2, 2 * (family != "gemma2"))
    assert result.refusals("attention") == result.refusals("moe") == []
    torch.testing.assert_close(result.output, model(tokens).logits, rtol=1e-4, atol=1e-4)


def test_a_clip_vision_tower_fuses_its_quick_gelu():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**sizes, image_size=16, patch_size=4)).eval()
    pixels = torch.randn(2, 3, 16, 16)
    result = run(lambda pixels: tower(pixels).last_hidden_state, pixels)
    assert result.fused["quick_gelu"] == result.ops["linear_activation"] == 2 and result.report["fallbacks"] == []
    torch.testing.assert_close(result.output, tower(pixels).last_hidden_state, rtol=1e-4, atol=1e-4)


@pytest.mark.sweep
def test_qwen2_vl_fuses_its_tower_and_its_language_model():
    model, inputs = tiny_qwen2_vl()
    report = ascend_compile.explain(model)(**inputs).to_dict()
    # A host read breaks the graph inside each block of the tower, so the blocks share their graphs.
    tower = {"quick_gelu": 1, "rope": 2}
    assert Counter(report["fused"]) >= Counter(tower) + Counter(
        {"rms_norm": 5, "add_rms_norm": 4, "rope": 4, "gated_activation": 2}
    )
    torch.testing.assert_close(
        compiled(model, fullgraph=False)(**inputs).logits, model(**inputs).logits, rtol=1e-4, atol=1e-4
    )


def test_a_gpt_fast_decode_step_fuses_and_replays_at_every_length():
    shape = gpt_fast.Shape(layers=2, width=64, heads=4, kv_heads=2, hidden=96, vocabulary=128)
    model = randomise_norms(gpt_fast.Decoder(shape, batch=2, context=16)).bfloat16()
    eager, exact, function = copy.deepcopy(model), copy.deepcopy(model), compiled(model, strict=True)
    tokens = torch.randint(128, (2, 10))
    with counting() as counts:
        for position in torch.arange(10)[:, None]:
            truth = in_float64(exact, tokens[:, : position + 1], torch.arange(int(position) + 1))
            assert_as_accurate(function(tokens[:, position], position), eager(tokens[:, position], position), truth)
    assert (counts["compiles"], counts["replays"]) == (1, 9)
    assert named_fusions(ascend_compile.explain(model)(tokens[:, :1], torch.tensor([10])).to_dict()) == LLAMA_FUSIONS


@pytest.mark.parametrize("cache", ["static", "dynamic"])
def test_generate_with_left_padding_gives_eager_s_tokens(cache):
    model, prompts = tiny("llama"), torch.tensor([[0, 0, 9, 8, 7], [3, 4, 5, 6, 7]])
    settings = {"attention_mask": prompts != 0, "max_new_tokens": 8, "min_new_tokens": 8, "cache_implementation": cache}
    expected = model.generate(prompts, **settings)
    model.forward = compiled(model.forward, fullgraph=False)
    assert torch.equal(model.generate(prompts, **settings), expected)


def test_the_gpt_fast_example_runs(capsys):
    gpt_fast.main()
    assert "2 x attention_kv_write" in capsys.readouterr().out

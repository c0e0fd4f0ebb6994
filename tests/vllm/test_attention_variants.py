"""Windows, softcap, sinks, shared caches, cross-attention and pooling in the real engine, judged by transformers."""

import numpy as np
import pytest
import torch
import transformers

from tests.models import tiny
from tests.support import counting
from tests.vllm.engines import (
    ASCEND,
    assert_replays_and_matches,
    engine,
    metric,
    report,
    saved,
    word_tokenizer,
    workload,
)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {}),
        pytest.param(
            "gemma3_text",
            {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 128},
            marks=pytest.mark.sweep,
        ),
        ("gpt_oss", {}),
        ("gemma4_text", {}),
    ],
    ids=["softcap", "windows", "sinks", "shared caches and heads of 256 and 512"],
)
def test_variants_are_arguments_of_the_one_op(family, settings, tmp_path):
    model = tiny(family, attention="eager", **settings)
    with engine(saved(model, tmp_path), max_num_batched_tokens=24) as llm:
        assert_replays_and_matches(llm, model)
        routes = report(llm)["routes"]
    assert (routes["paged_attention_kv_write"], routes.get("paged_attention", 0)) == (
        2,
        model.config.num_hidden_layers - 2,
    )


def test_multi_head_prefills_are_padded_into_full_graphs(tmp_path):
    model, graphs = tiny("opt"), {**ASCEND, "cudagraph_mode": "FULL", "cudagraph_capture_sizes": [2, 8]}
    with engine(saved(model, tmp_path), compilation_config=graphs, enable_prefix_caching=False) as llm:
        prompts = [(3 * length, list(range(5, 5 + length)), 2) for length in range(1, 10)]
        _, counts = assert_replays_and_matches(llm, model, prompts)
    assert counts["replays"] == 17, "only the prompt of 9 tokens is above the largest size"


def test_whisper_decodes_from_full_graphs_with_cross_attention():
    from vllm import SamplingParams

    name, seconds = "openai/whisper-tiny", np.arange(16000, dtype=np.float32) / 16000
    model, processor = (
        transformers.WhisperForConditionalGeneration.from_pretrained(name),
        transformers.WhisperProcessor.from_pretrained(name),
    )
    sounds, start = (
        [np.sin(2 * np.pi * pitch * seconds * seconds) for pitch in (200, 900)],
        "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>",
    )
    with (
        engine(name, skip_tokenizer_init=False, max_model_len=448, max_num_batched_tokens=3000) as llm,
        counting() as counts,
    ):
        prompts = [{"prompt": start, "multi_modal_data": {"audio": (sound, 16000)}} for sound in sounds]
        outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True))
        assert report(llm)["routes"]["paged_attention"] == 4 and report(llm)["fallbacks"] == []
    assert counts["replays"] >= 6 and counts["host_updates"] == 0
    for sound, output in zip(sounds, outputs, strict=True):
        completion, features = output.outputs[0], processor(sound, sampling_rate=16000, return_tensors="pt")
        tokens = torch.tensor([output.prompt_token_ids + list(completion.token_ids)])
        expected = model(**features, decoder_input_ids=tokens).logits[0, -9:-1].log_softmax(-1)
        found = [each[token].logprob for each, token in zip(completion.logprobs, completion.token_ids, strict=True)]
        torch.testing.assert_close(torch.tensor(found), expected.max(-1).values, rtol=0, atol=5e-3)


def embeddings(llm, prompts):
    return torch.tensor([each.outputs.embedding for each in llm.embed(prompts, use_tqdm=False)])


def test_an_encoder_stays_bidirectional_in_piecewise_graphs():
    name, texts = (
        "sentence-transformers/all-MiniLM-L6-v2",
        ["A cat sat on the mat.", "Hello", "Graphs replay with padding."],
    )
    batch = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    hidden = transformers.AutoModel.from_pretrained(name)(**batch).last_hidden_state
    expected = torch.nn.functional.normalize((hidden * batch.attention_mask[..., None]).sum(1))
    graphs = {**ASCEND, "cudagraph_capture_sizes": [8, 32]}
    with engine(name, skip_tokenizer_init=False, compilation_config=graphs) as llm, counting() as counts:
        torch.testing.assert_close(embeddings(llm, texts), expected, rtol=0, atol=1e-5)
    assert counts["replays"] >= 7 and counts["host_updates"] == counts["compiles"] == 0


def test_a_causal_embedding_is_the_same_with_a_cached_prefix(tmp_path):
    model, prompts = tiny("qwen3"), [prompt for _, prompt, _ in workload(256, 4)[1::2]]
    expected = torch.stack([model.model(torch.tensor([each])).last_hidden_state[0, -1] for each in prompts])
    with (
        engine(
            saved(word_tokenizer(), saved(model, tmp_path)),
            skip_tokenizer_init=False,
            runner="pooling",
            convert="embed",
            enable_prefix_caching=True,
        ) as llm,
        counting() as counts,
    ):
        cold, warm = (embeddings(llm, [{"prompt_token_ids": each} for each in prompts]) for _ in range(2))
        assert metric(llm, "prefix_cache_hits") >= 64
    torch.testing.assert_close((cold, warm), (torch.nn.functional.normalize(expected),) * 2, rtol=0, atol=1e-5)
    assert counts["replays"] > 0

"""Speculative decoding, and recurrent layers. A draft model here guesses from the last token alone."""

import dataclasses
import json

import pytest
import safetensors.torch
import torch

from tests.models import tiny
from tests.vllm.engines import (
    assert_matches,
    assert_replays_and_matches,
    engine,
    logprobs,
    metric,
    report,
    saved,
    serve,
    word_tokenizer,
    workload,
)

DRAFTS = 3
# Prompts no longer than a step of drafts, which must not be taken for one.
SHORT_PROMPTS = [(step, list(range(9, 9 + length)), 30) for step, length in enumerate((1, 3, 4, 5))]


def guessable(family, **settings):
    """The last token often decides the next, though not always."""
    model = tiny(family, **settings)
    model.model.embed_tokens.weight.mul_(45)
    return model


def from_the_embedding(model):
    width = model.config.hidden_size
    return torch.cat((30 * torch.eye(width), torch.randn(width, width) / width), dim=1)


def add_weights(folder, last_layer, new_layer, extra, **config):
    """Copy the last layer as the draft's."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    copied = {name.replace(last_layer, new_layer): each.clone() for name, each in tensors.items() if last_layer in name}
    safetensors.torch.save_file(
        {**tensors, **copied, **{name: each.clone() for name, each in extra.items()}}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps({**json.loads((folder / "config.json").read_text()), **config}))


def ngram(folder):
    saved(model := guessable("qwen3"), folder)
    return model, {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}


def eagle(folder, **sizes):
    model, draft = guessable("llama", **sizes), tiny("llama", num_hidden_layers=1, seed=1, **sizes)
    saved(model, folder)
    draft.config.architectures = ["LlamaForCausalLM"]
    draft.config.save_pretrained(folder / "draft")
    weights = {
        name: each
        for name, each in draft.model.state_dict().items()
        if "layers" in name and "input_layernorm" not in name
    }
    weights["fc.weight"] = from_the_embedding(model) * torch.cat((model.model.norm.weight / 200, torch.ones(64) / 10))
    safetensors.torch.save_file(
        {name: each / (1 if name == "fc.weight" else 4) for name, each in weights.items()},
        folder / "draft/model.safetensors",
    )
    return model, {"method": "eagle", "model": str(folder / "draft")}


def deepseek_mtp(folder, family="deepseek_v3"):
    return add_mtp_layer(guessable(family), folder)


def add_mtp_layer(model, folder):
    extra = {
        "enorm": torch.ones(model.config.hidden_size),
        "hnorm": torch.ones(model.config.hidden_size),
        "eh_proj": from_the_embedding(model),
        "embed_tokens": model.model.embed_tokens.weight,
        "shared_head.norm": model.model.norm.weight,
        "shared_head.head": model.lm_head.weight,
    }
    extra = {f"model.layers.2.{name}.weight": each for name, each in extra.items()}
    add_weights(saved(model, folder), "model.layers.1.", "model.layers.2.", extra, num_nextn_predict_layers=1)
    return model, {"method": "mtp"}


def qwen3_next_mtp(folder):
    model = guessable("qwen3_next")
    extra = {
        "pre_fc_norm_embedding": torch.zeros(64),
        "pre_fc_norm_hidden": torch.zeros(64),
        "fc": from_the_embedding(model),
        "norm": model.model.norm.weight,
    }
    extra = {f"mtp.{name}.weight": each for name, each in extra.items()}
    add_weights(saved(model, folder), "model.layers.1.", "mtp.layers.0.", extra, num_nextn_predict_layers=1)
    return model, {"method": "mtp"}


@pytest.mark.parametrize(
    ("prepare", "overlapped"),
    [(ngram, False), (eagle, True), pytest.param(deepseek_mtp, False, marks=pytest.mark.sweep), (qwen3_next_mtp, True)],
    ids=lambda each: getattr(each, "__name__", "async" if each else "sync"),
)
def test_drafts_are_accepted_and_rejected_and_the_tokens_stay_the_greedy_ones(
    prepare, overlapped, tmp_path, monkeypatch
):
    model, drafting = prepare(tmp_path)
    drafting = {**drafting, "num_speculative_tokens": DRAFTS}
    with engine(tmp_path, speculative_config=drafting, async_scheduling=overlapped, max_num_seqs=5) as llm:
        monkeypatch.setattr(
            "triton.runtime.interpreter.GridExecutor.__call__", lambda self, *_, **__: pytest.fail(str(self.fn))
        )
        served, counts = assert_replays_and_matches(llm, model, SHORT_PROMPTS + workload(256, 3))
        accepted, drafted = (metric(llm, f"spec_decode_num_{kind}_tokens") for kind in ("accepted", "draft"))
        steps = next(each.count for each in llm.get_metrics() if each.name == "vllm:iteration_tokens_total")
        graphs = report(llm)["graphs"]
        sampling = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 3}
        assert_matches(serve(llm, workload(256, 2), **sampling), model)
    assert 0 < accepted < drafted
    for prompt, completion in served:
        assert list(completion.token_ids) == logprobs(model, prompt, completion).argmax(-1).tolist()
    if prepare is not ngram:
        assert graphs == 2 and counts["replays"] > 2 * steps, "the draft model's steps are replayed too"


def test_a_step_in_which_no_ngram_matches_verifies_nothing(tmp_path, monkeypatch):
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    model, drafting = ngram(tmp_path)
    drafting, sizes, replay = drafting | {"prompt_lookup_min": 3}, [], CudaGraphManager.run_fullgraph
    with engine(tmp_path, speculative_config={**drafting, "num_speculative_tokens": DRAFTS}, max_num_seqs=1) as llm:
        monkeypatch.setattr(
            CudaGraphManager, "run_fullgraph", lambda *args: sizes.append(args[1].num_tokens) or replay(*args)
        )
        ((prompt, completion),) = serve(llm, [(0, [5, 6, 7], 60)])
        assert metric(llm, "spec_decode_num_accepted_tokens") > 0
    assert list(completion.token_ids) == logprobs(model, prompt, completion).argmax(-1).tolist()
    assert sizes[0] == 1 and set(sizes) == {1, 1 + DRAFTS}


@pytest.mark.sweep
@pytest.mark.parametrize("prepare", [ngram, eagle, deepseek_mtp, qwen3_next_mtp])
def test_the_same_engine_without_speculation_gives_the_same_tokens(prepare, tmp_path):
    def tokens(drafting):
        with engine(tmp_path, speculative_config=drafting) as llm:
            return [list(completion.token_ids) for _, completion in serve(llm, SHORT_PROMPTS + workload(256, 3))]

    assert tokens({**prepare(tmp_path)[1], "num_speculative_tokens": DRAFTS}) == tokens(None)


def test_suffix_decoding_and_bad_words_are_right_in_triton_s_interpreter(tmp_path):
    saved(model := guessable("qwen3"), tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    drafting, requests = {"method": "suffix", "num_speculative_tokens": DRAFTS}, [(0, [5, 6, 7] * 3, 12)]
    with engine(tmp_path, speculative_config=drafting, skip_tokenizer_init=False, max_num_seqs=1) as llm:
        ((prompt, completion),) = serve(llm, requests)
        ((_, censored),) = serve(llm, requests, bad_words=[f"w{completion.token_ids[0]}"])
        assert metric(llm, "spec_decode_num_draft_tokens") > 0
    assert list(completion.token_ids) == logprobs(model, prompt, completion).argmax(-1).tolist()
    assert completion.token_ids[0] not in censored.token_ids


def test_padding_never_touches_a_recurrent_state(tmp_path):
    model, graphs = tiny("qwen3_next"), {"backend": "ascend", "cudagraph_capture_sizes": [4]}
    with engine(saved(model, tmp_path), compilation_config=graphs, max_num_batched_tokens=24) as llm:
        layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context
        states = layers["model.layers.0.linear_attn"].kv_cache[1]
        assert_replays_and_matches(llm, model, [(0, [5], 20)])
        assert states[0].isnan().all() and states.isfinite().flatten(1).all(1).sum() <= 2
        assert_replays_and_matches(llm, model)


@pytest.mark.sweep
def test_a_draft_compiled_with_other_options_leaves_its_target_s_graphs_alone(tmp_path, monkeypatch):
    from ascend_compile.integrations.vllm import adapter as host

    model, drafting = eagle(tmp_path)
    initialise, options_of = host.PlatformAdapter.__init__, host.options_of

    def initialise_a_draft_without_rope(adapter, config, *, is_main_model=True):
        options = dataclasses.replace(options_of(config), disable_passes=() if is_main_model else ("rope",))
        monkeypatch.setattr(host, "options_of", lambda _: options)
        initialise(adapter, config, is_main_model=is_main_model)

    monkeypatch.setattr(host.PlatformAdapter, "__init__", initialise_a_draft_without_rope)
    with engine(tmp_path, speculative_config={**drafting, "num_speculative_tokens": 1}) as llm:
        assert_replays_and_matches(llm, model, workload(256, 2))
        assert (report(llm)["fused"]["rope"], report(llm)["fused"]["attention_kv_write"]) == (4, 3)

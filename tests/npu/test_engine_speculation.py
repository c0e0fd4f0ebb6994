"""Speculative decoding in the real vllm-ascend engine. A wrong draft changes no answer, so drafts are judged too."""

import copy
import random
import sys

import pytest
import safetensors.torch
import torch

from tests.npu.engines import (
    FLASH_PACKAGE,
    assert_decodes_with_no_host_update,
    engine,
    generate,
    in_a_process,
    model_of,
)
from tests.vllm.engines import metric
from tests.vllm.test_speculation import add_mtp_layer

DRAFTS = 3
FLASH, TRITON = "flash_attn_with_kvcache", "triton_attention"


def repeating(size):
    return (random.Random(size).choices(range(3, 256), k=3) * size)[:size]


@pytest.mark.parametrize(
    ("route", "mode"),
    [
        (TRITON, "FULL_DECODE_ONLY"),
        pytest.param(TRITON, "FULL", marks=pytest.mark.sweep),
        pytest.param(FLASH, "FULL_DECODE_ONLY", marks=pytest.mark.sweep),
    ],
)
@in_a_process
def test_ngram(tmp_path, route, mode):
    sys.path += [FLASH_PACKAGE] * (route == FLASH)
    drafting = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    model = model_of("qwen3")
    with engine(model, tmp_path, speculative_config=drafting, compilation={"cudagraph_mode": mode}) as llm:
        assert_decodes_with_no_host_update(
            llm, model, route, rounds=[[(9, 16), (4, 12), (124, 10)]], prompt_of=repeating
        )
        assert metric(llm, "spec_decode_num_draft_tokens") > 0


def eagle_head(folder):
    """Saves a random head for vLLM, and gives it as a function of tokens and hidden states, in transformers' layers."""
    draft = model_of("llama", seed=1, num_hidden_layers=1)
    draft.config.architectures = ["LlamaForCausalLM"]
    draft.config.save_pretrained(folder)
    weights = {
        name: each for name, each in draft.model.state_dict().items() if "layers" in name and "input_" not in name
    }
    joint = torch.randn(draft.config.hidden_size, 2 * draft.config.hidden_size, dtype=torch.bfloat16) / 10
    safetensors.torch.save_file({**weights, "fc.weight": joint}, folder / "model.safetensors")
    layers = copy.deepcopy(draft.model).float()
    layers.norm = layers.layers[0].input_layernorm = torch.nn.Identity()
    return lambda embedded, hidden: layers(inputs_embeds=torch.cat((embedded, hidden), -1) @ joint.float().T)[0]


def draft_shortfalls(llm, model, head, prompt_size):
    """How many standard deviations each drafted token's logit is behind the best."""
    (runner,), drafts = llm.collective_rpc(lambda worker: worker.model_runner), []
    handler, states = runner.draft_tokens_handler, runner.req_states

    def record(batch, proposed):
        drafts.append(states.draft_tokens[states.req_id_to_index[batch.req_ids[0]]].tolist())
        type(handler).set_draft_tokens(handler, batch, proposed)

    handler.set_draft_tokens = record
    ((prompt, completion),) = generate(llm, [[(prompt_size, 8)]])
    tokens, known, shortfalls = prompt + list(completion.token_ids), len(prompt) + 1, []
    for draft in drafts:
        # After the last token, vLLM drafts nothing.
        if known > len(tokens) or min(draft) < 0:
            break
        context = torch.tensor([tokens[:known]])
        hidden, context = model.model(context[:, :-1]).last_hidden_state, context[:, 1:]
        for token in draft:
            last = head(model.model.embed_tokens(context), hidden)[:, -1:]
            logits = model.lm_head(last)[0, 0]
            shortfalls.append(float((logits.max() - logits[token]) / logits.std()))
            hidden, context = torch.cat((hidden, last), 1), torch.cat((context, torch.tensor([[token]])), 1)
        accepted = [drafted == token for drafted, token in zip(draft, tokens[known:], strict=False)]
        known += 1 + [*accepted, False].index(False)
    return shortfalls


@pytest.mark.parametrize(
    ("route", "mode"),
    [
        (TRITON, "FULL_AND_PIECEWISE"),
        pytest.param(FLASH, "FULL_DECODE_ONLY", marks=pytest.mark.sweep),
        pytest.param(TRITON, "FULL_DECODE_ONLY", marks=pytest.mark.sweep),
    ],
)
@in_a_process
def test_eagle_and_its_drafts(tmp_path, route, mode):
    sys.path += [FLASH_PACKAGE] * (route == FLASH)
    model, head = model_of("llama"), eagle_head(tmp_path / "draft")
    drafting = {"method": "eagle", "model": str(tmp_path / "draft"), "num_speculative_tokens": DRAFTS}
    with engine(
        model, tmp_path, speculative_config=drafting, max_num_seqs=4, compilation={"cudagraph_mode": mode}
    ) as llm:
        report, _ = assert_decodes_with_no_host_update(llm, model, route, rounds=[[(9, 7), (1, 5), (200, 4)]])
        # Whatever the main model takes, the draft model's steps share one graph and so take the Triton kernel.
        with_triton = sum(count for name, count in report["routes"].items() if name.endswith(TRITON))
        assert with_triton == (3 if route == TRITON else 1), report["routes"]
        for prompt_size in (2, 124):
            shortfalls = draft_shortfalls(llm, model, head, prompt_size)
            assert len(shortfalls) >= 4 * DRAFTS and max(shortfalls) < 0.1


def with_mtp(family, folder, **sizes):
    """The embedding is large, so that the last token often decides the next and drafts are accepted."""
    model = model_of(family, first_k_dense_replace=3, **sizes)
    model.model.embed_tokens.weight.mul_(32)
    return model, {**add_mtp_layer(model, folder / "model")[1], "num_speculative_tokens": 2}


@pytest.mark.sweep
@pytest.mark.parametrize(("family", "route"), [("deepseek_v3", "triton_mla"), ("deepseek_v32", None)])
@in_a_process
def test_mtp(tmp_path, family, route):
    model, drafting = with_mtp(family, tmp_path)
    with engine(model, tmp_path, speculative_config=drafting, max_num_seqs=2) as llm:
        assert_decodes_with_no_host_update(llm, model, route, rounds=[[(9, 14), (124, 14)]])
        assert 0 < metric(llm, "spec_decode_num_accepted_tokens") < metric(llm, "spec_decode_num_draft_tokens")

"""Every graph mode, and what surrounds the graph: structured output and prompts given as embeddings."""

import re

import pytest
import torch

from tests.models import tiny
from tests.support import counting
from tests.vllm.engines import ASCEND, assert_matches, engine, report, saved, serve, word_tokenizer, workload


@pytest.mark.parametrize(
    ("mode", "replays_a_step"),
    [
        pytest.param("NONE", 0, marks=pytest.mark.sweep),
        pytest.param("PIECEWISE", 3, marks=pytest.mark.sweep),
        ("FULL_AND_PIECEWISE", 1),
    ],
)
def test_each_mode_matches_also_above_the_largest_captured_size(mode, replays_a_step, tmp_path):
    model, graphs = tiny("qwen3"), {**ASCEND, "cudagraph_mode": mode, "max_cudagraph_capture_size": 2}
    with engine(saved(model, tmp_path), compilation_config=graphs) as llm:
        with counting() as counts:
            assert_matches(serve(llm, [(0, [5, 6, 7], 11)]), model)
        assert (counts["replays"], counts["host_updates"]) == (10 * replays_a_step, 0)
        with counting() as counts:
            assert_matches(serve(llm, workload(256)), model)
        assert counts["compiles"] == counts["captures"] == 0 and report(llm)["fused"]["gated_activation"] == 2


@pytest.fixture(scope="module")
def model():
    return tiny("qwen3")


@pytest.fixture(scope="module")
def llm(model, tmp_path_factory):
    folder = saved(word_tokenizer(words="0123456789"), saved(model, tmp_path_factory.mktemp("qwen3")))
    with engine(folder, skip_tokenizer_init=False, enable_prompt_embeds=True) as llm:
        yield llm


def test_embeddings_and_token_ids_share_the_graphs(llm, model):
    from vllm import SamplingParams

    prompt = [5, 60, 7, 80]
    embedded = {"prompt_embeds": model.model.embed_tokens(torch.tensor(prompt))}
    with counting() as counts:
        outputs = llm.generate(
            [embedded, {"prompt_token_ids": prompt[::-1]}], SamplingParams(max_tokens=9, logprobs=3, ignore_eos=True)
        )
    assert_matches([(prompt, outputs[0].outputs[0]), (prompt[::-1], outputs[1].outputs[0])], model)
    assert counts["replays"] >= 8 and counts["compiles"] == 0


def test_structured_output_follows_its_grammar_from_replays(llm):
    from vllm.sampling_params import StructuredOutputsParams

    grammar = StructuredOutputsParams(regex="[1-3]{4}[7-9]{20}")
    with counting() as counts:
        served = serve(llm, [(0, [20, 21], 8), (1, [30], 8)], structured_outputs=grammar, temperature=1.0)
    assert all(re.fullmatch("[1-3]{4}[7-9]{4}", completion.text.replace(" ", "")) for _, completion in served)
    assert counts["replays"] >= 6

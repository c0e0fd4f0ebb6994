"""Our draw, filters and verification of drafts, against vLLM's own and against the distributions."""

import importlib
import itertools
from types import SimpleNamespace

import pytest
import torch

GPU = "vllm.v1.worker.gpu"


@pytest.fixture
def draws(kernel_registry):
    return kernel_registry[f"{GPU}.sample.gumbel.gumbel_sample"]


@pytest.mark.parametrize(("in_doubles", "drafting"), [(False, False), (True, True)])
def test_a_seed_draws_the_token_that_vllm_s_kernel_draws(draws, in_doubles, drafting):
    logits, states = torch.randn(9, 1003), torch.tensor([0, 1, 2, 2, 2, 1, -1, 1, 2], dtype=torch.int32)
    logits[2, 100:], logits[3], logits[4, 500:510] = -torch.inf, -torch.inf, torch.nan
    request = states, torch.tensor([0.0, 0.7, 3.0]), torch.tensor([5, -(2**62), 2**40]), torch.arange(9), True, drafting
    caches, steps = torch.zeros(2, 3, 9, 1010), torch.arange(9)
    original, ours = (
        draw(logits, *request, *((cache, steps) if drafting else ()), use_fp64=in_doubles)
        for draw, cache in zip(draws, caches, strict=True)
    )
    assert ours[4] == 500 and ours[[0, 1, 2, 3, 5, 6, 7, 8]].tolist() == original[[0, 1, 2, 3, 5, 6, 7, 8]].tolist()
    torch.testing.assert_close(*caches, equal_nan=True)


def test_drawn_tokens_follow_the_distribution(draws):
    shares, count = torch.tensor([0.5, 0.3, 0.2, 0.0]), 4000
    request = torch.zeros(count, dtype=torch.int32), torch.tensor([2.0]), torch.tensor([-3]), torch.arange(count)
    drawn = draws[1](2 * shares.log().expand(count, -1), *request, apply_temperature=True, is_drafting=False)
    torch.testing.assert_close(drawn.bincount(minlength=4) / count, shares, atol=0.03, rtol=0)


@pytest.mark.parametrize("width", [1, 7, 1003, 50_000])
def test_top_k_and_top_p_keep_what_a_sort_keeps(kernel_registry, width):
    module = importlib.import_module("vllm.v1.sample.ops.topk_topp_sampler")
    ours = kernel_registry[f"{module.__name__}.apply_top_k_top_p"][1]
    spreads = torch.tensor([0.0, 1e-3, 1.0, 5.0, 300.0]).repeat(4)[:, None]
    logits = torch.randn(len(spreads), width) * spreads
    logits[5:10], logits[10:15, 1::2] = logits[5:10].bfloat16(), -torch.inf
    counts = torch.randint(1, width + 1, spreads.shape[:1], dtype=torch.int32) // torch.tensor([1, 99]).repeat(10)
    shares = torch.tensor([1e-9, 0.3, 0.9, 0.999]).repeat(5)
    for k, p in itertools.product((None, counts.clamp(min=1)), (None, shares)):
        expected, found = module.apply_top_k_top_p_pytorch(logits.double(), k, p), ours(logits.clone(), k, p)
        assert ((found == logits) | found.isneginf()).all()
        # Of tokens that tie, either may stay. A sum that lands on the limit may round either way.
        differing = found.sort().values != expected.sort().values
        assert differing.sum(-1).max() <= (p is not None and width > 7)


@pytest.mark.parametrize(
    ("has_probabilities", "settings"),
    [(False, {}), (True, {}), (True, {"use_block_verification": True}), (True, {"draft_temperature": 4.0})],
    ids=["one-hot", "token by token", "block", "a hotter draft"],
)
def test_verified_tokens_follow_the_target_s_distribution(kernel_registry, has_probabilities, settings):
    verify = kernel_registry[f"{GPU}.spec_decode.rejection_sampler_utils.rejection_sample"][1]
    count, target = 3000, torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.2, 0.7], [0.3, 0.3, 0.4]])
    draft = torch.tensor([[0.2, 0.2, 0.6], [0.5, 0.3, 0.2]])
    tokens = torch.cat((torch.zeros(count, 1), torch.multinomial(draft, count, replacement=True).T), 1).int().flatten()
    if heat := settings.get("draft_temperature"):
        settings = {"draft_temperature": torch.full((count,), heat)}
    logits = draft.log() * (heat or 1)
    cache = SimpleNamespace(values=logits.expand(count, -1, -1), row_mapping=None) if has_probabilities else None
    states, steps = torch.arange(count, dtype=torch.int32), torch.arange(3).repeat(count)
    batch = 3 * torch.arange(count + 1), steps, states, states.repeat_interleave(3), steps
    sampled, counts = verify(
        target.log().repeat(count, 1), cache, tokens, *batch, torch.ones(count), states.long(), 2, **settings
    )
    # What is not sampled now would be drawn from the target at the next step.
    later = torch.multinomial(target, count, replacement=True).T
    sampled = torch.where(torch.arange(3) < counts[:, None], sampled, later)
    pairs = (3 * sampled[:, 0] + sampled[:, 1]).bincount(minlength=9) / count
    torch.testing.assert_close(pairs, target[0].outer(target[1]).flatten(), atol=0.025, rtol=0)
    assert set(counts.tolist()) == {1, 2, 3}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"fly_window_size": 1},
        {"fly_window_size": 2, "fly_entropy_threshold": 0.9},
        {"synthetic_conditional_rates": torch.tensor([1.0, 1.0, 0.0, 1.0])},
    ],
    ids=["plain", "FLy", "FLy when unsure", "synthetic"],
)
def test_greedy_verification_is_vllm_s(kernel_registry, settings):
    count, rows = 8, 5
    logits, states = torch.randn(count * rows, 20), torch.arange(count, dtype=torch.int32)
    guesses = torch.where(torch.rand(count * rows) < 0.7, logits.argmax(-1), 3).roll(1).int()
    guesses[3:5] = -1
    steps = torch.arange(rows).repeat(count)
    batch = rows * torch.arange(count + 1), steps, states, states.repeat_interleave(rows), steps
    original, ours = (
        [tokens[:length].tolist() for tokens, length in zip(*verified, strict=True)]
        for verify in kernel_registry[f"{GPU}.spec_decode.rejection_sampler_utils.rejection_sample"]
        for verified in [verify(logits, None, guesses, *batch, torch.zeros(count), states.long(), rows - 1, **settings)]
    )
    assert ours == original

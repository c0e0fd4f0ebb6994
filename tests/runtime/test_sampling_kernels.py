"""The kernels between logits and tokens, over odd vocabularies and thread counts."""

import numpy as np
import pytest
import torch

from ascend_compile.targets.cpu.graph import launch
from tests.runtime.support import Draw

pytestmark = pytest.mark.usefixtures("_instruction_set")


def random_logits():
    for seed in range(20):
        torch.manual_seed(seed)
        torch.set_num_threads(1 + seed % 3)
        draw = Draw(seed)
        yield draw.values(draw.size(5), draw.size(700)).mul_(3)


def as_words(bits):
    padded = np.pad(bits.numpy(), ((0, 0), (0, -bits.shape[1] % 32)))
    return torch.from_numpy(np.packbits(padded, axis=1, bitorder="little").view(np.int32))


def test_a_draw_without_noise_is_the_first_largest_and_one_with_noise_is_allowed():
    for logits in random_logits():
        rows, allowed = torch.arange(len(logits)), torch.rand(logits.shape) < 0.3
        allowed[:, -1] = True
        expected, drawn = logits.masked_fill(~allowed, -torch.inf), torch.empty_like(rows)
        launch("keep_allowed", logits=logits, masks=as_words(allowed), rows=rows)
        assert torch.equal(logits, expected)
        request = {"states": rows, "positions": rows, "seeds": rows, "temperatures": 5.0 * (rows % 2)}
        launch("draw_tokens", out=drawn, logits=logits, **request, scales=True, in_doubles=False, salt=0)
        assert torch.equal(drawn[::2], logits.argmax(-1)[::2]) and allowed[rows, drawn].all()


def test_the_likeliest_tokens_are_the_fewest_that_reach_the_share():
    for logits in random_logits():
        counts, kept = torch.randint(1, logits.shape[1] + 1, logits.shape[:1]), logits.clone()
        launch("keep_likeliest", logits=kept, top_k=counts)
        last = logits.sort(descending=True).values.gather(1, counts[:, None] - 1)
        assert torch.equal(kept, logits.masked_fill(logits < last, -torch.inf))
        shares, probabilities = torch.rand(len(logits)), logits.double().softmax(-1)
        launch("keep_likeliest", logits=logits, top_p=shares)
        before = probabilities.sort(descending=True).values.cumsum(-1)
        assert torch.equal(logits.isfinite().sum(-1), 1 + (before < shares[:, None]).sum(-1))


def test_penalties_logprobs_and_ranks():
    for logits in random_logits():
        rows, tokens = torch.arange(len(logits)), torch.randint(logits.shape[1], (len(logits), 3))
        logprobs, ranks = torch.empty(tokens.shape), torch.empty_like(rows)
        launch("gather_logprobs", out=logprobs, logits=logits, tokens=tokens)
        torch.testing.assert_close(logprobs, logits.float().log_softmax(-1).gather(1, tokens))
        launch("rank_tokens", out=ranks, logits=logits, tokens=tokens[:, 0])
        assert torch.equal(ranks, (logits >= logits.gather(1, tokens[:, :1])).sum(-1))

        in_prompt, counts = torch.rand(logits.shape) < 0.2, torch.randint(3, logits.shape, dtype=torch.int32)
        repeated = torch.where(logits > 0, logits.float() / 2, logits.float() * 2)
        expected = torch.where(in_prompt | (counts > 0), repeated, logits) - 0.5 * counts - 0.25 * (counts > 0)
        sizes = {"repetition": 2.0, "frequency": 0.5, "presence": 0.25}
        penalties = {name: torch.full(rows.shape, size) for name, size in sizes.items()}
        history = {"inputs": rows, "drafted": 0 * rows, "in_prompt": as_words(in_prompt), "output_counts": counts}
        launch("apply_penalties", logits=logits, states=rows, **penalties, **history)
        torch.testing.assert_close(logits, expected.to(logits.dtype))


def test_a_token_outside_the_vocabulary_is_an_error():
    with pytest.raises(IndexError, match="a token 9 is out of range"):
        launch("rank_tokens", out=torch.zeros(1).long(), logits=torch.ones(1, 9), tokens=torch.tensor([9]))

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.support import compiled, run

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

TOKENS = 150
DOCUMENTS, PREFIXES, SLOPES = torch.arange(TOKENS) // 40, torch.tensor([5, 70]), 0.5 ** torch.arange(1.0, 5)
MASKS = {
    "none": None,
    "causal": lambda b, h, q, k: q >= k,
    "window": lambda b, h, q, k: (q >= k) & (q - k < 20),
    "documents": lambda b, h, q, k: DOCUMENTS[q] == DOCUMENTS[k],
    "prefix": lambda b, h, q, k: (k < PREFIXES[b]) | (q >= k),
    "a row that sees nothing": lambda b, h, q, k: q > k,
}
SCORES = {
    "none": None,
    "softcap": lambda score, b, h, q, k: 2 * torch.tanh(score / 2),
    "ALiBi": lambda score, b, h, q, k: score + SLOPES[h] * (k - q),
    "softcap and ALiBi": lambda score, b, h, q, k: torch.tanh(score * 0.5) * 3 - (q - k).abs() * torch.exp2(-(h + 1.0)),
    "a mask": lambda score, b, h, q, k: torch.where(q >= k, score, -torch.inf),
}


def attention(mask, score):
    blocks = mask and create_block_mask(mask, 2, None, TOKENS, TOKENS, device="cpu")
    return lambda *heads: flex_attention(*heads, score, blocks, enable_gqa=True)


def heads():
    return [torch.randn(2, count, TOKENS, 16) for count in (4, 2, 2)]


@pytest.mark.parametrize(
    ("mask", "score"),
    [
        ("causal", "softcap"),
        ("window", "none"),
        ("documents", "ALiBi"),
        ("prefix", "softcap and ALiBi"),
        ("none", "a mask"),
        ("none", "none"),
        ("a row that sees nothing", "none"),
    ],
)
def test_masks_softcap_and_alibi_become_our_attention(mask, score):
    model, args = attention(MASKS[mask], SCORES[score]), heads()
    result = run(model, *args)
    assert result.fused["flex_attention"] == result.ops["attention"] == 1 and result.report["fallbacks"] == []
    torch.testing.assert_close(result.output, model(*args), rtol=1e-4, atol=1e-4)


def test_keys_in_hidden_blocks_are_not_read():
    model, (query, key, value) = attention(lambda b, h, q, k: k < 20, None), heads()
    expected = model(query, key, value)
    value[:, :, 20:] = torch.nan
    torch.testing.assert_close(compiled(model)(query, key, value), expected, rtol=1e-4, atol=1e-4)


def test_any_other_score_is_right_and_reported():
    model, args = attention(MASKS["causal"], lambda score, *_: score.relu()), heads()
    result = run(model, *args)
    assert "the score goes through relu" in result.refusals("flex_attention")[0] and result.report["fallbacks"]
    torch.testing.assert_close(result.output, model(*args))

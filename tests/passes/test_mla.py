import pytest
import torch
import torch.nn.functional as F

from tests.support import DTYPES, assert_as_accurate_as_eager, run

HEADS, OWN, SHARED, VALUE, RANK = 4, 16, 8, 16, 64


def attend(query, latent, rotary_key, weight, mask, *, value_first=False, rotary_first=False, keep_values=False):
    heads = F.linear(latent, weight).unflatten(-1, (HEADS, -1)).transpose(1, 2)
    own, value = heads.split([OWN, VALUE], -1)[:: -1 if value_first else 1]
    key = torch.cat([own, rotary_key.expand(-1, HEADS, -1, -1)][:: -1 if rotary_first else 1], -1)
    attended = F.scaled_dot_product_attention(query, key, value, mask, scale=0.15)
    return (attended, value) if keep_values else attended


def operands(tokens=1, length=40, dtype=torch.float32):
    shapes = (2, HEADS, tokens, OWN + SHARED), (2, length, RANK), (2, 1, length, SHARED), (HEADS * (OWN + VALUE), RANK)
    *rest, weight = (torch.randn(shape, dtype=dtype) for shape in shapes)
    return *rest, weight / 8, torch.arange(length) < torch.tensor([length, 9]).view(2, 1, 1, 1)


@pytest.mark.parametrize(("dtype", "tokens", "dynamic"), zip(DTYPES, (3, 1, 1), (True, False, False), strict=True))
def test_a_decode_step_attends_to_the_latents(dtype, tokens, dynamic):
    args = operands(tokens, dtype=dtype)
    result = run(attend, *args, dynamic=dynamic)
    assert result.fused == {"mla_absorb": 1} and "linear" not in result.ops
    assert_as_accurate_as_eager(result.output, attend, *args)


@pytest.mark.parametrize(
    ("change", "tokens", "reasons"),
    [
        ({}, 40, ["with so many new tokens, the expanded form costs less"]),
        ({"value_first": True}, 1, ["the up-projection is not split into a key and then a value"]),
        ({"rotary_first": True}, 1, []),
        ({"keep_values": True}, 1, ["an inner value, linear, is needed elsewhere"]),
    ],
)
def test_a_prefill_or_a_look_alike_stays_expanded(change, tokens, reasons):
    def model(*args):
        return attend(*args, **change)

    args = operands(tokens)
    result = run(model, *args)
    assert result.fused == {} and result.refusals("mla_absorb") == reasons
    assert_as_accurate_as_eager(result.output, model, *args)

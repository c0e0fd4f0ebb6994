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


def block(
    x, weights, cos, sin, latents, rotary_keys, positions, *, rotary_first=False, other_angles=False, keep_query=False
):
    down, norm, up, kv_down, kv_norm, kv_up = weights

    def rotated(x, cos):
        even, odd = x[..., ::2], x[..., 1::2]
        return torch.cat((even * cos - odd * sin, odd * cos + even * sin), -1)

    lowered = F.rms_norm(F.linear(x, down), [24], norm, 1e-3)
    query = F.linear(lowered, up).unflatten(-1, (HEADS, -1)).transpose(1, 2)
    own, rotary = query.split([SHARED, OWN], -1)[::-1] if rotary_first else query.split([OWN, SHARED], -1)
    latent, rotary_key = F.linear(x, kv_down)[:, None].split([RANK, SHARED], -1)
    latents.index_copy_(2, positions, F.rms_norm(latent, [RANK], kv_norm, 1e-5))
    rotary_keys.index_copy_(2, positions, rotated(rotary_key, -cos if other_angles else cos))
    mask = torch.arange(40) <= positions[:, None]
    attended = attend(torch.cat((own, rotated(rotary, cos)), -1), latents[:, 0], rotary_keys, kv_up, mask)
    return attended, latents * 1, rotary_keys * 1, *([lowered] * keep_query)


def block_operands(position=20):
    shapes = (24, 32), (24,), (HEADS * (OWN + SHARED), 24), (RANK + SHARED, 32), (RANK,), (HEADS * (OWN + VALUE), RANK)
    angles, caches = torch.randn(3, SHARED // 2), (torch.randn(2, 1, 40, width) for width in (RANK, SHARED))
    weights = [torch.randn(shape) / 4 for shape in shapes]
    return torch.randn(2, 3, 32), weights, angles.cos(), angles.sin(), *caches, position + torch.arange(3)


@pytest.mark.parametrize(
    ("change", "reasons"),
    [
        ({}, []),
        ({"rotary_first": True}, ["the projections are not split by head and channel as MLA splits them"]),
        ({"other_angles": True}, ["cos is not the same operand in each place"]),
        ({"keep_query": True}, ["an inner value, rms_norm, is needed elsewhere"]),
    ],
)
def test_the_prolog_becomes_one_op_and_a_look_alike_does_not(change, reasons):
    def model(*args):
        return block(*args, **change)

    args = block_operands()
    result = run(model, *args)
    assert ("mla_prolog" in result.ops, result.refusals("mla_prolog")) == (not change, reasons)
    assert_as_accurate_as_eager(result.output, model, *args)


def test_a_position_beyond_the_cache_raises_as_in_eager():
    with pytest.raises(IndexError, match="cache position 40"):
        run(block, *block_operands(position=38))

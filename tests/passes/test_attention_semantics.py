"""Attention keeps the meaning of its own spelling for odd masks, scales and values, or is refused with the reason."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.passes.test_attention import WRITE, operands, step_with, written_out
from tests.support import assert_like_eager, compiled, run, with_value

FUTURE = torch.ones(6, 6, dtype=torch.bool).triu(1)
ONLY_A_SCALE_AND_A_MASK = ", and the kernel takes one scale, a softcap, one added or masked_fill mask, and sinks"


def heads(dtype=torch.float32, tokens=6, head_size=16):
    return [torch.randn(2, 2, tokens, head_size, dtype=dtype) for _ in range(3)]


def added(q, k, v, bias):
    return (q @ k.mT / 4 + bias).softmax(-1) @ v


def added_in_place(q, k, v, bias):
    return (q @ k.mT / 4).add_(bias).softmax(-1) @ v


def filled(q, k, v, hidden):
    return (q @ k.mT / 4).masked_fill(hidden, -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize("bias", [FUTURE, FUTURE.to(torch.int8), 3 * FUTURE[0].long(), torch.tensor(2.0).double()])
def test_a_bias_of_any_dtype_is_added(bias):
    assert assert_like_eager(added, *heads(), bias).fused == {"attention": 1}


@pytest.mark.parametrize(
    ("attend", "dtype", "mask"),
    [
        (filled, torch.float32, torch.tensor(True)),
        (added, torch.float32, torch.tensor(-torch.inf)),
        (added, torch.float16, torch.tensor(torch.finfo(torch.float16).min).half()),
        (added, torch.bfloat16, torch.tensor(-1e4).bfloat16()),
        (added_in_place, torch.bfloat16, torch.tensor(torch.finfo(torch.float32).min)),
    ],
)
def test_a_row_with_every_key_masked(attend, dtype, mask):
    one_row = with_value(mask.new_zeros(6, 1), 1, mask)
    assert assert_like_eager(attend, *heads(dtype), one_row).fused == {"attention": 1}


@pytest.mark.parametrize("tokens", [6, 150])
@pytest.mark.parametrize("spelling", ["filled", "added", "sdpa"])
def test_what_is_not_finite_spreads_from_a_partly_hidden_key_as_in_eager(spelling, tokens):
    future = torch.ones(tokens, tokens, dtype=torch.bool).triu(1)
    attend, mask = {
        "filled": (filled, future),
        "added": (added, torch.zeros(future.shape).masked_fill(future, -torch.inf)),
        "sdpa": (F.scaled_dot_product_attention, ~future),
    }[spelling]
    q, k, v = heads(tokens=tokens)
    k[0, :, -2, 3] = v[1, :, -2, 3] = torch.tensor([torch.nan, torch.inf])
    assert "attention" in assert_like_eager(attend, q, k, v, mask).ops


def test_a_key_that_no_query_sees_is_not_read():
    q, k, v = heads(tokens=150)
    unused = torch.arange(150) >= 140
    q[0, 0, 0] = torch.nan
    poisoned = (with_value(each, (..., unused, slice(None)), torch.nan) for each in (k, v))
    torch.testing.assert_close(compiled(filled)(q, *poisoned, unused), filled(q, k, v, unused), equal_nan=True)


@pytest.mark.parametrize(
    "mask", [torch.zeros(6, 6, dtype=torch.bool), torch.full((6, 6), -torch.inf)], ids=["bool", "float"]
)
def test_a_query_that_is_not_finite_gives_nan_though_it_sees_no_key(mask):
    q, k, v = heads(head_size=16)
    q[0, 0, 1, 3], q[1, 1, 2, :] = torch.nan, torch.inf
    result = assert_like_eager(F.scaled_dot_product_attention, q, k, v, mask)
    assert "attention" in result.ops and result.output.isnan().any(-1).sum() == 2


@pytest.mark.parametrize("scale", [-1.0, 0.0])
def test_causal_attention_with_a_scale_that_is_not_positive_is_left_to_torch(scale):
    result = assert_like_eager(
        lambda *args: F.scaled_dot_product_attention(*args, is_causal=True, scale=scale), *heads()
    )
    assert "attention" not in result.ops
    assert result.refusals("attention") == ["it is causal, and its scale is not positive"]


@pytest.mark.parametrize("value_size", [8, 16])
def test_an_infinite_query_meets_its_future_keys_as_in_eager(value_size):
    q, k, v = heads()
    q[0, 0, 0, 3], k[0, 0, 0, 3], k[0, 0, 1, 3] = torch.inf, -1, 1
    args = q, k, v[..., :value_size]
    assert (
        "attention" in assert_like_eager(lambda *args: F.scaled_dot_product_attention(*args, is_causal=True), *args).ops
    )


def test_a_result_that_would_pass_for_channels_last_keeps_eager_s_strides():
    def attend(*args):
        return torch.cat([added(*args).transpose(1, -1)])

    args = heads(tokens=1)[0], *heads()[1:], torch.randn(1, 6)
    assert assert_like_eager(attend, *args).output.stride() == attend(*args).stride()


def test_joining_the_cache_write_keeps_the_plain_softmax():
    step = step_with(WRITE["setitem"], written_out)
    # The first query comes before every key.
    result = assert_like_eager(step, *operands()[:-1], torch.tensor([-1, 4, 4]))
    assert result.fused["attention_kv_write"] == 1 and result.output[:, 0].isnan().all()


@pytest.mark.parametrize("scaled", [lambda s, n: s / n**0.5, lambda s, n: s * (1 / math.sqrt(n)), lambda s, n: s / n])
def test_a_scale_made_from_a_symbolic_head_size_is_fused_and_guarded(scaled):
    def attend(q, k, v):
        return scaled(q @ k.mT, q.shape[-1]).softmax(-1) @ v

    # The reshape is the copy that gives the result eager's strides.
    assert run(attend, *heads(), dynamic=True).ops == {"attention": 1, "aten.reshape.default": 1}
    function = compiled(attend, dynamic=True)
    for args in (heads(), heads(tokens=9), heads(head_size=4)):
        torch.testing.assert_close(function(*args), attend(*args))


def test_a_scale_computed_from_a_constant_tensor_is_fused():
    result = assert_like_eager(lambda q, k, v: (q @ k.mT / torch.tensor(16).sqrt()).softmax(-1) @ v, *heads())
    assert result.fused == {"attention": 1}


def test_scores_from_baddbmm_are_refused():
    def attend(q, k, v, bias):
        return bias.baddbmm(q, k.mT, alpha=0.25).softmax(-1) @ v

    result = assert_like_eager(attend, *(each[0] for each in heads()), torch.randn(6, 6))
    assert result.refusals("attention") == ["the scores come from baddbmm, and the rule needs a plain matmul"]


def _with_sinks(scores):
    return torch.cat((scores, scores.new_ones(2, 2, 6, 1)), -1).softmax(-1)[..., :-1]


@pytest.mark.parametrize(
    ("weights", "reason"),
    [
        (lambda s: (s / s.shape[-1] ** 0.5).softmax(-1), "the scale varies between calls"),
        (lambda s: (s * torch.inf).softmax(-1), "the scale is inf"),
        (lambda s: s.tanh().softmax(-1), "the scores go through tanh" + ONLY_A_SCALE_AND_A_MASK),
        (lambda s: s.div(4, rounding_mode="floor").softmax(-1), "the scores go through div"),
        (lambda s: s.add(FUTURE, alpha=2).softmax(-1), "a term is scaled by 2"),
        (lambda s: s.masked_fill(FUTURE, -1e9).softmax(-1), "a constant is -1000000000.0, not -inf"),
        (_with_sinks, "the scores go through new_ones, cat" + ONLY_A_SCALE_AND_A_MASK),
        (lambda s: s.softmax(-1).square(), "the softmax's result goes through pow"),
        (lambda s: (e := s.exp()) / e.sum(-1, keepdim=True), "the softmax is spelled with exp"),
    ],
)
def test_a_look_alike_keeps_its_values_and_says_why(weights, reason):
    result = assert_like_eager(lambda q, k, v: weights(q @ k.mT) @ v, *heads(), dynamic="varies" in reason)
    (found,) = result.refusals("attention")
    assert found.startswith(reason) and result.fused == {}

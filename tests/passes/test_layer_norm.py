import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_as_accurate_as_eager, assert_like_eager, run


def by_hand(x, weight, bias):
    mean = x.mean(-1, keepdim=True)
    return weight * ((x - mean) / torch.sqrt((x - mean).pow(2).mean(-1, keepdim=True) + 1e-5)) + bias


def by_var_mean(x, weight, bias):
    variance, mean = torch.var_mean(x.float(), -1, keepdim=True, correction=0)
    return ((x.float() - mean) * torch.rsqrt(variance + 1e-5)).to(x.dtype) * weight + bias


SPELLINGS = {
    "torch's": lambda x, weight, bias: F.layer_norm(x, [48], weight, bias),
    "scaled afterwards": lambda x, weight, bias: F.layer_norm(x, [48]) * weight + bias,
    "by hand": by_hand,
    "by var": lambda x, weight, bias: (
        (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True, unbiased=False) + 1e-5).sqrt() * weight + bias
    ),
    "by var_mean": by_var_mean,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_becomes_one_op_with_its_residual(spelling):
    def model(x, residual, weight, bias):
        return SPELLINGS[spelling](total := x + residual, weight, bias), total

    args = *(2 + torch.randn(2, 5, 48).bfloat16()), *torch.randn(2, 48).bfloat16()
    result = run(model, *args)
    assert result.ops == {"add_layer_norm": 1}
    assert_as_accurate_as_eager(result.output, model, *args)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x: F.layer_norm(x, [3, 8]), "the norm is over 2 dimensions"),
        (lambda x: (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt(), "the unbiased one"),
    ],
)
def test_another_norm_is_refused_with_a_reason(model, reason):
    (refusal,) = assert_like_eager(model, torch.randn(2, 3, 8)).refusals("layer_norm")
    assert reason in refusal

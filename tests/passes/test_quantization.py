import pytest
import torch
import torch.nn.functional as F

from ascend_compile.ops.quantized import random_int8
from tests.support import DTYPES, run


def saturated(steps, lowest=-128, highest=127):
    return steps.round().clamp(lowest, highest).to(torch.int8)


def per_token(x, dim=-1, levels=127):
    scales = x.float().abs().amax(dim, keepdim=True) / levels
    return saturated(x.float() / scales), scales


def with_a_floor(x):
    scales = x.abs().max(-1, keepdim=True).values.clamp(min=1e-5).float() / 127
    return (x * (1 / scales)).clamp(-127, 127).round().to(torch.int8), scales


SCALE = torch.tensor(0.02)
SCHEMES = {
    "per token": per_token,
    "with a floor": with_a_floor,
    "static": lambda x: (saturated(x.float() / SCALE), SCALE),
    "static number": lambda x: (saturated(x.float() / 0.01, -127), torch.tensor(0.01)),
    "per tensor": lambda x: (saturated(x.float() / (scale := x.abs().max().float() / 127)), scale),
}


def assert_same_steps(actual, expected):
    """Eager rounds more often on the way, which can move a value to the next step."""
    assert (actual[0].int() - expected[0]).abs().max() <= 1 + (expected[-1].dtype == torch.bfloat16)
    torch.testing.assert_close(actual[1:], expected[1:], rtol=2e-2, atol=1e-8)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_spelling_of_a_w8a8_layer_becomes_two_ops(scheme):
    def layer(x, weight, weight_scales, bias):
        steps, scales = SCHEMES[scheme](x)
        sums = torch._int_mm(steps.view(-1, 64), weight.T).view(2, 3, -1)
        return (weight_scales * sums.float() * scales + bias).to(x.dtype)

    args = torch.randn(2, 3, 64, dtype=torch.bfloat16), random_int8(24, 64), torch.rand(24) / 99, torch.randn(24)
    result = run(layer, *args, dynamic=scheme == "per token")
    assert result.fused == {"quantize": 1, "int8_linear": 1} and result.report["refused"] == []
    torch.testing.assert_close(result.output, layer(*args), rtol=1e-2, atol=3e-2)


@pytest.mark.parametrize(("scheme", "dtype"), zip(("per token", "static", "with a floor"), DTYPES, strict=True))
def test_a_norm_or_an_activation_is_fused_with_its_quantisation(scheme, dtype):
    def model(x, residual, weight):
        total, (gate, up) = x + residual, residual.chunk(2, -1)
        inputs = F.rms_norm(total, [64], weight, 1e-5), F.rms_norm(x, [64], None, 1e-3), F.silu(gate) * up
        return [(*SCHEMES[scheme](each), total) for each in inputs]

    args = *torch.randn(2, 5, 64, dtype=dtype), torch.randn(64, dtype=dtype)
    result = run(model, *args)
    assert result.ops == {"norm_quant": 2, "activation_quant": 1}
    for pair in zip(result.output, model(*args), strict=True):
        assert_same_steps(*pair)
    unfused = run(model, *args, disable_passes=["norm_quant", "activation_quant"])
    torch.testing.assert_close(result.output, unfused.output, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model", "rule", "reason"),
    [
        (lambda x: per_token(x, dim=0), "quantize", "the scales are over dimension 0, not the last"),
        (lambda x: per_token(x, levels=120), "quantize", "the largest is not 127"),
        (lambda x: saturated(x / 0.1, -8, 7), "quantize", "the range is -8.0 to 7.0"),
        (lambda x: saturated(x.bfloat16() / 0.1), "quantize", "an inner value is rounded to torch.bfloat16"),
        (
            lambda x: (saturated((y := F.rms_norm(x, [8])) / 0.1), y),
            "norm_quant",
            "an inner value, rms_norm, is needed",
        ),
    ],
)
def test_a_look_alike_keeps_its_values_and_says_why(model, rule, reason):
    x = torch.randn(5, 8)
    result = run(model, x)
    assert rule not in result.fused and result.refusals(rule)[0].startswith(reason)
    torch.testing.assert_close(result.output, model(x))


def test_scales_along_the_wrong_dimension_are_refused():
    def model(x, weight, scales):
        return torch._int_mm(x, weight.T) * scales[:, None] * scales.flip(0)[:, None]

    args = random_int8(8, 16), random_int8(8, 16), torch.rand(8)
    result = run(model, *args)
    assert result.refusals("int8_linear") == ["the scales are not by row and by column"]
    torch.testing.assert_close(result.output, model(*args))

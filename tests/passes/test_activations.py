import pytest
import torch
import torch.nn.functional as F

from tests.support import DTYPES, assert_as_accurate_as_eager, run

QUICK_GELU = {
    "transformers": lambda x: x * torch.sigmoid(1.702 * x),
    "commuted": lambda x: (x * 1.702).sigmoid() * x,
    "through silu": lambda x: F.silu(1.702 * x) / 1.702,
    "as a quotient": lambda x: x / (1 + torch.exp(-1.702 * x)),
    "as a reciprocal": lambda x: x * (1 / (1 + torch.exp(-(1.702 * x)))),
    "in float32": lambda x: (x.float() * torch.sigmoid(1.702 * x.float())).to(x.dtype),
    "in place": lambda x: x.mul(1.702).sigmoid_().mul_(x),
    "with a tensor slope": lambda x: x * torch.sigmoid(torch.tensor(1.702) * x),
}


@pytest.mark.parametrize("spelling", QUICK_GELU)
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, False), (torch.bfloat16, True)])
def test_each_spelling_of_quick_gelu_becomes_one_op(spelling, dtype, dynamic):
    x = 3 * torch.randn(7, 67, dtype=dtype)
    result = run(QUICK_GELU[spelling], x, dynamic=dynamic)
    assert result.ops == {"quick_gelu": 1}
    assert result.fused == {"quick_gelu": 1}
    assert_as_accurate_as_eager(result.output, QUICK_GELU[spelling], x)


def _sigmoid_is_returned(x, y):
    gate = torch.sigmoid(1.702 * x)
    return x * gate, gate


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x, y: x * torch.sigmoid(1.7 * x), "slope is 1.7, not 1.702"),
        (lambda x, y: x * torch.sigmoid(-1.702 * x), "slope is -1.702, not 1.702"),
        (lambda x, y: x * torch.sigmoid(1.702 * y), "x is not the same operand in each place"),
        (_sigmoid_is_returned, "an inner value, sigmoid, is needed elsewhere"),
        (
            lambda x, y: x * torch.sigmoid((1.702 * x).bfloat16()).float(),
            "an inner value is rounded to torch.bfloat16, but the result is torch.float32",
        ),
    ],
)
def test_a_look_alike_keeps_its_values_and_is_refused_with_a_reason(model, reason):
    x, y = torch.randn(2, 7, 64)
    result = run(model, x.clone(), y.clone())
    assert result.refusals("quick_gelu") == [reason]
    assert __file__ in result.report["refused"][0]["source"]
    torch.testing.assert_close(result.output, model(x, y), rtol=0, atol=0)


def test_a_dtype_that_the_target_lacks_is_refused():
    x = torch.randn(4, 8, dtype=torch.float64)
    result = run(QUICK_GELU["transformers"], x)
    assert result.refusals("quick_gelu") == ["quick_gelu takes float32 or bfloat16 or float16, not float64"]
    assert torch.equal(result.output, QUICK_GELU["transformers"](x))


def test_a_float64_gelu_keeps_its_rounded_constant():
    def model(x):
        return 0.5 * x * (1 + torch.erf(x * 0.707107))

    result = run(model, x := torch.randn(4, 8, dtype=torch.float64))
    assert result.refusals("gelu") == ["the result is float64, in which a rounded constant would show"]
    assert torch.equal(result.output, model(x))


def test_a_written_out_gelu_keeps_infinity():
    x = torch.tensor([torch.inf, 1.0]).repeat(32)
    result = run(lambda x: 0.5 * x * (1 + torch.erf(x / 2**0.5)), x, chains=True)
    assert result.fused["gelu"] == 1 and result.output[::2].isposinf().all()


def test_the_result_keeps_eager_strides():
    x = torch.randn(5, 9, 3).permute(2, 0, 1)
    result = run(QUICK_GELU["transformers"], x)
    assert result.fused == {"quick_gelu": 1}
    torch.testing.assert_close(result.output, QUICK_GELU["transformers"](x), check_stride=True)


GATED = {
    "halves": lambda x, y: F.silu(x[..., :48]) * x[..., 48:],
    "chunks": lambda x, y: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "gate second": lambda x, y: x[..., :48] * F.silu(x[..., 48:]),
    "two projections": lambda x, y: y * F.silu(x),
    "written out": lambda x, y: x * torch.sigmoid(x) * y,
    "gelu": lambda x, y: F.gelu(x) * y,
    "tanh gelu": lambda x, y: F.gelu(x[..., :48], approximate="tanh") * x[..., 48:],
}


@pytest.mark.parametrize(("spelling", "dtype"), zip(GATED, DTYPES * 3, strict=False))
def test_each_gated_activation_becomes_one_op(spelling, dtype):
    x, y = 2 * torch.randn(2, 3, 96, dtype=dtype), torch.randn(2, 3, 96, dtype=dtype)
    result = run(GATED[spelling], x, y)
    assert result.ops == {"gated_activation": 1}
    assert_as_accurate_as_eager(result.output, GATED[spelling], x, y)


def test_a_broadcast_factor_is_refused():
    x, y = torch.randn(3, 8), torch.randn(8)
    result = run(GATED["two projections"], x, y)
    assert result.refusals("gated_activation") == ["the gate and its factor differ in shape"]
    assert torch.equal(result.output, y * F.silu(x))


def test_a_disabled_rule_does_not_run():
    x = torch.randn(3, 8)
    result = run(QUICK_GELU["transformers"], x, disable_passes=["quick_gelu"])
    assert result.ops == {"aten.mul.Tensor": 2, "aten.sigmoid.default": 1}
    assert torch.equal(result.output, QUICK_GELU["transformers"](x))

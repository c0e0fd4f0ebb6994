import pytest
import torch

from tests.support import assert_as_accurate_as_eager, run


def rotate_half(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def transformers(x, cos, sin):
    x, cos, sin = x.transpose(1, 2), cos.transpose(1, 2), sin.transpose(1, 2)
    return x * cos + rotate_half(x) * sin


def halves(x, cos, sin):
    low, high = x.chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)


def interleaved(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), dim=-1).flatten(-2)


def gpt_j(x, cos, sin):
    return sin * torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2) + cos * x


def gpt_fast(x, cos, sin):
    pairs = x.float().reshape(*x.shape[:-1], -1, 2)
    rotated = [pairs[..., 0] * cos - pairs[..., 1] * sin, pairs[..., 1] * cos + pairs[..., 0] * sin]
    return torch.stack(rotated, -1).flatten(3).type_as(x)


def complex_numbers(x, cos, sin):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * torch.complex(cos.float(), sin.float())).flatten(3).type_as(x)


def partial(x, cos, sin):
    return torch.cat((halves(x[..., :16], cos, sin), x[..., 16:]), dim=-1)


def partial_whole_heads(x, cos, sin):
    rotated, passed = x[..., :8], x[..., 8:]
    return torch.cat((rotated * cos + rotate_half(rotated) * sin, passed), dim=-1)


def operands(angles, dtype=torch.float32):
    theta = torch.randn(2, 5, 1, angles)
    return torch.randn(2, 5, 3, 32).to(dtype), theta.cos().to(dtype), theta.sin().to(dtype)


FORMS = {
    transformers: 32,
    halves: 16,
    interleaved: 16,
    gpt_j: 32,
    gpt_fast: 16,
    complex_numbers: 16,
    partial: 8,
    partial_whole_heads: 8,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False)])
def test_each_form_becomes_one_op(form, dtype, dynamic):
    args = operands(FORMS[form], dtype)
    result = run(form, *args, dynamic=dynamic)
    assert result.fused == {"rope": 1}
    assert result.report["routes"] == {"rope": 1}
    assert not any(name.startswith(("aten.mul", "aten.add", "aten.neg", "aten.clone")) for name in result.ops)
    assert result.ops.get("aten.cat.default", 0) in (0, 2)  # the two tables, never the parts of x
    assert_as_accurate_as_eager(result.output, form, *args)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x, c, s: x * c - rotate_half(x) * s, "a sign differs"),
        (lambda x, c, s: x * c + torch.cat((x[..., 16:], -x[..., :16]), -1) * s, "a sign differs"),
        (lambda x, c, s: x * c + rotate_half(x + 1) * s, "the rotated operand is not the one that cos multiplies"),
        (
            lambda x, c, s: x * c + torch.cat((-x[..., :16], x[..., 16:]), -1) * s,
            "the parts are not the first and the second half of the last dimension",
        ),
        (
            lambda x, c, s: x * c + torch.cat((-x[1:], x[:1]), 0) * s,
            "the parts are joined along dimension 0, not the last",
        ),
    ],
)
def test_a_look_alike_keeps_its_values_and_is_refused_with_a_reason(model, reason):
    args = operands(32)
    result = run(model, *args)
    assert result.refusals("rope") == [reason]
    assert torch.equal(result.output, model(*args))


def test_layers_share_the_widened_tables():
    def two_layers(x, cos, sin):
        return halves(halves(x, cos, sin).tanh(), cos, sin)

    args = operands(16)
    result = run(two_layers, *args)
    assert result.ops == {"rope": 2, "aten.cat.default": 2, "aten.tanh.default": 1}
    assert_as_accurate_as_eager(result.output, two_layers, *args)


def test_interleaved_channels_may_be_rotated_into_neox_order():
    def deepseek(x, cos, sin):
        even, odd = x[..., ::2], x[..., 1::2]
        return torch.cat((even * cos - odd * sin, odd * cos + even * sin), dim=-1)

    args = torch.randn(2, 3, 4, 16), *torch.randn(2, 2, 3, 1, 8)
    result = run(deepseek, *args)
    assert result.ops["rope"] == 1 and "aten.mul.Tensor" not in result.ops
    assert_as_accurate_as_eager(result.output, deepseek, *args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("over_all_heads", [False, True])
def test_a_norm_of_each_head_joins_the_rotation(dtype, over_all_heads):
    def model(x, weight, cos, sin):
        rows = x.flatten(2) if over_all_heads else x
        return transformers(torch.rms_norm(rows, weight.shape, weight, 1e-3).view(x.shape), cos, sin)

    weight = torch.randn(64 if over_all_heads else 16, dtype=dtype)
    args = torch.randn(2, 3, 4, 16, dtype=dtype), weight, *torch.randn(2, 2, 3, 1, 16, dtype=dtype)
    result = run(model, *args)
    assert result.ops == ({"rms_norm": 1, "rope": 1} if over_all_heads else {"norm_rope": 1})
    assert_as_accurate_as_eager(result.output, model, *args)


def test_one_split_written_three_times_with_float32_offset_weights():
    def model(qkv, weight, cos, sin):
        def head(index):
            x = qkv.split(32, dim=-1)[index].unflatten(-1, (2, 16)).float()
            x = (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + weight)).to(qkv.dtype)
            return x * cos + torch.cat((-x.chunk(2, -1)[1], x.chunk(2, -1)[0]), -1) * sin

        return head(0), head(1), qkv.split(32, dim=-1)[2] * 2

    args = torch.randn(5, 96).bfloat16(), torch.randn(16) / 9, *torch.randn(2, 5, 1, 16).bfloat16()
    result = run(model, *args)
    assert result.ops == {"norm_rope": 2, "aten.mul.Tensor": 1}
    assert_as_accurate_as_eager(result.output, model, *args)

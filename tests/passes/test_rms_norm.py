import pytest
import torch
import torch.nn.functional as F
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from tests.models import randomise_norms
from tests.support import assert_as_accurate_as_eager, run


def llama(x, w, eps=1e-5):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


SPELLINGS = {
    "llama": llama,
    "functional": lambda x, w: F.rms_norm(x, x.shape[-1:], w, 1e-5),
    "functional, default eps": lambda x, w: F.rms_norm(x, x.shape[-1:]),
    "no casts": lambda x, w: x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5) * w,
    "weight first": lambda x, w: w * x * (1e-5 + x.square().mean(dim=2, keepdim=True)).rsqrt(),
    "divided": lambda x, w: w * x / torch.sqrt(torch.mean(x**2, -1, True) + 1e-5),
    "summed": lambda x, w: x * (x.pow(2).sum(-1, keepdim=True) / x.shape[-1] + 1e-5) ** -0.5 * w,
    "unsqueezed": lambda x, w: x * (1 / (x.pow(2).mean(-1).unsqueeze(-1) + 1e-5).sqrt()) * w,
    "one plus weight": lambda x, w: (llama(x.float(), 1) * (1 + w.float())).type_as(x),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False)])
def test_each_spelling_becomes_one_op(spelling, dtype, dynamic):
    x, w = torch.randn(2, 5, 70, dtype=dtype), torch.randn(70, dtype=dtype)
    result = run(SPELLINGS[spelling], x, w, dynamic=dynamic)
    assert result.ops == {"rms_norm": 1}
    assert result.report["refused"] == []
    if "default eps" in spelling:
        torch.testing.assert_close(result.output, SPELLINGS[spelling](x, w))
    else:
        assert_as_accurate_as_eager(result.output, SPELLINGS[spelling], x, w)


def test_each_layer_keeps_its_own_eps_under_dynamic_shapes():
    class Layers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norms = torch.nn.ModuleList(
                [LlamaRMSNorm(32, 1e-5), LlamaRMSNorm(32, 1e-8), torch.nn.RMSNorm(32, 3e-4)]
            )

        def forward(self, x):
            return [norm(x) for norm in self.norms]

    model, x = randomise_norms(Layers()), 1e-3 * torch.randn(6, 32)
    function = torch.compile(model, backend="ascend", dynamic=True, options={"cache_dir": None})
    assert_as_accurate_as_eager(function(x), model, x)
    assert run(model, x).fused == {"rms_norm": 3}


def test_float32_one_plus_weight_with_bfloat16_activations():
    model, x = Gemma3RMSNorm(48), torch.randn(3, 48, dtype=torch.bfloat16)
    model.weight.normal_()
    result = run(model, x)
    assert result.ops == {"rms_norm": 1}
    assert_as_accurate_as_eager(result.output, model, x)


def test_a_rounding_that_shows_in_the_result_is_kept():
    x, w = torch.randn(3, 48, dtype=torch.bfloat16), torch.randn(48)
    result = run(llama, x, w)
    assert result.fused == {"rms_norm": 1}
    torch.testing.assert_close(result.output, llama(x, w))


def _statistic_is_returned(x, y):
    scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)
    return x * scale, scale


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (
            lambda x, y: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-5),
            "the mean is over dimensions [0], not the last",
        ),
        (lambda x, y: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-5), "the mean does not keep its dimension"),
        (lambda x, y: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-5), "a constant is 4, not 2"),
        (lambda x, y: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) - 1e-5), "a sign differs"),
        (
            lambda x, y: y * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5),
            "x is not the same operand in each place",
        ),
        (
            lambda x, y: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) / 7 + 1e-5),
            "the sum is not divided by the width",
        ),
        (lambda x, y: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + y.abs()), "eps is not a constant"),
        (_statistic_is_returned, "an inner value, rsqrt, is needed elsewhere"),
    ],
)
def test_a_look_alike_keeps_its_values_and_is_refused_with_a_reason(model, reason):
    x, y = torch.randn(8, 8), torch.randn(8, 8)
    result = run(model, x, y)
    assert result.refusals("rms_norm") == [reason]
    torch.testing.assert_close(result.output, model(x, y), rtol=0, atol=0)


def _transformers_residual(x, residual, w):
    total = residual + x
    return llama(total, w), total


def _vllm_residual(x, residual, w):
    total = x.float() + residual.float()
    residual = total.to(x.dtype)
    return llama(total, 1).to(x.dtype) * w, residual


def _used_before_the_norm(x, residual, w):
    total = x + residual
    return total * 2, llama(total, w)


def _float32_stream(x, residual, w):
    total = x + residual.float()
    return llama(total, 1).to(x.dtype) * w, total


@pytest.mark.parametrize(
    ("model", "others"),
    [
        (_transformers_residual, {}),
        (_vllm_residual, {}),
        (_used_before_the_norm, {"aten.mul.Tensor": 1}),
        (_float32_stream, {"aten._to_copy.default": 3}),
    ],
)
def test_the_residual_add_joins_the_norm(model, others):
    args = [torch.randn(shape, dtype=torch.bfloat16) for shape in ((5, 64), (5, 64), 64)]
    result = run(model, *args)
    assert result.fused == {"rms_norm": 1, "add_rms_norm": 1}
    assert result.ops == {"add_rms_norm": 1, **others}
    assert_as_accurate_as_eager(result.output, model, *args)


def test_a_weight_made_from_the_sum_keeps_the_add_apart():
    def model(x, residual):
        total = x + residual
        return llama(total, total.mean(0))

    args = torch.randn(5, 64), torch.randn(5, 64)
    result = run(model, *args)
    assert result.refusals("add_rms_norm") == ["an inner value is needed before the operands are ready"]
    assert_as_accurate_as_eager(result.output, model, *args)

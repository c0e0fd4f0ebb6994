"""What the driver and the ops ask of every rule's operands: dtypes, sizes, scalars and values that are not finite."""

import pytest
import torch
import torch.nn.functional as F

from ascend_compile import ops
from ascend_compile.ops.quantized import random_int8
from tests.passes import test_moe
from tests.passes.test_quantization import per_token
from tests.passes.test_rms_norm import llama
from tests.support import ALL_OPS, assert_like_eager, with_value


def rope(x, table):
    low, high = x.chunk(2, -1)
    return x * table + torch.cat((-high, low), -1) * table.flip(-1)


ROW_BY_ROW = {
    "quick_gelu": lambda x, _: x * torch.sigmoid(1.702 * x),
    "gated_activation": lambda x, _: F.silu(x) * x.flip(0),
    "rms_norm": llama,
    "rope": rope,
    "quantize": lambda x, _: per_token(x),
}


@pytest.mark.parametrize("rule", ROW_BY_ROW)
def test_nan_and_infinity_spread_as_in_eager(rule):
    extremes = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e38, -1e38, -100, 1e-40])
    x = with_value(torch.randn(8, 16), (slice(1, None), 3), extremes)
    assert assert_like_eager(ROW_BY_ROW[rule], with_value(x, 0, 0), torch.randn(16)).fused == {rule: 1}


@pytest.mark.parametrize("rule", ROW_BY_ROW)
def test_an_empty_operand_is_refused(rule):
    result = assert_like_eager(ROW_BY_ROW[rule], torch.randn(0, 16), torch.randn(16))
    assert result.refusals(rule) == ["a tensor is empty, and the kernel needs at least one element"]


def paired_rope(first, second, table):
    return torch.stack((first * table - second * table.cos(), second * table + first * table.cos()), -1).flatten()


OF_THREE_OPERANDS = {
    "quick_gelu": lambda x, y, _: x * torch.sigmoid(1.702 * x) * y,
    "gated_activation": lambda x, y, _: F.silu(x) * y,
    "add_rms_norm": lambda x, y, weight: llama(x + y, weight),
    "rope of pairs": paired_rope,
    "activation_quant": lambda x, y, _: per_token(F.silu(x) * y),
}


@pytest.mark.parametrize("formula", OF_THREE_OPERANDS)
@pytest.mark.parametrize("shapes", [((), (), ()), ((), (8,), (8,)), ((8,), (8,), ())], ids=str)
def test_operands_with_no_dimensions_give_eager_s_values(formula, shapes):
    assert_like_eager(OF_THREE_OPERANDS[formula], *map(torch.randn, shapes))


def test_a_scalar_is_not_taken_for_the_channels_of_rope():
    result = assert_like_eager(paired_rope, *torch.randn(2), torch.randn(8))
    assert result.fused == {} and len(result.refusals("rope")) == 1


def test_a_cast_to_float8_stays_outside_the_fusion():
    result = assert_like_eager(lambda x, y: (F.silu(x) * y).to(torch.float8_e4m3fn).float(), *torch.randn(2, 3, 8))
    assert result.fused == {"gated_activation": 1}


def test_a_scalar_that_varies_is_refused():
    result = assert_like_eager(lambda x, k: x * torch.sigmoid(k * x), torch.randn(3, 8), 1.702, dynamic=True)
    assert result.refusals("quick_gelu") == ["k varies between calls, and the kernel needs a constant"]


def test_a_floor_of_nan_is_not_dropped():
    def quantize(x):
        scales = x.abs().amax(-1, keepdim=True).clamp(min=torch.nan) / 127
        return (x / scales).round().clamp(-128, 127).to(torch.int8), scales

    result = assert_like_eager(quantize, torch.randn(3, 8))
    assert result.fused == {} and result.refusals("quantize")


@pytest.mark.parametrize(
    ("convert", "shape", "reason"),
    [
        (torch.Tensor.half, (1, 1), "the sums can overflow float16, and the kernel scales them in float32"),
        (torch.Tensor.float, (), "the result has no dimensions, and the kernel gives rows"),
    ],
)
def test_int8_sums_that_the_kernel_would_treat_otherwise(convert, shape, reason):
    x, scale = random_int8(1, 512), convert(torch.full(shape, 0.01))
    result = assert_like_eager(lambda x, scale: convert(torch._int_mm(x, x.T).view(shape)) * scale * scale, x, scale)
    assert result.refusals("int8_linear") == [reason]


@pytest.mark.parametrize(
    ("index", "dtype", "reason"),
    [
        (3, torch.int8, "topk_ids is torch.int8, and moe needs int32 or int64"),
        (4, torch.bool, "topk_weights is torch.bool, and moe needs a float"),
    ],
)
def test_an_operand_that_the_op_does_not_declare_is_refused(index, dtype, reason):
    args = list(test_moe.operands())
    args[index] = args[index].to(dtype)
    assert assert_like_eager(test_moe.grouped, *args).refusals("moe") == [reason]


@pytest.mark.parametrize("op", ALL_OPS, ids=repr)
def test_an_op_is_defined_for_its_samples_and_for_no_int16_operand(op):
    for args in op.samples(torch.float32):
        assert op.refusal(args) is None
        for index in (index for index, each in enumerate(args) if isinstance(each, torch.Tensor)):
            reason = op.refusal((*args[:index], args[index].short(), *args[index + 1 :]))
            assert reason.startswith(f"{op.parameters[index]} is torch.int16")


def test_a_projection_that_is_read_by_its_strides_is_not_joined():
    def model(x, first, second):
        later_rows = F.linear(x, first).as_strided((2, 8), (8, 1), 8)
        return [ops.quick_gelu.functional(each) for each in (later_rows, F.linear(x, second))]

    result = assert_like_eager(model, torch.randn(3, 4), *torch.randn(2, 8, 4))
    assert result.ops["linear"] == result.ops["linear_activation"] == 1

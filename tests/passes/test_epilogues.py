"""GELU's spellings, and what a matmul takes in with it."""

import pytest
import torch
import torch.nn.functional as F
from transformers.activations import ACT2FN

from tests.support import assert_as_accurate_as_eager, assert_like_eager, planned_for_npu, run


@pytest.mark.parametrize(
    "name", ["gelu", "gelu_python", "gelu_new", "gelu_fast", "gelu_accurate", "quick_gelu", "relu", "silu"]
)
def test_a_bias_and_an_activation_join_the_matmul(name):
    def model(x, weight, bias):
        return activation(x @ weight + bias)

    activation, args = ACT2FN[name], (torch.randn(2, 9, 40), torch.randn(40, 50) / 4, torch.randn(50))
    result = run(model, *args)
    assert result.ops == {"linear_activation": 1}
    torch.testing.assert_close(result.output, model(*args))


def test_gelu_with_another_constant_is_refused():
    result = assert_like_eager(lambda x: 0.5 * x * (1 + torch.erf(x / 1.5)), torch.randn(4, 8))
    assert result.refusals("gelu") == ["the divisor is 1.5, and GELU's is 1.414214"]


def test_a_result_that_is_needed_before_its_activation_stays():
    result = assert_like_eager(lambda x, weight: (y := F.linear(x, weight), y.relu()), *torch.randn(2, 8, 8))
    assert "linear_activation" not in result.ops


def test_a_lora_adapter_is_added_by_its_second_matmul():
    def model(x, weight, down, up):
        """As PEFT's layer computes it."""
        return F.linear(x, weight) + F.linear(F.linear(F.dropout(x, training=False), down), up) * 0.75

    args = [torch.randn(shape).bfloat16() for shape in ((2, 5, 32), (48, 32), (4, 32), (48, 4))]
    result, planned = run(model, *args), planned_for_npu(model, *args)
    assert result.ops == {"joint_linear": 1, "add_linear": 1} and planned.report["launches"]["after"] == 3
    assert_as_accurate_as_eager(result.output, model, *args)

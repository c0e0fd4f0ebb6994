"""Kernels on values that a shortcut gets wrong: flat, huge and tiny rows, and large activations with no weight."""

import psutil
import pytest
import torch
import torch.nn.functional as F

from ascend_compile import ops
from ascend_compile.ops.weight_only import LOW_FIRST, UNPACKED, dequantize
from ascend_compile.targets.cpu import native_kernel
from tests.exact_cases import flat_rows
from tests.support import DTYPES, run

pytestmark = pytest.mark.usefixtures("_instruction_set")


@pytest.mark.parametrize("width", [100, 768])
def test_layer_norm_of_flat_rows_is_its_bias(width):
    x, (weight, bias) = torch.cat((flat_rows(width), torch.full((1, width), 1.5e38))), torch.randn(2, width)
    assert torch.equal(native_kernel(ops.layer_norm)(x, weight, bias, 1e-12), bias.expand_as(x))
    assert torch.equal(native_kernel(ops.add_layer_norm)(x, x, weight, bias, 1e-12)[0], bias.expand_as(x))


@pytest.mark.parametrize("chains", [False, True])
def test_layer_norm_of_huge_and_tiny_rows(chains):
    x = torch.randn(64) * torch.tensor([1e20, 1e36, 1e-15, 1])[:, None]
    result = run(lambda x: -F.layer_norm(x, [64], eps=0.0), x, chains=chains)
    assert ("elementwise" if chains else "layer_norm") in result.ops
    torch.testing.assert_close(result.output, -F.layer_norm(x.double(), [64], eps=0.0).float())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("path", ["rows", "panels", "columns"])
@pytest.mark.parametrize("packing", [UNPACKED, LOW_FIRST])
@pytest.mark.parametrize("zero", ["zero_points", "offsets", "zero_point"])
def test_a_weight_of_zero_adds_nothing_however_large_its_activation(dtype, path, packing, zero):
    x, codes = torch.randn(2 if path == "rows" else 9, 256), torch.randint(16, (48, 256), dtype=torch.uint8)
    x[0, 5], x[-1] = min(torch.finfo(dtype).max, 1e12), x[-1] + 200
    scales = (torch.randint(1, 8, (48, 4)) / 64).to(dtype)
    zeros = torch.full((48, 4), 3) if zero == "zero_point" else torch.randint(16, (48, 4))
    codes[:, 5], codes[7] = zeros[:, 0], zeros[7].repeat_interleave(64)
    words = codes if packing == UNPACKED else codes[:, ::2] | codes[:, 1::2] << 4
    words = words.T.contiguous().T if path == "columns" else words
    tables = scales, zeros if zero == "zero_points" else None, -zeros * scales if zero == "offsets" else None
    scheme = packing, False, 3.0 * (zero == "zero_point"), 1

    found = native_kernel(ops.weight_only_linear)(x.to(dtype), words, *tables, None, *scheme)
    exact = F.linear(x.to(dtype).double(), dequantize(words, *tables, *scheme).double())
    assert not found[:, 7].any()
    # float32 also loses some digits in the sum.
    digit = max(torch.finfo(dtype).eps, 1e-6)
    assert ((found - exact).abs() <= digit * exact.abs().amax(-1, keepdim=True)).all()


def test_the_scratch_memory_of_a_long_row_is_given_back():
    x, process = torch.randn(10_000_000), psutil.Process()
    before = process.memory_info().rss
    native_kernel(ops.layer_norm)(x, None, None, 1e-5)
    assert process.memory_info().rss - before < x.nbytes

"""Calls of the kernel that quantises a norm or a gated activation."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from ascend_compile import ops
from ascend_compile.targets.npu.kernels.quantization import produce_and_quantize
from tests.kernels.launches import poisoned_allocations


@dataclass(frozen=True)
class Rows:
    kind: str
    width: int
    scales: str = "token"
    """For each "token", for each "channel", or for the whole "tensor"."""
    residual: bool = False
    bias: bool = False
    weight: bool = True
    quant_min: int = -128
    rows: int = 3
    cores: int = 4

    def operands(self, dtype):
        torch.manual_seed(0)
        x, other = (2 * torch.randn(self.rows, 2 * self.width + 3)).to(dtype)[:, :-3].chunk(2, dim=1)
        is_norm = self.kind == "rms_norm"
        has_other = self.residual if is_norm else self.kind != "identity"
        weight, bias = (
            torch.randn(self.width).to(dtype) if is_norm and each else None for each in (self.weight, self.bias)
        )
        scale = zero_point = None
        if self.scales != "token":
            count = self.width if self.scales == "channel" else 1
            scale, zero_point = (0.02 + torch.rand(count) / 30).to(dtype), torch.randint(-20, 20, (count,)).to(dtype)
        return (
            x,
            other if has_other else None,
            weight,
            bias,
            scale,
            zero_point,
            self.kind,
            0.05,
            1.0,
            self.quant_min,
            1e-3,
        )

    def launch(self, operands):
        with poisoned_allocations():
            return produce_and_quantize(*operands, vector_cores=self.cores)

    def check(self, operands, result):
        x, other, weight, bias, scale, zero_point, kind, eps, weight_offset, quant_min, min_scale = operands
        scheme = scale, quant_min, min_scale, zero_point
        if kind == "rms_norm":
            expected = ops.norm_quant.reference(x, other, weight, eps, weight_offset, *scheme, bias)
        elif kind == "identity":
            expected = ops.quantize.reference(x, *scheme)
        else:
            expected = ops.activation_quant.reference(x, other, kind, *scheme)
        # A value near the middle of two steps may round to either.
        differences = (result[0].int() - expected[0].int()).abs()
        assert differences.max() <= 1 and differences.sum() <= 2 + (0.2 if self.bias else 0.01) * x.numel()
        rounding = torch.finfo(x.dtype).eps
        torch.testing.assert_close(result[1 : len(expected)], expected[1:], atol=0, rtol=rounding, equal_nan=True)


CASES = {
    "first_norm": Rows("rms_norm", 5120),
    "static_norm_with_a_residual_and_a_bias": Rows("rms_norm", 2100, "channel", residual=True, bias=True),
    "norm_without_a_weight": Rows("rms_norm", 20, "tensor", weight=False, quant_min=-127),
    "static_swiglu": Rows("silu", 6400, "channel"),
    "gelu": Rows("gelu", 2304, rows=5),
    "gelu_tanh": Rows("gelu_tanh", 100),
    "quick_gelu": Rows("quick_gelu", 64, "tensor"),
    "alone": Rows("identity", 4096, "channel"),
}


def any_rows():
    return st.builds(
        Rows,
        kind=st.sampled_from(["rms_norm", "rms_norm", "identity", *ops.ACTIVATIONS]),
        width=st.integers(1, 5000),
        scales=st.sampled_from(["token", "channel", "tensor"]),
        residual=st.booleans(),
        bias=st.booleans(),
        weight=st.booleans(),
        rows=st.integers(1, 5),
        cores=st.integers(1, 7),
    )

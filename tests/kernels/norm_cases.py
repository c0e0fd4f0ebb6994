"""Calls of the kernel that adds and norms with a weight as the model holds it."""

from dataclasses import dataclass

import torch

from ascend_compile import ops
from ascend_compile.targets.npu.kernels.norm import add_rms_norm
from tests.kernels.launches import poisoned_allocations


@dataclass(frozen=True)
class Norm:
    width: int
    weight_dtype: torch.dtype | None = None
    weight_offset: float = 1.0

    def operands(self, dtype):
        torch.manual_seed(0)
        x, residual = torch.randn(5, 2 * self.width + 3).to(dtype)[:, :-3].chunk(2, dim=1)
        return x, residual, torch.randn(self.width).to(self.weight_dtype or dtype), 0.05, self.weight_offset

    def launch(self, operands):
        with poisoned_allocations():
            return add_rms_norm(*operands, vector_cores=3)

    def check(self, operands, result):
        rounding = torch.finfo(operands[0].dtype).eps
        torch.testing.assert_close(result, ops.add_rms_norm.reference(*operands), atol=1e-7, rtol=rounding)


CASES = {"gemma": Norm(5376), "float32_weight": Norm(20, torch.float32, 0.0)}

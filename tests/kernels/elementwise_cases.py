"""Calls of the kernels that are written for row programs."""

from dataclasses import dataclass

import torch

from ascend_compile import ops
from ascend_compile.ops.chain import elementwise_results
from ascend_compile.ops.row_program import parse
from ascend_compile.targets.npu.kernels.elementwise import run_program


@dataclass(frozen=True)
class Sample:
    """One of the op's own, which together have every instruction."""

    index: int

    def operands(self, dtype):
        torch.manual_seed(0)
        return list(ops.elementwise.samples(dtype))[self.index]

    def launch(self, operands):
        results = [each.fill_(torch.nan) for each in elementwise_results(*operands)]
        run_program(parse(operands[1]), operands[0], results, vector_cores=3)
        return results

    def check(self, operands, result):
        # Stock Triton's interpreter truncates to bfloat16.
        rounding = torch.finfo(torch.bfloat16 if "bfloat16" in operands[1] else operands[0][0].dtype).eps
        expected = ops.elementwise.reference(*operands)
        torch.testing.assert_close(result, expected, atol=rounding, rtol=2 * rounding, equal_nan=True)


@dataclass(frozen=True)
class Wide(Sample):
    """Rows of several tiles, in a batch that shares one input."""

    def operands(self, dtype):
        torch.manual_seed(0)
        steps = ["load 0; load 1; mul 0 1; gelu 2", "load 0; load 1; max 0; sub 1 2"][self.index]
        inputs = [torch.randn(2, 5, 4200).to(dtype), torch.randn(4200).to(dtype)]
        return inputs, f"{steps}; store 3 {str(dtype).removeprefix('torch.')} 0 1 2", [2, 5], [4200]


CASES = {
    **{name: Sample(index) for index, name in enumerate(("norm", "masked", "functions", "activations", "comparisons"))},
    "wide": Wide(0),
    "wide_with_a_reduction": Wide(1),
}

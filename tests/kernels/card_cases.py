"""Calls at a model's sizes on all the cores of an A2, with enough rows that a core reuses each of its buffers."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from ascend_compile.ops.chain import elementwise_results
from ascend_compile.ops.row_builder import Builder
from ascend_compile.ops.row_program import parse
from ascend_compile.targets.npu.kernels.elementwise import run_program
from ascend_compile.targets.npu.kernels.norm import add_rms_norm
from tests.kernels.attention_cases import LatentStep, Step
from tests.kernels.elementwise_cases import Sample
from tests.kernels.launches import poisoned_allocations
from tests.kernels.norm_cases import Norm
from tests.kernels.prolog_cases import Prolog
from tests.kernels.quantization_cases import Rows

CUBE_CORES, VECTOR_CORES = 20, 40
ROWS = 2 * VECTOR_CORES + 5


@dataclass(frozen=True)
class ManyNorms(Norm):
    def operands(self, dtype):
        _, _, *rest = super().operands(dtype)
        return *torch.randn(2, ROWS, self.width).to(dtype), *rest

    def launch(self, operands):
        with poisoned_allocations():
            return add_rms_norm(*operands, vector_cores=VECTOR_CORES)


FORMULAS = {
    "gate": lambda x, y: x.apply("sigmoid") * y,
    "select": lambda x, y: x.apply("less", y).apply("where", x, y.apply("tanh")),
    "softmax": lambda x, y: (weights := (x + y - (x + y).apply("max")).apply("exp")) / weights.apply("sum"),
    "layer_norm": lambda x, y: (
        (x - (mean := x.apply("mean"))) / (x.apply("deviation", mean, x.apply("width")) + 1.0) * y
    ),
}


@dataclass(frozen=True)
class Chain:
    """A generated kernel of a matrix and a second input, which is a "matrix", a "row" or a "column"."""

    formula: str
    width: int
    rows: int = ROWS
    second: str = "row"
    column_stride: int = 1
    cores: int = VECTOR_CORES

    check = Sample.check

    def operands(self, dtype):
        torch.manual_seed(0)
        x = torch.randn(self.rows, self.width * self.column_stride + 3).to(dtype)[:, 3 :: self.column_stride]
        y = torch.randn({"matrix": x.shape, "row": [self.width], "column": [self.rows, 1]}[self.second]).to(dtype)
        builder = Builder()
        result = FORMULAS[self.formula](builder.load(x), builder.load(y))
        return builder.operands([(result, dtype, (0, 1))], [self.rows])

    def launch(self, operands):
        results = [each.fill_(torch.nan) for each in elementwise_results(*operands)]
        run_program(parse(operands[1]), operands[0], results, vector_cores=self.cores)
        return results


def chains():
    return st.builds(
        Chain,
        formula=st.sampled_from(list(FORMULAS)),
        width=st.integers(1, 70) | st.integers(1, 5000),
        rows=st.integers(1, 40),
        second=st.sampled_from(["matrix", "row", "column"]),
        column_stride=st.sampled_from([1, 1, 2, 3]),
        cores=st.integers(1, 4),
    )


CASES = {
    "decode": Step(((1, 1500), (1, 127), (0, 0), (1, 700), (1, 1)), kv_heads=8, cores=CUBE_CORES, longest_query=1),
    "mixed": Step(((1, 600), (1, 129), (150, 300)), cores=CUBE_CORES),
    "mla": LatentStep(((1, 900), (1, 33), (1, 300)), group=16, cores=CUBE_CORES, longest_query=1),
    "prolog": Prolog(slots=tuple(range(-1, ROWS)), block_size=128, normed=True, looked_up=True, cores=VECTOR_CORES),
    "norm": ManyNorms(5376),
    "quantize": Rows("rms_norm", 5120, residual=True, rows=ROWS, cores=VECTOR_CORES),
    "elementwise": Chain("layer_norm", 1152),
}

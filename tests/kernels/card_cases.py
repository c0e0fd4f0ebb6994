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
from tests.kernels.decode_cases import DecodeStep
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
    second_dtype: torch.dtype | None = None
    column_stride: int = 1
    cores: int = VECTOR_CORES

    check = Sample.check

    def _random(self, shape, dtype):
        *rows, width = shape
        values = torch.randn(*rows, 2 * width + 3)
        values = values > 0 if dtype == torch.bool else values if dtype.is_floating_point else 3 * values.abs()
        return values.to(dtype).as_strided(shape, (*values.stride()[:-1], self.column_stride), 3)

    def operands(self, dtype):
        torch.manual_seed(0)
        shapes = {"matrix": (self.rows, self.width), "row": (self.width,), "column": (self.rows, 1)}
        x, y = self._random(shapes["matrix"], dtype), self._random(shapes[self.second], self.second_dtype or dtype)
        builder = Builder()
        result = FORMULAS[self.formula](builder.load(x), builder.load(y))
        # With two rows, a transposed result has the largest stride that the kernel is given.
        return builder.operands([(result, dtype, (1, 0) if self.rows == 2 else (0, 1))], [self.rows])

    def launch(self, operands):
        results = [each.fill_(torch.nan) for each in elementwise_results(*operands)]
        run_program(parse(operands[1]), operands[0], results, vector_cores=self.cores)
        return results


def chains():
    return st.builds(
        Chain,
        formula=st.sampled_from(list(FORMULAS)),
        width=st.integers(1, 70) | st.integers(1, 5000),
        rows=st.integers(1, 3) | st.integers(1, 40),
        second=st.sampled_from(["matrix", "row", "column"]),
        second_dtype=st.sampled_from([None, torch.float32, torch.bool, torch.int8, torch.uint8, torch.int32]),
        column_stride=st.sampled_from([1, 1, 2, 0]),
        cores=st.integers(1, 4),
    )


CASES = {
    "decode": Step(((1, 1500), (1, 127), (0, 0), (1, 700), (1, 1)), kv_heads=8, cores=CUBE_CORES, longest_query=1),
    "decode_with_its_kv_write": DecodeStep(((1, 1025), (1, 128), (0, 0), (1, 1)), kv_heads=8, cores=CUBE_CORES),
    "mixed": Step(((1, 600), (1, 129), (150, 300)), cores=CUBE_CORES),
    "mla": LatentStep(((1, 900), (1, 33), (1, 300)), group=16, cores=CUBE_CORES, longest_query=1),
    "prolog": Prolog(slots=tuple(range(-1, ROWS)), block_size=128, normed=True, looked_up=True, cores=VECTOR_CORES),
    "norm": ManyNorms(5376),
    "quantize": Rows("rms_norm", 5120, residual=True, rows=ROWS, cores=VECTOR_CORES),
    "elementwise": Chain("layer_norm", 1152),
}
# The vendor's compiler refused or miscompiled the plain way to write each of these.
STRIDED = {
    "every_other_column": Chain("gate", 24, rows=4, second_dtype=torch.int8, column_stride=2),
    "one_column_repeated": Chain("softmax", 24, rows=4, column_stride=0),
    "transposed": Chain("select", 70, rows=2, second="matrix", column_stride=2),
}

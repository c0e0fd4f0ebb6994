"""A chain of elementwise ops and reductions over the last dimension, as one op."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_compile.ops.definition import TOLERANCE, Call, op
from ascend_compile.ops.row_builder import Builder
from ascend_compile.ops.row_program import MEANINGS, parse


def elementwise_results(inputs: list[Tensor], program: str, leading: list[int], widths: list[int]) -> list[Tensor]:
    return [
        torch.empty_permuted((*leading, width), store.order, dtype=store.dtype, device=inputs[0].device)
        for store, width in zip(parse(program).stores, widths, strict=True)
    ]


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    """Together they have every instruction."""
    x, plain = torch.randn(2, 3, 140, dtype=dtype), (0, 1, 2)
    rows = Builder()
    total = rows.load(x[..., 70:]) + rows.load(torch.randn(2, 1, 70))
    spread = (mean := total.apply("mean")), total.apply("width")
    normed = (total - mean) / total.apply("deviation", *spread)
    column = total.apply("variance", *spread).apply("sqrt").apply("mul_add", total.apply("sum"), mean)
    yield rows.operands([(total, dtype, plain), (normed, dtype, (1, 0, 2)), (column, torch.float32, plain)], [2, 3])
    scores = rows.load(x)
    masked = rows.load(torch.arange(140) % 3 > 0).apply("where", scores, -torch.inf)
    yield rows.operands([((masked - masked.apply("max")).apply("exp"), dtype, plain)], [2, 3])
    row, column = rows.load(x[0]), rows.load(x[1, :, :1])
    exact = [*map(row.apply, ("neg", "abs", "floor", "sin", "cos", "tanh")), row.apply("abs").apply("log")]
    smooth = map(row.apply, ("erf", "sigmoid", "gelu", "gelu_tanh", "bfloat16", "float16"))
    for values, result in (
        ([*exact, row.apply("maximum", column)], dtype),
        ([*smooth, row.apply("minimum", column)], dtype),
        ([row.apply("less", column), row.apply("less_equal", column), row.apply("equal", row)], torch.bool),
    ):
        yield rows.operands([(each, result, (0, 1)) for each in values], [3])


def _tolerance(call: Call) -> float:
    program = parse(call["program"])
    roundings = [getattr(torch, each.name) for each in program.instructions if each.name.endswith("float16")]
    return max(TOLERANCE.get(each, 1e-4) for each in (*roundings, *(store.dtype for store in program.stores)))


@op(fake=elementwise_results, samples=_samples, tolerance=_tolerance)
def elementwise(inputs: list[Tensor], program: str, leading: list[int], widths: list[int]) -> list[Tensor]:
    """Run a row program. Its results have the `leading` sizes, to which the inputs broadcast, and a width each."""
    parsed, values = parse(program), list[Tensor]()
    for name, operands, literal in parsed.instructions:
        if name == "load":
            values.append(inputs[int(literal)].float())
        elif name == "constant":
            values.append(torch.full((1,), literal, dtype=torch.float32, device=inputs[0].device))
        else:
            values.append(MEANINGS[name](*(values[each] for each in operands)))
    results = elementwise_results(inputs, program, leading, widths)
    return [result.copy_(values[store.value]) for result, store in zip(results, parsed.stores, strict=True)]

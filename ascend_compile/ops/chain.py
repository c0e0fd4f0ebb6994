"""A chain of elementwise ops and reductions over the last dimension, as one op."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_compile.ops.definition import TOLERANCE, Call, op
from ascend_compile.ops.row_program import MEANINGS, parse


def elementwise_results(inputs: list[Tensor], program: str, leading: list[int], widths: list[int]) -> list[Tensor]:
    return [
        torch.empty_permuted((*leading, width), store.order, dtype=store.dtype, device=inputs[0].device)
        for store, width in zip(parse(program).stores, widths, strict=True)
    ]


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    """Together they have every instruction."""
    name, x = str(dtype).removeprefix("torch."), torch.randn(2, 3, 140, dtype=dtype)
    norm = "load 0; load 1; add 0 1; mean 2; width 2; variance 2 3 4; sub 2 3; deviation 2 3 4; div 6 7; sqrt 5"
    stores = f"store 2 {name} 0 1 2; store 8 {name} 1 0 2; store 11 float32 0 1 2"
    yield [x[..., 70:], torch.randn(2, 1, 70)], f"{norm}; sum 2; mul_add 9 10 3; {stores}", [2, 3], [70, 70, 1]
    masked = "load 0; load 1; constant -inf; where 1 0 2; max 3; sub 3 4; exp 5"
    yield [x, torch.arange(140) % 3 > 0], f"{masked}; store 6 {name} 0 1 2", [2, 3], [140]
    for steps, result in (
        (["neg 0", "abs 0", "floor 0", "sin 0", "cos 0", "tanh 0", "log 3", "maximum 0 1"], name),
        (["erf 0", "sigmoid 0", "gelu 0", "gelu_tanh 0", "bfloat16 0", "float16 0", "minimum 0 1"], name),
        (["less 0 1", "less_equal 0 1", "equal 1 1"], "bool"),
    ):
        stores = "; ".join(f"store {2 + index} {result} 0 1" for index in range(len(steps)))
        yield [x[0], x[1, :, :1]], f"load 0; load 1; {'; '.join(steps)}; {stores}", [3], [140] * len(steps)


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

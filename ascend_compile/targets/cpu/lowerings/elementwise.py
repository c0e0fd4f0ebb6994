"""Fused chains."""

import functools

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile._torch.operators import outside_dispatch_modes
from ascend_compile._torch.symbolic import guard_or_false
from ascend_compile.ops.chain import elementwise_results
from ascend_compile.ops.row_program import NAMES, parse
from ascend_compile.targets.cpu.graph import launch
from ascend_compile.targets.limits import need
from ascend_compile.targets.lowering import lowering

# One thread keeps a whole row of each value.
_WIDEST_REDUCED_ROW = 1 << 18


@functools.cache
def _code(program: str) -> Tensor:
    """As `Chain::decode` reads it."""
    parsed = parse(program)
    rows = [
        [NAMES.index(name), *(*operands, *(operands[-1:] or (0,)) * 3)[:3], literal]
        for name, operands, literal in parsed.instructions
    ]
    with outside_dispatch_modes():
        return torch.tensor(
            [*rows, *([0, each.value, 0, 0, 0] for each in parsed.stores)], dtype=torch.float32, device="cpu"
        )


def _has_short_rows(call: ops.Call) -> bool:
    widths = [*call["widths"], *(each.shape[-1] for each in call["inputs"])]
    return not parse(call["program"]).has_reductions or not any(
        guard_or_false(each > _WIDEST_REDUCED_ROW) for each in widths
    )


@lowering(
    ops.elementwise,
    target="cpu",
    dtypes=None,
    needs=[need(f"rows of up to {_WIDEST_REDUCED_ROW} values where one is reduced", _has_short_rows)],
)
def elementwise(inputs: list[Tensor], program: str, leading: list[int], widths: list[int]) -> list[Tensor]:
    results = elementwise_results(inputs, program, leading, widths)
    tensors = {
        f"{kind}_{at}": each for kind, some in (("in", inputs), ("out", results)) for at, each in enumerate(some)
    }
    launch("elementwise", code=_code(program), **tensors)
    return results

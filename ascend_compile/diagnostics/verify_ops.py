"""Check a lowering against its op's reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ascend_compile._torch.tensors import tree_map_only
from ascend_compile.errors import VerificationError
from ascend_compile.ops import Call, Op, results_of


def relative_error(op: Op, run: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, float]:
    """What `run` returns, and its worst error in a result or a written cache, as a share of the largest value."""
    args = op.bind(*args)
    copies = tree_map_only(Tensor, lambda each: each.detach().to("cpu", copy=True), args)
    returned = run(*args)
    expected = (*results_of(op.reference(*copies)), *(copies[index] for index in op.written))
    actual = (*results_of(returned), *(args[index] for index in op.written))
    real = op.real_rows(*copies) if op.real_rows else ...
    errors = [
        error_of(*pair, real if index < op.result_count else ...)
        for index, pair in enumerate(zip(actual, expected, strict=True))
    ]
    return returned, max(errors, default=0.0)


def wrong_numbers(call: Call, run: Callable[..., Any]) -> str | None:
    """How `run` differs from the op's reference, if it does."""
    error, allowed = relative_error(call.op, run, call.args)[1], call.tolerance
    if error <= allowed:
        return None
    return f"gives wrong numbers: its error is {error:.3g} of the largest value, and {allowed:.3g} is allowed"


def error_of(actual: Tensor, expected: Tensor, rows: Any = ...) -> float:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return torch.inf
    # A value near the middle of two int8 steps may round to either.
    slack = actual.dtype == torch.int8
    actual, expected = actual.cpu()[rows].double(), expected[rows].double()
    # Padding and unwritten cache slots may hold anything, and nothing is asked of what follows from them.
    finite = expected.isfinite()
    if not finite.any():
        return 0.0
    difference = (actual[finite] - expected[finite]).abs().nan_to_num(torch.inf).max().sub(float(slack)).clamp(min=0)
    return float(difference / expected[finite].abs().max().clamp(min=torch.finfo(torch.float32).tiny))


def verified(op: Op, run: Callable[..., Any], label: str) -> Callable[..., Any]:
    """`run`, raising if it differs from the reference."""

    def verify(*args: Any) -> Any:
        returned, error = relative_error(op, run, args)
        if error > (allowed := Call(op, args).tolerance):
            raise VerificationError(
                f"{label} differs from the reference of {op!r}: its error is {error:.3g} of the largest value, "
                f"and {allowed:.3g} is allowed"
            )
        return returned

    return verify

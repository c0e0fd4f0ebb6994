"""What every native kernel asks of its operands."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ascend_compile.ops import Call, Op
from ascend_compile.rewrite.sizes import is_one
from ascend_compile.targets.limits import FLOATS, Need
from ascend_compile.targets.lowering import Function, lowering

_KERNEL_DTYPES = (*FLOATS, torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64)


def native_lowering(op: Op, *needs: Need) -> Callable[[Function], Function]:
    return lowering(op, target="cpu", needs=(_plain_operands, *needs))


def _plain_operands(call: Call) -> str | None:
    if call.args[0].dim() == 0:
        return "takes no tensor without dimensions"
    for each in call.args:
        if isinstance(each, Tensor) and (each.dtype not in _KERNEL_DTYPES or each.is_neg()):
            return f"takes no {each.dtype} operand"
        if isinstance(each, Tensor) and each.device.type not in ("cpu", "meta"):
            return f"takes no tensor on {each.device}"
    reason = call.op.refusal(call.args)
    return reason and f"is not defined here: {reason}"


def never_copied(*parameters: str) -> Need:
    """Other operands are copied if their last stride is not 1. These are too large for that, or are written."""

    def reason(call: Call) -> str | None:
        given = [name for name in parameters if call[name] is not None]
        strided = [name for name in given if call[name].stride(-1) != 1 and call[name].shape[-1] != 1]
        return f"needs the rows of {strided[0]} to be contiguous" if strided else None

    return reason


def matrices(*parameters: str) -> Need:
    """A matmul reads a weight where it lies, by its rows or, if it holds floats, by its columns."""

    def reason(call: Call) -> str | None:
        by_columns = [
            name
            for name in parameters
            if call[name] is not None and call[name].is_floating_point() and is_one(call[name].stride(-2))
        ]
        return never_copied(*(name for name in parameters if name not in by_columns))(call)

    return reason


def dense_rows(x: Any) -> Any:
    """Kernels take any strides but the last."""
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


FIRST_RESULT_ONLY: dict[Callable[..., Any], Callable[..., Any]] = {}


def for_first_result_of(lowered: Callable[..., Any]) -> Callable[[Function], Function]:
    """The function runs in that lowering's place where nothing reads the op's other results."""

    def register(function: Function) -> Function:
        FIRST_RESULT_ONLY[lowered] = function
        return function

    return register

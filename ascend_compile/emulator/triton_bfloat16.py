"""Triton's interpreter holds bfloat16 as uint16 and computes on those integers. Here it goes through float32."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from ascend_compile import foreign


def _is_bfloat16(kind: Any) -> bool:
    """Types are slow to compare, and every operation asks."""
    return bool(kind.scalar.name == "bf16")


def _widened(value: Any) -> Any:
    if not _is_bfloat16(value.dtype):
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(data: Any) -> Any:
    """To the nearest bfloat16, and to the even one of two as near."""
    floats = np.asarray(data, np.float32)
    bits = floats.view(np.uint32)
    nearest = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return TensorHandle(np.where(np.isnan(floats), 0x7FC0, nearest).astype(np.uint16), tl.bfloat16)


def mend_interpreter() -> None:
    def cast_through_float32(cast: Any, builder: Any, value: Any, dtype: Any) -> Any:
        return _rounded(_widened(value).data) if _is_bfloat16(dtype) else cast(builder, _widened(value), dtype)

    def binary_through_float32(binary: Any, builder: Any, left: Any, right: Any, operation: Any) -> Any:
        result = binary(builder, _widened(left), _widened(right), operation)
        # The interpreter gives a comparison its operands' dtype, to which a later broadcast would convert it.
        if result.data.dtype == bool:
            return TensorHandle(result.data, tl.int1)
        return _rounded(result.data) if _is_bfloat16(left.dtype) else result

    foreign.wrap(InterpreterBuilder, "cast_impl", cast_through_float32)
    foreign.wrap(InterpreterBuilder, "binary_op", binary_through_float32)
    foreign.wrap(
        InterpreterBuilder,
        "create_dot",
        lambda dot, builder, a, b, *rest: dot(builder, _widened(a), _widened(b), *rest),
    )
    foreign.replace(InterpreterBuilder, "get_bf16", lambda _, value: _rounded([value]))

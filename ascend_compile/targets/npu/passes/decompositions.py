"""Take apart the ATen operators that torch_npu keeps whole and a CPU does not, so that rules see one graph on both."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ascend_compile._torch.operators import OpOverload, PrivateAten

aten = torch.ops.aten


def _softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    return PrivateAten.softmax(x if dtype is None else x.to(dtype), dim, False)


def _cast(x: Tensor, dtype: torch.dtype) -> Any:
    return PrivateAten.to_copy(x, dtype=dtype)


def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """Only those that rules look inside. Any other, such as an LSTM, is better left to the vendor's kernel."""
    if not hasattr(torch, "npu"):
        return {}
    composites = (aten.matmul.default, aten.repeat_interleave.self_int, aten.one_hot.default, aten.contiguous.default)
    return {
        **{op: op.decompose for op in composites},
        aten.softmax.int: _softmax,
        torch.ops.npu._npu_dtype_cast.default: _cast,
    }

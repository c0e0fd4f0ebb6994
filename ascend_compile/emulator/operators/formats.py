"""Casts, fills and the card's internal formats.

A tensor carries its format as on a card, by torch_npu's own rules. Its elements stay in the ordinary order.
"""

from typing import Any

import torch
from torch import Tensor

from ascend_compile.emulator import runtime
from ascend_compile.emulator.operators.registry import HOST_FUNCTIONS, stand_in

FRACTAL_NZ = 29


def format_of(tensor: Tensor) -> int:
    return int(torch.ops.npu.get_npu_format(tensor))


def _format_cast(x: Tensor, acl_format: int, *_: Any, **__: Any) -> Tensor:
    if format_of(x) == acl_format:
        return x
    cast: Tensor = torch.ops.npu.empty_with_format(x.shape, dtype=x.dtype, device=x.device, acl_format=acl_format)
    return cast.copy_(x)


HOST_FUNCTIONS["npu::npu_format_cast"] = HOST_FUNCTIONS["npu::_npu_format_cast"] = _format_cast


@stand_in("npu::_npu_dtype_cast")
def dtype_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True)


@stand_in("aten::zero_")
def zero(x: Tensor) -> None:
    """A cache may be far larger than the host's memory, so zeroing it must not touch it."""
    if x.is_contiguous():
        runtime.LIBRARY.emulator_zero(x.data_ptr(), x.nbytes)
    else:
        x.zero_()


def _zeros(size: list[int], **options: Any) -> Tensor:
    return torch.empty(size, **options).zero_()


HOST_FUNCTIONS["aten::zeros"] = _zeros

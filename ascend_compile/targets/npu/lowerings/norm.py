"""Lowerings of RMSNorm."""

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile.rewrite.inline import once_per_step
from ascend_compile.targets.limits import size_symbols
from ascend_compile.targets.lowering import lowering
from ascend_compile.targets.npu import vendor
from ascend_compile.targets.npu.limits import AT_MOST_8_DIMENSIONS, LARGE_CHIPS
from ascend_compile.targets.npu.runtime.derived import from_weights

rows, D = size_symbols("rows D")


@once_per_step
def _ones(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.ones(width, dtype=dtype, device=device)


@from_weights
def _offset_gamma(weight: Tensor, offset: float, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) + offset if offset else weight.to(dtype)


def gamma(x: Tensor, weight: Tensor | None, offset: float, dtype: torch.dtype) -> Tensor:
    if weight is None:
        return _ones(x.shape[-1], dtype, x.device)
    return _offset_gamma(weight, offset, dtype) if offset or weight.dtype != dtype else weight


def _normed(x: Tensor, gains: Tensor, eps: float) -> Tensor:
    return vendor.npu_rms_norm(x[None] if x.dim() == 1 else x, gains, eps)[0].view(x.shape)


@lowering(
    ops.rms_norm,
    chips=LARGE_CHIPS,
    needs=[AT_MOST_8_DIMENSIONS],
    source="op-plugin docs, npu_rms_norm; on A5, vllm-ascend's use of it",
)
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    # 1 + w would lose most of w's digits in 16 bits, and these chips take a float32 gamma.
    exact = weight is None or (weight.dtype == x.dtype and not weight_offset)
    return _normed(x, gamma(x, weight, weight_offset, x.dtype if exact else torch.float32), eps)


@lowering(
    ops.rms_norm, chips=["310P"], needs=[AT_MOST_8_DIMENSIONS], limits=[D >= 16], source="op-plugin docs, npu_rms_norm"
)
def rms_norm_in_one_dtype(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    return _normed(x, gamma(x, weight, weight_offset, x.dtype), eps)


@lowering(
    ops.add_rms_norm, needs=[AT_MOST_8_DIMENSIONS], limits=(rows > 0, D > 0), source="op-plugin docs, npu_add_rms_norm"
)
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float
) -> tuple[Tensor, Tensor]:
    normed, _, total = vendor.npu_add_rms_norm(x, residual, gamma(x, weight, weight_offset, x.dtype), eps)
    return normed, total

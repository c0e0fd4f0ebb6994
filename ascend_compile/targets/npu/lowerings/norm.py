"""Lowerings of RMSNorm and LayerNorm."""

from typing import Any

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile.rewrite.inline import once_per_step
from ascend_compile.targets.limits import FLOAT16S, need, size_symbols
from ascend_compile.targets.lowering import lowering
from ascend_compile.targets.npu import vendor
from ascend_compile.targets.npu.limits import AT_MOST_8_DIMENSIONS, LARGE_CHIPS, RESIDUAL_LIKE_X
from ascend_compile.targets.npu.lowerings import triton_ops
from ascend_compile.targets.npu.lowerings.matmul import as_matrix
from ascend_compile.targets.npu.runtime.derived import from_weights

rows, T, D = size_symbols("rows T D")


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


def derives_gamma(call: ops.Call) -> bool:
    """Whether the vendor's operators for a sum and its norm would need another weight than the model's own."""
    return call["weight"] is not None and bool(call["weight_offset"] or call["weight"].dtype != call.dtype)


@lowering(
    ops.rms_norm,
    chips=LARGE_CHIPS,
    modes=("aclgraph", "eager"),
    needs=[
        AT_MOST_8_DIMENSIONS,
        need("a weight of its dtype", lambda call: call["weight"] is not None and _of_one_dtype(call, "weight")),
        need("a weight to which 1 is added", lambda call: call["weight_offset"] == 1),
    ],
    limits=(rows > 0, D > 0),
    source="ops-nn docs, aclnnGemmaRmsNorm. npu_gemma_rms_norm has no GE converter",
)
def gemma_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return vendor.npu_gemma_rms_norm(x, weight, eps)[0]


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
    ops.add_rms_norm,
    needs=[AT_MOST_8_DIMENSIONS, RESIDUAL_LIKE_X],
    limits=(rows > 0, D > 0),
    source="op-plugin docs, npu_add_rms_norm",
)
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float
) -> tuple[Tensor, Tensor]:
    normed, _, total = vendor.npu_add_rms_norm(x, residual, gamma(x, weight, weight_offset, x.dtype), eps)
    return normed, total


@lowering(
    ops.add_rms_norm_cast,
    chips=LARGE_CHIPS,
    modes=("aclgraph", "eager"),
    dtypes=FLOAT16S,
    needs=[RESIDUAL_LIKE_X, need("a weight of its dtype", lambda call: _of_one_dtype(call, "weight"))],
    limits=(T > 0, D > 0),
    source="ops-nn docs, aclnnAddRmsNormCast",
)
def add_rms_norm_cast(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    widened, normed, _, total = vendor.npu_add_rms_norm_cast(x, residual, weight, eps)
    return normed, total, widened


def _launch_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float
) -> tuple[Tensor, Tensor]:
    from ascend_compile.targets.npu.kernels import norm

    return norm.add_rms_norm(x, residual, weight, eps, weight_offset, vector_cores=triton_ops.vector_cores(x))


_in_triton = vendor.define(
    "triton_add_rms_norm", lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)), _launch_add_rms_norm
)


@lowering(
    ops.add_rms_norm,
    priority=1,
    needs=[RESIDUAL_LIKE_X, need("a weight with an offset, or of another dtype", derives_gamma)],
    limits=[rows > 0],
    **triton_ops.DECLARATION,
)
def triton_add_rms_norm(x: Tensor, residual: Tensor, **operands: Any) -> tuple[Tensor, Tensor]:
    matrices = {"x": as_matrix(x), "residual": as_matrix(residual)}
    normed, total = _in_triton(**triton_ops.with_dense_rows(matrices | operands))
    return normed.view(x.shape), total.view(x.shape)


def _of_one_dtype(call: ops.Call, *names: str) -> bool:
    return all(call[name] is None or call[name].dtype == call.dtype for name in names)


@lowering(
    ops.layer_norm,
    needs=[
        AT_MOST_8_DIMENSIONS,
        need("a weight and a bias of its dtype", lambda call: _of_one_dtype(call, "weight", "bias")),
    ],
    source="torch_npu's own implementation of ATen's native_layer_norm",
)
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return torch.native_layer_norm(x, x.shape[-1:], weight, bias, eps)[0].contiguous()


@lowering(
    ops.add_layer_norm,
    chips=LARGE_CHIPS,
    modes=("aclgraph", "eager"),
    needs=[
        AT_MOST_8_DIMENSIONS,
        RESIDUAL_LIKE_X,
        need(
            "a weight and a bias of its dtype",
            lambda call: all(each is not None for each in call.args) and _of_one_dtype(call, "weight", "bias"),
        ),
    ],
    limits=(rows > 0, D > 0),
    source="ops-nn docs, aclnnAddLayerNorm. npu_add_layer_norm has no GE converter",
)
def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normed, _, _, total = vendor.npu_add_layer_norm(x.contiguous(), residual.contiguous(), weight, bias, eps, True)
    return normed, total

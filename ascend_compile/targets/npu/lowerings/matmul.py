"""Lowerings of matmuls."""

import math

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile._torch.symbolic import is_contiguous_or_false
from ascend_compile.targets.limits import multiple_of, need, size_symbols
from ascend_compile.targets.lowering import lowering
from ascend_compile.targets.npu import vendor
from ascend_compile.targets.npu.runtime.derived import from_weights

rows, N, K, M = size_symbols("rows N K M")

FROZEN = need("`freeze_weights`", lambda call: call["frozen"])


def as_matrix(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@lowering(ops.linear, source="torch_npu's own implementation of ATen's matmul")
def matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    flat = as_matrix(x)
    projected = flat @ weight.t() if bias is None else torch.addmm(bias, flat, weight.t())
    return projected.view(*x.shape[:-1], weight.shape[0])


@lowering(ops.add_linear, source="torch_npu's own implementation of ATen's addmm")
def add_matmul(base: Tensor, x: Tensor, weight: Tensor, scale: float) -> Tensor:
    return torch.addmm(as_matrix(base), as_matrix(x), weight.t(), alpha=scale).view(base.shape)


@from_weights
def _stacked(*parts: Tensor) -> Tensor:
    return torch.cat(parts)


@lowering(ops.joint_linear, needs=[FROZEN], source="ATen's matmul, with a copy of the weights side by side")
def joint_matmul(
    x: Tensor,
    first: Tensor,
    second: Tensor,
    third: Tensor | None,
    first_bias: Tensor | None,
    second_bias: Tensor | None,
    third_bias: Tensor | None,
) -> Tensor:
    weights = [each for each in (first, second, third) if each is not None]
    biases = [each for each in (first_bias, second_bias, third_bias) if each is not None]
    return matmul(x, _stacked(*weights), _stacked(*biases) if biases else None)


@from_weights
def _dense(weight: Tensor) -> Tensor:
    return weight.contiguous()


def contiguous_weight(weight: Tensor) -> Tensor:
    return weight if is_contiguous_or_false(weight) else _dense(weight)


@lowering(
    ops.head_linear,
    chips=("A2", "A3"),
    limits=[multiple_of(K, 16), multiple_of(M, 16), N * K < 65536, M < 65536, rows * N * K * M > 0],
    source="op-plugin docs, npu_transpose_batchmatmul. Only the newest CANN lifts their limit on `K*N`",
)
def transpose_batchmatmul(x: Tensor, weights: Tensor) -> Tensor:
    by_token = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    projected = vendor.npu_transpose_batchmatmul(
        by_token, contiguous_weight(weights), perm_x1=[1, 0, 2], perm_y=[1, 0, 2]
    )
    return projected.view(*x.shape[:-1], weights.shape[-1])


@lowering(ops.head_linear, source="torch_npu's own implementation of ATen's bmm")
def batch_matmul(x: Tensor, weights: Tensor) -> Tensor:
    by_head = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]).transpose(0, 1)
    return torch.bmm(by_head, weights).transpose(0, 1).reshape(*x.shape[:-1], weights.shape[-1])

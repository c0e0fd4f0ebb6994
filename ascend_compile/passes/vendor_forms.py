"""Import the operators that torch_npu users and vllm-ascend's layers call directly, to fuse like any other."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile._torch import OpOverload
from ascend_compile.passes.rope import for_both_of_a_pair
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.nodes import arguments, fake, tensor
from ascend_compile.rewrite.pattern import Argument, Call, Pattern
from ascend_compile.rewrite.rule import rule

aten = torch.ops.aten


@dataclass(frozen=True, eq=False)
class _Named:
    """Equals the operator of this name, which exists only once its package is imported."""

    name: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpOverload) and other.name() == self.name


def _first_result(name: str, *args: Any) -> Pattern:
    return Call(operator.getitem, Call(_Named(name), *args).named("call"), 0)


def _result(call: Node, index: int) -> Node | None:
    return next((user for user in call.users if user.args[1] == index), None)


def _require_vector(emit: Emit, x: Node, weight: Node) -> None:
    require(emit.sizes.equal(tensor(weight).shape, tensor(x).shape[-1:]), "the norm is over more than one dimension")


x, residual, weight, eps = map(Argument, ("x", "residual", "weight", "eps"))


@rule(Call(_Named("vllm::unquantized_gemm"), x, weight, Argument("bias")), name="linear", counted=False)
def gemm(emit: Emit, x: Node, weight: Node, bias: Node | None) -> Node:
    require(tensor(weight).dim() == 2, "the weight is not a matrix")
    return emit(ops.linear, x, weight, bias)


@rule(Call(_Named("npu::npu_fast_gelu"), x), name="quick_gelu")
def fast_gelu(emit: Emit, x: Node) -> Node:
    return emit(ops.quick_gelu, x)


@rule(Call(_Named("npu::npu_swiglu"), x, -1), name="gated_activation")
def swiglu(emit: Emit, x: Node) -> Node:
    return emit(ops.gated_activation, x, None, "silu")


@rule(
    _first_result("npu::npu_rms_norm", x, weight, eps) | _first_result("npu::npu_gemma_rms_norm", x, weight, eps),
    name="rms_norm",
)
def rms_norm(emit: Emit, call: Node, x: Node, weight: Node, eps: float) -> Node:
    _require_vector(emit, x, weight)
    return emit(ops.rms_norm, x, weight, eps, float(call.target == _Named("npu::npu_gemma_rms_norm")))


@rule(
    _first_result("npu::npu_add_rms_norm", x, residual, weight, eps)
    | _first_result("_C_ascend::npu_add_rms_norm_bias", x, residual, weight, None, eps),
    name="add_rms_norm",
)
def add_rms_norm(emit: Emit, call: Node, x: Node, residual: Node, weight: Node, eps: float) -> Node:
    _require_vector(emit, x, weight)
    normed, total = emit.unpack(emit(ops.add_rms_norm, x, residual, weight, eps, 0.0))
    if old_total := _result(call, 2):
        emit.replace(old_total, total)
    return normed


@rule(_first_result("vllm::npu_rotary_embedding"), name="rope")
def rotary_embedding(emit: Emit, call: Node) -> Node:
    positions, query, key, angles, head_size, turned, halves, *others = arguments(call)
    require(not any(others) and tensor(positions).dim() == 1, "it has offsets, several position axes or another dtype")
    looked_up = emit.reshape(
        emit(aten.index_select.default, angles, 0, positions), (fake(positions).shape[0], 1, turned)
    )
    cos, sin = (
        for_both_of_a_pair(
            emit, emit(aten.slice.Tensor, looked_up, 2, start, start + turned // 2, 1), interleaved=not halves
        )
        for start in (0, turned // 2)
    )

    def rotated(heads: Node) -> Node:
        shape = tensor(heads).shape
        by_head = emit.reshape(heads, (shape[0], shape[1:].numel() // head_size, head_size))
        return emit.reshape(emit(ops.rope, by_head, cos, sin, not halves), shape)

    if old_key := _result(call, 1):
        emit.replace(old_key, rotated(key))
    return rotated(query)


RULES = (gemm, fast_gelu, swiglu, rms_norm, add_rms_norm, rotary_embedding)

"""Matmuls."""

from torch import Tensor

from ascend_compile import ops
from ascend_compile._torch.distributed import collectives
from ascend_compile.ops.matmul import joint_result, linear_result
from ascend_compile.targets.cpu.graph import launch
from ascend_compile.targets.cpu.lowerings.activation import ACTIVATION_CODES
from ascend_compile.targets.cpu.operands import dense_rows, matrices, native_lowering


@native_lowering(ops.linear, matrices("weight"))
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = linear_result(x, weight)
    launch("linear", out=out, x=dense_rows(x), weight=weight, bias=dense_rows(bias))
    return out


@native_lowering(ops.linear_activation, matrices("weight"))
def linear_activation(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    out, code = linear_result(x, weight), ACTIVATION_CODES[activation]
    launch("linear", out=out, x=dense_rows(x), weight=weight, bias=dense_rows(bias), activation=code)
    return out


@native_lowering(ops.add_linear, matrices("weight"))
def add_linear(base: Tensor, x: Tensor, weight: Tensor, scale: float) -> Tensor:
    out = linear_result(x, weight)
    launch("linear", out=out, x=dense_rows(x), weight=weight, base=dense_rows(base), scale=scale)
    return out


@native_lowering(ops.linear_all_reduce, matrices("weight"))
def linear_all_reduce(x: Tensor, weight: Tensor, bias: Tensor | None, group: str) -> Tensor:
    out = linear(x, weight, bias)
    collectives.wait_tensor(collectives.all_reduce_(out, "sum", group))
    return out


@native_lowering(ops.joint_linear, matrices("first", "second", "third"))
def joint_linear(
    x: Tensor,
    first: Tensor,
    second: Tensor,
    third: Tensor | None,
    first_bias: Tensor | None,
    second_bias: Tensor | None,
    third_bias: Tensor | None,
) -> Tensor:
    whole = joint_result(x, first, second, third)
    weights = [each for each in (first, second, third) if each is not None]
    outs = whole.split([len(each) for each in weights], dim=-1)
    projections: dict[str, Tensor | None] = {}
    for suffix, out, weight, bias in zip(
        ("", "_2", "_3"), outs, weights, (first_bias, second_bias, third_bias), strict=False
    ):
        projections |= {f"out{suffix}": out, f"weight{suffix}": weight, f"bias{suffix}": dense_rows(bias)}
    launch("linear", x=dense_rows(x), **projections)
    return whole


@native_lowering(ops.head_linear)
def head_linear(x: Tensor, weights: Tensor) -> Tensor:
    out: Tensor = ops.head_linear.fake(x, weights)
    launch("head_linear", out=out, x=dense_rows(x), weights=weights if weights.stride(1) == 1 else dense_rows(weights))
    return out

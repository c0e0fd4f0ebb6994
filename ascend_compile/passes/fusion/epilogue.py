"""Fuse what follows a matmul into it: a bias, an activation, or the sum that adds a LoRA adapter to its layer."""

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile.passes.fusion.matching import by_channel
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.formulas import gelu, relu, reshape, silu
from ascend_compile.rewrite.nodes import base_of, operands, tensor
from ascend_compile.rewrite.pattern import Argument, Call, Kept, Pattern, Scalar, Value
from ascend_compile.rewrite.rule import Stage, rule

aten = torch.ops.aten


def _projected(call: Pattern) -> Pattern:
    call = call.named("call")
    return (call | reshape(call)).named("projected")


def _operands(emit: Emit, call: Node, projected: Node) -> dict[str, Node]:
    """With the input in the shape of the result."""
    given, shape = operands(call), tensor(projected).shape
    require(emit.sizes.equal(shape[-1:], tensor(call).shape[-1:]), "the matmul's rows are regrouped")
    require(tensor(call).dtype == emit.dtype, f"the matmul is in {tensor(call).dtype}, and the result {emit.dtype}")
    return given | {"x": emit.reshape(given["x"], (*shape[:-1], tensor(given["x"]).shape[-1]))}


def _is_a_vector(node: Node) -> bool:
    return base_of(node).op == "placeholder" and tensor(node).dim() == 1


@rule(
    _projected(Call(ops.linear, bias=None)) + Value("bias"), name="linear", counted=False, stage=Stage.FUSE, priority=4
)
def linear_bias(emit: Emit, call: Node, projected: Node, bias: Node) -> Node:
    require(_is_a_vector(bias) and tensor(bias).dtype == emit.dtype, "the other term is no bias")
    return emit(ops.linear, **_operands(emit, call, projected) | {"bias": by_channel(emit, bias, projected, "bias")})


_result = _projected(Call(ops.linear))


@rule(
    gelu(_result, Argument("approximation"))
    | relu(_result).named("relu")
    | silu(_result).named("silu")
    | Call(ops.quick_gelu, _result),
    stage=Stage.JOIN,
    priority=-1,
    only_for=ops.linear_activation,
)
def linear_activation(
    emit: Emit, call: Node, projected: Node, approximation: str | None, relu: Node | None, silu: Node | None
) -> Node:
    other = "relu" if relu else "silu" if silu else "quick_gelu"
    activation = {None: other, "none": "gelu", "tanh": "gelu_tanh"}[approximation]
    return emit(ops.linear_activation, **_operands(emit, call, projected), activation=activation)


_down = Call(ops.linear, bias=None)
_up = _projected(Call(ops.linear, Kept(_down | reshape(_down)), bias=None))


@rule(Value("base") + (_up * Scalar("scale") | _up), stage=Stage.FUSE, priority=4)
def lora(emit: Emit, base: Node, call: Node, projected: Node, scale: float | None) -> Node:
    given = _operands(emit, call, projected)
    require(emit.sizes.equal(tensor(base).shape, tensor(projected).shape), "the layer's result broadcasts")
    require(tensor(base).dtype == emit.dtype, f"the layer is in {tensor(base).dtype}, and its adapter in {emit.dtype}")
    require(scale != 0, "the scale is 0")
    return emit(ops.add_linear, base, given["x"], given["weight"], 1.0 if scale is None else scale)

"""Recognise a matmul with a transposed weight, and join the projections of one input."""

import math
from itertools import chain, islice

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile._torch.symbolic import is_contiguous_or_false
from ascend_compile.passes.fusion.matching import joined_halves
from ascend_compile.rewrite.emit import Emit, Refused, require
from ascend_compile.rewrite.nodes import aliases, arguments, base_of, calls, operands, tensor
from ascend_compile.rewrite.pattern import LOGICAL_VIEWS, Argument, Call
from ascend_compile.rewrite.rule import Stage, rule
from ascend_compile.rewrite.sizes import is_one, provably_equal

aten = torch.ops.aten

x, bias = Argument("x"), Argument("bias")
transposed = Call(aten.permute.default, Argument("weight"), [1, 0]) | Argument("columns")


@rule(
    Call(aten.mm.default, x, transposed) | Call(aten.addmm.default, bias, x, transposed, 1, 1),
    counted=False,
    stage=Stage.RECOGNISE,
)
def linear(emit: Emit, x: Node, weight: Node | None, columns: Node, bias: Node | None) -> Node:
    if weight is None:
        # GPT-2 keeps a weight with a row for each input channel.
        require(
            columns.op == "placeholder" and is_contiguous_or_false(tensor(columns)), "the second operand is no weight"
        )
        weight = emit.permute(columns, (1, 0))
    require(tensor(x).dtype == tensor(weight).dtype == emit.dtype, "the dtypes differ")
    require(bias is None or emit.sizes.equal(tensor(bias).shape, tensor(weight).shape[:1]), "the bias broadcasts")
    return emit(ops.linear, x, weight, bias)


@rule(
    Call(aten.convolution.default, x, Argument("weight"), bias).named("convolution"),
    name="linear",
    counted=False,
    stage=Stage.RECOGNISE,
)
def patch_embedding(emit: Emit, x: Node, weight: Node, bias: Node | None, convolution: Node) -> Node:
    """A convolution whose windows tile the image, as a vision tower's first is, projects each patch."""
    require(convolution is emit.root, "its result is cast")
    stride, padding, dilation, transposed, _, groups = arguments(convolution)[3:]
    (batch, channels, *image), (_, _, *patch) = tensor(x).shape, tensor(weight).shape
    counts = tensor(convolution).shape[2:]
    is_dense = not any(padding) and all(map(is_one, dilation))
    require(not transposed and groups == 1 and is_dense, "it is not a plain one")
    require(provably_equal(stride, patch) and min(stride) > 1, "its windows are not patches")
    require(emit.sizes.equal(image, [n * size for n, size in zip(counts, patch, strict=True)]), "a border is left over")
    require(is_contiguous_or_false(tensor(weight)), "the weight is not contiguous")
    rank = 2 + 2 * len(patch)
    tiled = emit.reshape(x, [batch, channels, *chain.from_iterable(zip(counts, patch, strict=True))])
    by_patch = emit.permute(tiled, [0, *range(2, rank, 2), *range(1, rank, 2)])
    depth = channels * math.prod(patch)
    rows = emit.reshape(
        emit(aten.clone.default, by_patch, memory_format=torch.contiguous_format), [batch, *counts, depth]
    )
    projected = emit(ops.linear, rows, emit.reshape(weight, [tensor(weight).shape[0], depth]), bias)
    return emit.permute(projected, [0, len(patch) + 1, *range(1, len(patch) + 1)])


def _joinable(projection: Node) -> bool:
    """Its weights are there from the start, and its readers are ours, which take rows with gaps between them."""
    readers = [user for alias in aliases(projection) for user in alias.users if user.target not in LOGICAL_VIEWS]
    weights = filter(None, (operands(projection)[name] for name in ("weight", "bias")))
    return all(each.op == "placeholder" for each in weights) and all(_takes_gaps(user, projection) for user in readers)


def _takes_gaps(user: Node, projection: Node) -> bool:
    if (op := ops.OPS.get(user.target)) is None or not op.is_built_in:
        return False
    return all(base_of(operands(user)[name]) is not base_of(projection) for name in op.writes)


@rule(Call(ops.linear, x, bias=bias).named("last"), counted=False, stage=Stage.JOIN)
def joint_linear(emit: Emit, x: Node, bias: Node | None, last: Node) -> Node:
    require(last is emit.root and _joinable(last), "its result must be contiguous")
    siblings = [user for user in x.users if calls(user, last.target) and user.args[0] is x and user < last]
    nearest = (each for each in sorted(siblings, reverse=True) if (operands(each)["bias"] is None) == (bias is None))
    alike = list(islice(filter(_joinable, nearest), 2))
    require(alike, "nothing else projects this input")
    joined = [*reversed(alike), last]
    weights, biases = ([*(operands(each)[name] for each in joined), None][:3] for name in ("weight", "bias"))
    whole = emit(ops.joint_linear, x, *weights, *biases, emit.context.is_frozen(*weights, *biases))
    end = 0
    for each in joined:
        start, end = end, end + tensor(each).shape[-1]
        part = emit(aten.slice.Tensor, whole, tensor(x).dim() - 1, start, end, 1)
        emit.replace(each, part, any_strides=True)
    return part


@rule(
    Call(ops.gated_activation, x, Argument("up"), Argument("activation")),
    name="joint_linear",
    counted=False,
    stage=Stage.JOIN,
)
def gate_of_joint_projection(emit: Emit, x: Node, up: Node | None, activation: str) -> Node:
    if up is None or not (both := joined_halves(emit, x, up)):
        raise Refused("the gate and its factor are not the halves of one tensor")
    return emit(ops.gated_activation, both, None, activation)

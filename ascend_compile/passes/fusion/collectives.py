"""Fuse a row-parallel projection with the sum over its ranks."""

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile._torch.distributed import collectives, process_group
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.formulas import reshape
from ascend_compile.rewrite.nodes import arguments, nodes_between, operands, tensor
from ascend_compile.rewrite.pattern import Argument, Call
from ascend_compile.rewrite.rule import Stage, rule

aten = torch.ops.aten

_matmul = Call(ops.linear).named("matmul")
_reduced = Call(collectives.all_reduce.default, _matmul | reshape(_matmul), Argument("kind"), Argument("group"))


def _require_a_plain_sum(emit: Emit, matmul: Node, reduced: Node, kind: str, group: str) -> None:
    require(kind == "sum", f"the reduction is {kind}, not a sum")
    require(isinstance(group, str), "the process group is not given by name")
    require(tensor(matmul).dtype == tensor(reduced).dtype, "the matmul is cast before the sum")
    # Every rank must issue its collectives in one order, so this one may not pass another.
    between = nodes_between(reduced, emit.root)
    require(not any("c10d" in str(node.target) for node in between), "another collective starts before this one ends")


@rule(Call(collectives.wait_tensor.default, _reduced.named("reduced")), stage=Stage.FUSE)
def matmul_all_reduce(emit: Emit, matmul: Node, reduced: Node, kind: str, group: str) -> Node:
    _require_a_plain_sum(emit, matmul, reduced, kind, group)
    total = emit(ops.linear_all_reduce, **operands(matmul), group=group, ranks=process_group(group).size())
    return emit.reshape(total, tensor(emit.root).shape)


_padded = Call(aten.constant_pad_nd.default, _matmul, ..., 0).named("padded")
_scattered = Call(
    collectives.reduce_scatter_tensor.default, _matmul | _padded, Argument("kind"), Argument("ranks"), Argument("group")
)


@rule(
    Call(collectives.wait_tensor.default, _scattered.named("reduced")),
    stage=Stage.FUSE,
    only_for=ops.linear_reduce_scatter,
)
def matmul_reduce_scatter(
    emit: Emit, matmul: Node, padded: Node | None, reduced: Node, kind: str, ranks: int, group: str
) -> Node:
    _require_a_plain_sum(emit, matmul, reduced, kind, group)
    x, weight, bias = arguments(matmul)
    require(bias is None, "the matmul has a bias")
    if padded:
        # Rows of zeros in the input give the rows of zeros that made the tokens a multiple of the ranks.
        amounts = arguments(padded)[1]
        require(len(amounts) == 4 and amounts[:3] == [0, 0, 0], "the padding is not rows at the end")
        x = emit(aten.constant_pad_nd.default, x, amounts, 0)
    return emit(ops.linear_reduce_scatter, x, weight, group, ranks)

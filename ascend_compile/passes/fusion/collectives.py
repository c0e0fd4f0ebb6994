"""Fuse a row-parallel projection with the sum over its ranks."""

from torch.fx import Node

from ascend_compile import ops
from ascend_compile._torch.distributed import collectives, process_group
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.formulas import reshape
from ascend_compile.rewrite.nodes import operands, tensor
from ascend_compile.rewrite.pattern import Argument, Call
from ascend_compile.rewrite.rule import Stage, rule

_matmul = Call(ops.linear).named("matmul")
_reduced = Call(collectives.all_reduce.default, _matmul | reshape(_matmul), Argument("kind"), Argument("group"))


@rule(Call(collectives.wait_tensor.default, _reduced.named("reduced")), stage=Stage.FUSE)
def matmul_all_reduce(emit: Emit, matmul: Node, reduced: Node, kind: str, group: str) -> Node:
    require(kind == "sum", f"the reduction is {kind}, not a sum")
    require(isinstance(group, str), "the process group is not given by name")
    require(tensor(matmul).dtype == tensor(reduced).dtype, "the matmul is cast before the sum")
    # Every rank must issue its collectives in one order, so this one may not pass another.
    between = [node for node in emit.context.graph.nodes if reduced < node < emit.root]
    require(not any("c10d" in str(node.target) for node in between), "another collective starts before this one ends")
    total = emit(ops.linear_all_reduce, **operands(matmul), group=group, ranks=process_group(group).size())
    return emit.reshape(total, tensor(emit.root).shape)

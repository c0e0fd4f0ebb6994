"""Fuse a row-parallel projection with the sum over its ranks."""

from torch.fx import Node

from ascend_compile import ops
from ascend_compile._torch import collectives, process_group
from ascend_compile.passes.fusion.matching import reshape
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.nodes import tensor
from ascend_compile.rewrite.pattern import Argument, Call
from ascend_compile.rewrite.rule import rule

_product = Call(ops.linear.functional).named("product")
_reduced = Call(collectives.all_reduce.default, _product | reshape(_product), Argument("kind"), Argument("group"))


@rule(Call(collectives.wait_tensor.default, _reduced.named("reduced")))
def matmul_all_reduce(emit: Emit, product: Node, reduced: Node, kind: str, group: str) -> Node:
    require(kind == "sum", f"the reduction is {kind}, not a sum")
    require(isinstance(group, str), "the process group is not given by name")
    require(tensor(product).dtype == tensor(reduced).dtype, "the product is cast before the sum")
    # Every rank must issue its collectives in one order, so this one may not pass another.
    between = [node for node in emit.context.graph.nodes if reduced < node < emit.root]
    require(not any("c10d" in str(node.target) for node in between), "another collective starts before this one ends")
    total = emit(ops.linear_all_reduce, *product.args, group, process_group(group).size())
    return emit.reshape(total, tensor(emit.root).shape)

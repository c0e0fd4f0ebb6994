"""Make a module's floats, such as an eps or a scale, constants. Under `dynamic=True` Dynamo passes them as tensors."""

import torch
from torch.fx import Graph, Node, map_arg

from ascend_compile._torch.dynamo import float_origin
from ascend_compile._torch.symbolic import guard_scalar
from ascend_compile.rewrite.nodes import example


def specialise_hyperparameters(graph: Graph) -> None:
    """A kernel needs them as constants. Dynamo guards on each value."""
    for item in filter(_is_hyperparameter, graph.find_nodes(op="call_method", target="item")):
        _make_constant(item)


def _is_hyperparameter(item: Node) -> bool:
    """An argument such as a temperature stays a variable, unless it meets a mean, as an eps does."""
    origin = float_origin(item.all_input_nodes[0])
    meets_mean = any(each.target in ("mean", torch.mean) for user in item.users for each in user.all_input_nodes)
    return origin == "constant" or (origin == "argument" and meets_mean)


def _make_constant(item: Node) -> None:
    value = guard_scalar(example(item))
    for user in list(item.users):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda node: value if node is item else node)
    item.graph.erase_node(item)

"""Questions about single nodes."""

import functools
import operator
import re
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ascend_compile._torch.operators import OpOverload, PrivateAten, schema
from ascend_compile._torch.tensors import tree_leaves

aten = torch.ops.aten

ALLOCATIONS = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.empty_permuted,
    aten.new_empty,
    aten.new_empty_strided,
}
_OUR_FOLDER, _TORCH_FOLDER = f"{Path(__file__).parents[1]}/", f"{Path(torch.__file__).parent}/"
_MOST_ADDED_NODES, _MOST_TERMS = 4, 64
_FRAME = re.compile(r'File "(.+)", line (\d+)')


def fake(argument: Any) -> Any:
    """An argument with each node replaced by its fake value."""
    return map_arg(argument, lambda node: node.meta.get("val"))


def example(argument: Any) -> Any:
    """As `fake`, in Dynamo's graph."""
    return map_arg(argument, lambda node: node.meta.get("example_value"))


def tensor(node: Node) -> Tensor:
    value: Tensor = node.meta["val"]
    return value


def is_tensor(argument: Any) -> bool:
    return isinstance(argument, Node) and isinstance(argument.meta.get("val"), Tensor)


def calls(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def operand(node: Node, index: int = 0) -> Node:
    argument = node.args[index]
    assert isinstance(argument, Node)
    return argument


def arguments(node: Node) -> list[Any]:
    """Every argument of a call in the order of its schema, defaults included."""
    if not isinstance(node.target, OpOverload):
        return list(node.args)
    rest = schema(node.target).arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)]


def operands(node: Node) -> dict[str, Any]:
    """Every argument of an operator's call by name, defaults included."""
    assert isinstance(node.target, OpOverload)
    return dict(zip((each.name for each in schema(node.target).arguments), arguments(node), strict=True))


def packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def is_aten(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace in ("aten", "prims")


def has_tag(node: Node, tag: torch.Tag) -> bool:
    return isinstance(node.target, OpOverload) and tag in node.target.tags


def is_view(node: Node) -> bool:
    """Whether the result may share the memory of the first operand."""
    if node.target is operator.getitem:
        return is_view(operand(node))
    return isinstance(node.target, OpOverload) and (
        node.target.is_view or node.target is PrivateAten.unsafe_view.default
    )


def is_cast(node: Any) -> bool:
    """Whether this is the canonical form of a change between floating-point dtypes."""
    return (
        calls(node, PrivateAten.to_copy.default)
        and node.kwargs.keys() == {"dtype"}
        and tensor(node).is_floating_point()
        and tensor(operand(node)).is_floating_point()
    )


def holds_exactly(wider: torch.dtype, narrower: torch.dtype) -> bool:
    return wider == narrower or (wider.itemsize >= 4 and wider.itemsize > narrower.itemsize)


def unwidened(node: Node) -> Node:
    """The value before any cast that loses nothing."""
    while is_cast(node) and holds_exactly(tensor(node).dtype, tensor(operand(node)).dtype):
        node = operand(node)
    return node


def base_of(node: Node) -> Node:
    """The node that allocates this one's memory."""
    while is_view(node):
        node = operand(node)
    return node


def aliases(node: Node) -> Iterator[Node]:
    """The node and all the views taken of it."""
    pending = [node]
    while pending:
        yield (node := pending.pop())
        pending += [user for user in reversed(node.users) if is_view(user) and user.args[0] is node]


def is_small_formula(node: Node, holds: Callable[[Node], bool]) -> bool:
    """Whether a tensor has few terms, and each `holds`. A shared one counts at each use, as in an evaluation."""
    pending = [node]
    for _ in range(_MOST_TERMS):
        if not holds(node := pending.pop()):
            return False
        if is_tensor(node):
            map_arg((node.args, node.kwargs), pending.append)
        if not pending:
            return True
    return False


def nodes_between(first: Node, last: Node) -> Iterator[Node]:
    while (first := first.next) is not last:
        yield first


def escapes(node: Node) -> bool:
    """Whether the caller gets this memory."""
    return any(user.op == "output" for alias in aliases(node) for user in alias.users)


def written_operands(node: Node) -> list[Node]:
    """The tensors that the node writes in place."""
    if not isinstance(node.target, OpOverload) or not schema(node.target).is_mutable:
        return []
    parameters = zip(schema(node.target).arguments, arguments(node), strict=True)
    return [each for parameter, each in parameters if parameter.is_write and isinstance(each, Node)]


def launches_kernel(node: Node) -> bool:
    if node.op != "call_function" or node.target is operator.getitem or is_view(node) or packet(node) in ALLOCATIONS:
        return False
    return any(isinstance(value, Tensor) for value in tree_leaves(node.meta.get("val"))) or (
        node.meta.get("val") is None and any(map(is_tensor, node.all_input_nodes)) and not _is_assertion(node)
    )


def _is_assertion(node: Node) -> bool:
    return packet(node) in (PrivateAten.assert_tensor_metadata, PrivateAten.assert_scalar)


def source_line(node: Node) -> str:
    """The innermost line of the model's own code that made this node; torch's, if the model has no code of its own."""
    # A node that tracing or a pass has added goes by the value that it is made from.
    for _ in range(_MOST_ADDED_NODES):
        if (frames := _frames(node)) or not node.all_input_nodes:
            break
        node = node.all_input_nodes[-1]
    own = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames
    return f"{own[-1][0]}:{own[-1][1]}" if own else "unknown"


def _frames(node: Node) -> list[tuple[str, Any]]:
    """Dynamo records none inside torch.nn, so there each module's `forward` stands for its frame."""
    traced = _FRAME.findall(node.meta.get("stack_trace") or "")
    forwards = [getattr(kind, "forward", None) for _, kind in (node.meta.get("nn_module_stack") or {}).values()]
    codes = [each.__code__ for each in forwards if isinstance(each, types.FunctionType)]
    of_modules = [(each.co_filename, each.co_firstlineno) for each in codes]
    return [each for each in traced if not each[0].startswith(_OUR_FOLDER)] or of_modules


@functools.lru_cache(maxsize=4096)
def _dotted(path: str) -> str:
    """Dynamo's expression for a module, as `named_modules` would spell it after the variable's name."""
    return re.sub(r"\['?(\w+)'?\]", r".\1", re.sub(r"^[LG]\['(\w+)'\]|\[slice.*?\]|\._modules", r"\1", path))


def _module_paths(node: Node) -> list[str]:
    return [_dotted(path) for path, _ in (node.meta.get("nn_module_stack") or {}).values()]


def module_of(node: Node) -> str:
    """The innermost of the model's modules that the node comes from, not a global one. Empty if there is none."""
    paths = _module_paths(node)
    return next((each for each in reversed(paths) if each.startswith(layer_of(node) or paths[0])), "")


def within_model(path: str) -> str:
    """A module's path without the name of the variable that holds the model."""
    return re.sub(r"^(self|args\.0)\.", "", path)


def layer_of(node: Node) -> str | None:
    """The outermost numbered module that the node comes from, such as `model.layers.3`."""
    # A model that is called through a wrapper is named args.0.
    numbered = (re.match(r".*?(?<!^args)\.\d+(?=\.|$)", path) for path in _module_paths(node))
    return next((found[0] for found in numbered if found), None)

"""Put the operators that a lowering or a decomposition calls into the graph, in place of our op."""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import SymInt, Tensor
from torch.fx import Node

from ascend_compile._torch.operators import TorchDispatchMode, current_dispatch_mode, schema
from ascend_compile._torch.tensors import tree_leaves, tree_map_only
from ascend_compile.rewrite.emit import Context, Emit
from ascend_compile.rewrite.nodes import arguments, base_of, fake, is_tensor, is_view, operand, written_operands
from ascend_compile.rewrite.sizes import plain

aten = torch.ops.aten

Function = TypeVar("Function", bound=Callable[..., Any])

_results_of_this_step: ContextVar[dict[Hashable, Any] | None] = ContextVar("results_of_this_step", default=None)


def once_per_step(function: Function) -> Function:
    """Layers that call this with the same arguments share one result. It must not be written to."""

    @functools.wraps(function)
    def shared(*args: Any) -> Any:
        mode = current_dispatch_mode()
        if isinstance(mode, Inliner):
            return mode.shared(function, args)
        if (results := _results_of_this_step.get()) is None:
            return function(*args)
        key = (function, *(id(each) if isinstance(each, Tensor) else repr(each) for each in args))
        if key not in results:
            # The arguments are kept too, so that no id is used twice.
            results[key] = function(*args), args
        return results[key][0]

    return shared  # type: ignore[return-value]


@contextlib.contextmanager
def one_step() -> Iterator[None]:
    """Lowerings that are called on real tensors in this block share what they would share in a graph."""
    token = _results_of_this_step.set({})
    try:
        yield
    finally:
        _results_of_this_step.reset(token)


class Inliner(TorchDispatchMode):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._written = {base_of(each) for node in context.graph.nodes for each in written_operands(node)}
        # Fakes are kept, so that no id is used twice.
        self._nodes: dict[int, tuple[Tensor, Node]] = {}
        self._shared: dict[Hashable, Any] = {}

    def inline(self, node: Node, run: Callable[..., Any]) -> list[Node]:
        """Returns the new nodes."""
        self._emit = Emit(self._context, node)
        args = torch.fx.map_arg(arguments(node), self._stand_in)
        with self._context.fake_mode, self:
            results = [self._node(each) for each in tree_leaves(run(*args)) if each is not None]
        single = is_tensor(node)
        for old in [node] if single else list(node.users):
            self._emit.replace(old, results[0 if single else old.args[1]])  # type: ignore[index]
        for old, new in self._emit.replacements.items():
            old.replace_all_uses_with(new)
            node.graph.erase_node(old)
        if not single:
            node.graph.erase_node(node)
        return self._emit.created

    def _stand_in(self, node: Node) -> Any:
        """A fake of this node's own, with its true strides: passes leave those of views stale."""
        if not is_tensor(node):
            return fake(node)
        views, base = [], node
        while is_view(base) and base.target is not operator.getitem:
            views.append(base)
            base = operand(base)
        with self._context.fake_mode:
            value = aten.alias.default(fake(base))
            for view in reversed(views):
                value = view.target(value, *fake(view.args[1:]), **view.kwargs)  # type: ignore[operator]
        self._nodes[id(value)] = value, node
        return value

    def _node(self, value: Tensor) -> Node:
        return self._nodes[id(value)][1]

    def is_frozen(self, values: Sequence[Tensor]) -> bool:
        return self._context.is_frozen(*map(self._node, values))

    def shared(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        operands = [self._node(each) if isinstance(each, Tensor) else repr(each) for each in args]
        if any(isinstance(each, Node) and base_of(each) in self._written for each in operands):
            return function(*args)
        key = (function, *operands)
        if key not in self._shared:
            self._shared[key] = function(*args)
        return self._shared[key]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not schema(op).is_mutable and not any(isinstance(each, Tensor) for each in tree_leaves(result)):
            return result
        args, kwargs = tree_map_only(SymInt, plain, tree_map_only(Tensor, self._node, (args, kwargs or {})))
        node = self._emit.add(op, args, kwargs, result)
        if isinstance(result, Tensor):
            self._nodes.setdefault(id(result), (result, node))
        for index, each in enumerate(result if isinstance(result, tuple | list) else ()):
            self._nodes[id(each)] = each, self._emit.add(operator.getitem, (node, index), {}, each)
        return result

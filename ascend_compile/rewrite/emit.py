"""Build the nodes that replace a match, and put them in its place or take them back."""

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from ascend_compile._torch.dynamo import is_erased
from ascend_compile._torch.operators import OpOverload, PrivateAten, as_overload, schema
from ascend_compile._torch.tensors import FakeTensorMode
from ascend_compile.registration import is_built_in
from ascend_compile.rewrite.nodes import aliases, base_of, escapes, fake, is_tensor, is_view, tensor
from ascend_compile.rewrite.pattern import LOGICAL_VIEWS, DeclaredOp
from ascend_compile.rewrite.sizes import Sizes, inverse, is_one, memory_order, plain, provably_equal, same_layout

aten = torch.ops.aten


class Refused(Exception):  # noqa: N818 - an outcome, not an error
    """A rewrite does not apply here, for the reason given."""


class Hindered(Refused):
    """The formula is the rule's, but the target or the rest of the graph stands in the way."""


def require(condition: Any, reason: str) -> None:
    """Refuse the match unless the condition holds. The report gives the reason."""
    if not condition:
        raise Refused(reason)


@dataclass(frozen=True)
class Context:
    """What rewrites need to know of a graph and its target."""

    graph: Graph
    fake_mode: FakeTensorMode
    sizes: Sizes
    refusal: Callable[[Any, tuple[Any, ...]], str | None]
    """Why the target would not run this op with these fake arguments, if it would not."""
    ignores_layout: Callable[[Node, Node], bool]
    """Whether a user's result, strides included, is the same whatever the strides of this operand."""
    frozen: Collection[Node] = ()
    """The inputs that are weights which no longer change."""

    def is_frozen(self, *nodes: Any) -> bool:
        return all(node is None or base_of(node) in self.frozen for node in nodes)

    def layout_is_free(self, node: Node) -> bool:
        return all(
            self.ignores_layout(user, alias)
            for alias in aliases(node)
            for user in alias.users
            if user.target not in LOGICAL_VIEWS
        )


class Emit:
    """Adds nodes before `root`. Nothing else in the graph changes until `commit`."""

    def __init__(self, context: Context, root: Node) -> None:
        self.context, self.root, self.sizes = context, root, context.sizes
        self.created: list[Node] = []
        self.replacements: dict[Node, Node] = {}

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the value being replaced."""
        return tensor(self.root).dtype

    def __call__(self, target: Any, /, *args: Any, **kwargs: Any) -> Node:
        """A call of one of our ops, or of an operator that writes nothing."""
        args, kwargs = map_aggregate((args, kwargs), plain)
        if isinstance(target, DeclaredOp):
            args, kwargs = target.bind(*args, **kwargs), {}
            if reason := target.refusal(fake(args)):
                raise Refused(reason)
            target = target.functional
        target = as_overload(target)
        if not _is_functional(target):
            raise TypeError(
                f"A rule emits an op, or an overload that writes nothing such as torch.ops.aten.mul.Tensor, "
                f"not {target!r}. To call a function of your own, make it an op."
            )
        if reason := self.context.refusal(target, fake(args)):
            raise Hindered(reason)
        with self.context.fake_mode:
            return self.add(target, args, kwargs, target(*fake(args), **fake(kwargs)))

    def add(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], value: Any) -> Node:
        """A node whose fake value is known already."""
        with self.context.graph.inserting_before(self.root):
            node = self.context.graph.call_function(target)
        # Not given above, where FX warns of symbolic sizes that are not nodes.
        node.args, node.kwargs = args, kwargs
        node.meta.update(val=value, **{key: self.root.meta.get(key) for key in ("stack_trace", "nn_module_stack")})
        self.created.append(node)
        return node

    def unpack(self, node: Node) -> list[Node]:
        return [self(operator.getitem, node, index) for index in range(len(node.meta["val"]))]

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if tensor(node).dtype == dtype else self(PrivateAten.to_copy.default, node, dtype=dtype)

    def promoted(self, *nodes: Node) -> list[Node]:
        """The operands in the one dtype that holds each of them and the result."""
        dtype = self.dtype
        for node in nodes:
            found = tensor(node).dtype
            is_usable = found.is_floating_point and found.itemsize > 1
            require(is_usable, f"an operand is {found}, and the kernel needs a float of 16 bits or more")
            dtype = torch.promote_types(dtype, found)
        return [self.cast(node, dtype) for node in nodes]

    def reshape(self, node: Node, shape: Sequence[Any]) -> Node:
        return node if provably_equal(tensor(node).shape, shape) else self(aten.reshape.default, node, list(shape))

    def permute(self, node: Node, order: Sequence[int]) -> Node:
        return node if list(order) == sorted(order) else self(aten.permute.default, node, list(order))

    def replace(self, old: Node, new: Node, *, any_strides: bool = False) -> None:
        """Plan to put `new` in place of `old`, with old's dtype and, where anything can tell, its strides."""
        if self.replacements.get(old) is new:
            return
        wanted = tensor(old)
        require(self.sizes.equal(tensor(new).shape, wanted.shape), "an operand broadcasts the result to another shape")
        require(tensor(new).device == wanted.device, "the result is on another device")
        made = tensor(new).dtype
        only_rounds = made.is_floating_point and wanted.is_floating_point()
        require(made == wanted.dtype or only_rounds, f"the result is {wanted.dtype}, and the kernel gives {made}")
        new = self.cast(new, wanted.dtype)
        strides_show = not (any_strides or self.context.layout_is_free(old))
        if strides_show and not same_layout(tensor(new), wanted, self.sizes.holds):
            order = memory_order(wanted)
            dense = self(aten.clone.default, self.permute(new, order), memory_format=torch.contiguous_format)
            new = self.permute(dense, inverse(order))
            require(same_layout(tensor(new), wanted, self.sizes.holds), "the result's strides cannot be kept")
        if strides_show and _may_pass_for_channels_last(old):
            require(provably_equal(tensor(new).stride(), wanted.stride()), "the result's strides cannot be kept")
        require(is_view(old) or base_of(new) in self.created or not escapes(old), "the result must be a new tensor")
        self.replacements[old] = new

    def commit(self) -> None:
        gone = self._dying().union(self.created)
        first_use = min(
            (user for old in self.replacements for user in old.users if user not in gone), default=self.root
        )
        if first_use < self.root:
            operands = {each for node in self.created for each in node.all_input_nodes} - set(self.created)
            require(
                all(each < first_use for each in operands), "an inner value is needed before the operands are ready"
            )
            for node in self.created:
                first_use.prepend(node)
        for old, new in self.replacements.items():
            old.replace_all_uses_with(new, delete_user_cb=lambda user: user not in self.created)
        for node in (*self.replacements, *reversed(self.created)):
            erase_if_unused(node, replaced=node in self.replacements)

    def _dying(self) -> set[Node]:
        """The replaced values, and the nodes on which nothing else depends."""
        dying, pending = set(self.replacements), list(self.replacements)
        while pending:
            for node in pending.pop().all_input_nodes:
                if node not in dying and node < self.root and all(user in dying for user in node.users):
                    dying.add(node)
                    pending.append(node)
        return dying

    def abandon(self) -> None:
        for node in reversed(self.created):
            self.context.graph.erase_node(node)


def _may_pass_for_channels_last(node: Node) -> bool:
    """Calls such as `cat` guess a memory format from all strides, also those of dimensions of size 1."""
    read = [tensor(each) for each in aliases(node) if is_tensor(each) and not all(map(is_view, each.users))]
    return any(
        each.dim() in (4, 5)
        and is_one(each.stride(1))
        and not is_one(each.shape[1])
        and any(map(is_one, each.shape[2:]))
        for each in read
    )


def _is_functional(target: Any) -> bool:
    """Passes learn from an operator's schema which memory it shares and writes."""
    if isinstance(target, OpOverload):
        return not schema(target).is_mutable
    return target is operator.getitem or (hasattr(target, "__module__") and is_built_in(target))


def erase_if_unused(node: Node, *, replaced: bool = False) -> None:
    """Erase a node that nothing needs, then whatever only it needed. What `replaced` it has its side effects."""
    pending, first = [node], node
    while pending:
        node = pending.pop()
        if (
            not is_erased(node)
            and not node.users
            and node.op != "placeholder"
            and ((replaced and node is first) or not node.is_impure())
        ):
            pending += node.all_input_nodes
            node.graph.erase_node(node)

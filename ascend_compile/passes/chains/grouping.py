"""Choose the nodes that share each launch.

A value that only one chain reads is computed there, and never stored. Any other is stored by a chain that has its rows
and stands between the same two other launches.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile.passes.chains.rows import Links, source_of
from ascend_compile.rewrite.emit import Context
from ascend_compile.rewrite.nodes import base_of, calls, is_tensor, launches_kernel, operand, tensor
from ascend_compile.rewrite.pattern import LOGICAL_VIEWS
from ascend_compile.rewrite.sizes import provably_equal

aten = torch.ops.aten

# A kernel keeps a row of every value in the core's own memory.
_MOST_MEMBERS = 48
# A value is computed again for each view of it that the chain reads. Shifted slices double those at every step.
_MOST_COPIES = 8
# Searching all chains for one that can store a value would take quadratic time.
_MOST_CANDIDATES = 32

Views = tuple[Hashable, ...]


@dataclass(eq=False)
class Chain:
    links: Links
    last: Node
    """Where the chain runs."""
    members: set[Node] = field(default_factory=set)
    stored: list[Node] = field(default_factory=list)

    @property
    def launches(self) -> int:
        return len({self.links[each].call for each in self.members})

    @property
    def is_full(self) -> bool:
        return len(self.members) >= _MOST_MEMBERS


def chains_of(context: Context, kept: Callable[[Node], bool]) -> list[Chain]:
    """From the graph's end to its start."""
    final_copies = context.graph.find_nodes(op="call_function", target=aten.copy_.default)
    # A counter's step is later done in place.
    steps = {copy.args[1] for copy in final_copies if copy.args[0] in operand(copy, 1).args[:1]}
    links = Links(context, lambda node: node in steps or kept(node))
    written, link_calls = [tensor(operand(each)).shape for each in final_copies], {each.call for each in links.values()}

    def may_move(node: Node) -> bool:
        """Past other launches. A later read of an input could keep it from being written in place."""
        if (call := links[node].call) is not node and len(call.users) > 1:
            return False
        bases = filter(is_tensor, map(base_of, call.all_input_nodes))
        return not any(
            provably_equal(tensor(base).shape, shape) for base in bases if base not in links for shape in written
        )

    chains: list[Chain] = []
    chain_of: dict[Node, Chain] = {}
    copies_of: dict[Node, set[Views]] = {}
    since_last_launch: list[Chain] = []
    for node in reversed(context.graph.nodes):
        if node not in links:
            if node not in link_calls and launches_kernel(node):
                since_last_launch = []
            continue
        readers = list(_readers(node, links))
        inlining = {each: chain_of[each] for each in readers if each in links and links.can_compute(node, each)}
        if len(_copies(node, inlining, links, copies_of)) > _MOST_COPIES:
            inlining = {}
        chain = next(iter(inlining.values()), None)
        is_private = chain and not chain.is_full and all(inlining.get(each) is chain for each in readers)
        if not (chain and is_private and (chain in since_last_launch or may_move(node))):
            candidates = reversed(since_last_launch[-_MOST_CANDIDATES:])
            fitting = (each for each in candidates if _can_store(each, node, readers, inlining, chain_of))
            if not (chain := next(fitting, None)):
                chains.append(chain := Chain(links, node))
                since_last_launch.append(chain)
            chain.stored.insert(0, node)
        chain.members.add(node)
        chain_of[node] = chain
        copies_of[node] = _copies(node, (each for each in inlining if inlining[each] is chain), links, copies_of)
        if node in chain.stored:
            copies_of[node].add(())
    return chains


def _copies(node: Node, readers: Iterable[Node], links: Links, copies_of: dict[Node, set[Views]]) -> set[Views]:
    """Each different series of views through which these readers' chains take the node."""
    copies: set[Views] = set()
    for reader in readers:
        call = links[reader].call
        halves = (0, 1) if calls(call, ops.gated_activation.functional) and call.args[1] is None else ()
        for argument in (each for each in call.all_input_nodes if source_of(each) is node):
            views = tuple(map(repr, links.views_between(argument, reader)))
            for path in [(*views, half) for half in halves] or [views]:
                copies.update((*path, *later) for later in copies_of[reader])
    return copies


def _readers(node: Node, links: Links) -> Iterator[Node]:
    """Through views. A call of several results reads as each of them."""
    for user in node.users:
        if calls(user, *LOGICAL_VIEWS):
            yield from _readers(user, links)
        elif not is_tensor(user) and (
            results := [each for each in user.users if each in links and links[each].call is user]
        ):
            yield from results
        else:
            yield user


def _can_store(
    chain: Chain, node: Node, readers: list[Node], inlining: dict[Node, Chain], chain_of: dict[Node, Chain]
) -> bool:
    same_rows = provably_equal(*(chain.links.row_shape(each)[:-1] for each in (node, chain.last)))
    others = [chain_of[each].last if each in chain_of else each for each in readers if inlining.get(each) is not chain]
    fits = same_rows and tensor(node).device == tensor(chain.last).device and not chain.is_full
    return fits and all(each > chain.last for each in others)

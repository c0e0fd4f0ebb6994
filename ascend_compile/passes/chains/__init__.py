"""Fuse what no rule names: chains of elementwise ops, casts, views and reductions over the last dimension."""

from collections.abc import Callable, Collection

from torch.fx import Node

from ascend_compile.passes.chains.grouping import chains_of
from ascend_compile.passes.chains.translation import replace_by_one_call
from ascend_compile.rewrite.emit import Context, Emit, Refused


def fuse_chains(
    context: Context, kept: Callable[[Node], bool], goes_alone: Callable[[Node], bool]
) -> tuple[int, Collection[tuple[Node, str]]]:
    """How many chains became one launch, and why each other did not. Calls that are `kept` join none."""
    fused, refused = 0, []
    for chain in chains_of(context, kept):
        if chain.launches > 1 or goes_alone(chain.last):
            emit = Emit(context, chain.last)
            try:
                replace_by_one_call(chain, emit)
            except Refused as refusal:
                emit.abandon()
                refused.append((chain.last, str(refusal)))
            else:
                fused += 1
    return fused, refused

"""Find a formula that has extra steps in it, so that the report can name them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from ascend_compile.rewrite.pattern import Match, Pattern

_MOST_STEPS = 12


@dataclass(frozen=True)
class Detour(Pattern):
    """A pattern behind a few other steps. It serves a rule's `resembles`, which is reported and never rewritten."""

    pattern: Pattern
    crosses: Callable[[Node], bool]
    """Whether the search goes on through a node."""
    reason: Callable[[Sequence[Node]], str | None]
    """What is wrong with the steps that were found, if anything. They come in the graph's order."""

    def match(self, subject: Any, match: Match) -> Iterator[Match]:
        upstream = self._upstream(subject) if isinstance(subject, Node) else []
        for source in upstream:
            if found := next(self.pattern.match(source, match), None):
                steps = _dependents(source, upstream)
                reason = self.reason(steps) if steps else None
                flaws = (*found.flaws, reason) if reason else found.flaws
                yield replace(found, inner=(*found.inner, *steps), flaws=flaws)
                return

    def _upstream(self, subject: Node) -> list[Node]:
        """The subject and what it is computed from, nearest first."""
        seen, frontier = {subject: None}, [subject]
        for _ in range(_MOST_STEPS):
            operands = (each for node in frontier if self.crosses(node) for each in node.all_input_nodes)
            frontier = [each for each in dict.fromkeys(operands) if each not in seen]
            seen.update(dict.fromkeys(frontier))
        return list(seen)


def _dependents(source: Node, candidates: Sequence[Node]) -> list[Node]:
    reached = {source: None}
    for node in sorted(candidates):
        if any(each in reached for each in node.all_input_nodes):
            reached[node] = None
    return list(reached)[1:]

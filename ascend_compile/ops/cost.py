"""What the report counts for an operator, where that is not one launch that reads all of each operand."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Operands = Mapping[str, Any]
"""By name. `fractions_read` may read only the shape of a tensor."""


@dataclass(frozen=True)
class Cost:
    fractions_read: Callable[[Operands], Mapping[str, float]] | None = None
    """For each operand of which a call may read only a part, how much."""
    launches: Callable[[Operands], int] = lambda _: 1


COSTS: dict[Any, Cost] = {}
"""By overload. An operator's cost is given where it is defined."""


def paged_reads(*caches: str) -> Callable[[Operands], Mapping[str, float]]:
    """Attention reads as many blocks as its block table has entries, or everything if it has no table."""

    def fractions(operands: Operands) -> Mapping[str, float]:
        table = operands.get("block_table")
        entries = math.inf if table is None else math.prod(table.shape)
        return {name: _fraction(entries, operands[name]) for name in caches if operands.get(name) is not None}

    return fractions


def expert_reads(rows: Callable[[Operands], int], *weights: str) -> Callable[[Operands], Mapping[str, float]]:
    """Each row reads one expert's weights, and no two rows are taken to share an expert."""
    return lambda operands: {name: _fraction(rows(operands), operands[name]) for name in weights}


def _fraction(entries: float, stacked: Any) -> float:
    first = stacked[0] if isinstance(stacked, list | tuple) else stacked
    return min(1.0, float(entries / max(first.shape[0], 1)))

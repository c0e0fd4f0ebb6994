"""Place buffers with known lifetimes in one arena."""

import bisect
import heapq
from collections.abc import Sequence
from dataclasses import dataclass

ALIGNMENT = 64


@dataclass(frozen=True)
class Lifetime:
    size: int
    first: int
    last: int
    """The first and the last step that touch the buffer."""


def plan(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """An offset for each buffer such that no two live ones overlap, and the arena's size.

    Each takes the lowest gap that fits, which reuses memory that is still in the CPU's caches.
    """
    offsets, peak = [0] * len(lifetimes), 0
    live: list[tuple[int, int]] = []
    endings: list[tuple[int, tuple[int, int]]] = []
    for index in sorted(range(len(lifetimes)), key=lambda each: (lifetimes[each].first, -lifetimes[each].size)):
        buffer = lifetimes[index]
        while endings and endings[0][0] < buffer.first:
            live.remove(heapq.heappop(endings)[1])
        size, offset = -(-buffer.size // ALIGNMENT) * ALIGNMENT, 0
        for begin, end in live:
            if offset + size <= begin:
                break
            offset = max(offset, end)
        span = (offset, offset + size)
        bisect.insort(live, span)
        heapq.heappush(endings, (buffer.last, span))
        offsets[index], peak = offset, max(peak, span[1])
    return offsets, peak

"""What the replayer asks of a target's device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor


class Graph(Protocol):
    """What outlives a capture."""

    def replay(self) -> None: ...

    def copying(self, outputs: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        """A function that replays, and returns copies of outputs that each fill a storage of their own."""


@dataclass
class Capture:
    results: Sequence[Any]
    """What the step returned when it ran. They are the caller's to keep."""
    graph: Graph | None = None
    outputs: Sequence[Any] = ()
    """Where each replay leaves its results, until any graph of the pool replays again."""
    failure: str = ""


class Lock(Protocol):
    def acquire(self, blocking: bool) -> bool: ...

    def release(self) -> None: ...


class Device(Protocol):
    """Records steps into one memory pool."""

    @property
    def pool_lock(self) -> Lock: ...

    def capture(self, step: Callable[[], Sequence[Any]], borrowed: Sequence[Tensor]) -> Capture:
        """Run `step` exactly once for real, and record it. The graph does not keep `borrowed` alive."""

    def is_capturing(self) -> bool: ...

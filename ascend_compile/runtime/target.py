"""What the pipeline asks of a target."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor
from torch.fx import GraphModule

from ascend_compile._torch import OpOverload
from ascend_compile.ops import Call
from ascend_compile.options import Options
from ascend_compile.report import Report
from ascend_compile.rewrite.emit import Context
from ascend_compile.runtime.lowering import Lowering


class Graph(Protocol):
    """The part of `torch.accelerator.Graph` that outlives a capture."""

    def replay(self) -> None: ...


@dataclass
class Capture:
    results: Sequence[Any]
    """What the step returned when it ran. They are the caller's to keep."""
    graph: Graph | None = None
    outputs: Sequence[Any] = ()
    """Where each replay leaves its results, until any graph of the pool replays again."""
    failure: str = ""


class Device(Protocol):
    """Records steps into one memory pool."""

    pool_lock: threading.Lock

    def capture(self, step: Callable[[], Sequence[Any]], borrowed: Sequence[Tensor]) -> Capture:
        """Run `step` exactly once for real, and record it. The graph does not keep `borrowed` alive."""

    def is_capturing(self) -> bool: ...


class Target(ABC):
    name: str
    device_type: str

    def __init__(self, options: Options, *, guarded: bool) -> None:
        self.options, self.guarded = options, guarded

    @abstractmethod
    def lowerings(self, call: Call) -> Sequence[Lowering]:
        """The candidates for a call, best first."""

    @abstractmethod
    def lower(self, context: Context, report: Report) -> None:
        """Turn each call of our ops into what the target runs."""

    @abstractmethod
    def identity(self) -> Any:
        """Whatever, beside the graph and the options, decides what `lower` gives."""

    @abstractmethod
    def device(self) -> Device: ...

    def knows(self, op: OpOverload) -> bool:
        """Whether an operator outside ATen is one of the target's own."""
        return False

    def executable(self, module: GraphModule) -> Callable[..., Any]:
        """A lowered graph as a function that can be called or captured."""
        return module.forward

    def choose(self, call: Call) -> Lowering | str:
        """The best lowering that serves the call, or why none does."""
        reasons = []
        for lowering in self.lowerings(call):
            if not (reason := lowering.refusal(call, guarded=self.guarded)):
                return lowering
            reasons.append(reason)
        return "; ".join(dict.fromkeys(reasons)) or f"{self.name} has no lowering of {call.op.name}"

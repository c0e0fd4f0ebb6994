"""What the pipeline asks of a target."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor
from torch.fx import GraphModule, Node

from ascend_compile._torch import OpOverload
from ascend_compile.ops import Call, Op
from ascend_compile.options import Options
from ascend_compile.diagnostics.report import Report
from ascend_compile.rewrite.emit import Context
from ascend_compile.targets.lowering import Lowering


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


class Target(ABC):
    name: str
    device_type: str
    replays_python: bool
    """Whether a replay calls an operator's Python body again. A device replays only what that body launched."""
    outside_graph: Sequence[OpOverload] = ()
    """Operators that cannot be captured, and whose results become inputs of the graph."""
    derivations: Sequence[OpOverload] = ()
    """Operators that make a weight of frozen ones. Their results become inputs too, and never move."""

    def __init__(self, options: Options, *, guarded: bool) -> None:
        self.options, self.guarded = options, guarded
        self.largest_sizes: dict[Any, int] = {}
        self.expected_ops: set[str] = set()
        """Names of the caller's own operators that it leaves in the graph on purpose."""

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
    def device(self, index: int | None) -> Device: ...

    def decompositions(self) -> dict[OpOverload, Callable[..., Any]]:
        """How to trace the operators that this target's device keeps whole and rules expect taken apart."""
        return {}

    def knows(self, op: OpOverload) -> bool:
        """Whether an operator outside ATen is one of the target's own."""
        return False

    def needs_host(self, node: Node) -> bool:
        """Whether the host would have to refresh this node's arguments at each replay."""
        return False

    def choose_and_report(self, call: Call, report: Report) -> Lowering | None:
        chosen = self.choose(call)
        if isinstance(chosen, str):
            report.fall_back(repr(call.op), f"runs as its PyTorch reference: {chosen}")
            return None
        report.routes[chosen.name] += 1
        return chosen

    def standalone(self, lowering: Lowering) -> Callable[..., Any]:
        """A lowering as a function of real tensors."""
        return lowering.run

    def executable(self, module: GraphModule) -> Callable[..., Any]:
        """A lowered graph as a function that can be called or captured."""
        return module.forward

    def serving(self, call: Call) -> Iterator[Lowering]:
        """Every lowering that can serve the call, best first."""
        yield from (each for each in self.lowerings(call) if not self._refusal(each, call))
        routes = self._routes_of_steps(call)
        names = [each.name for each in routes if isinstance(each, Lowering)]
        if call.op.steps and len(names) == len(routes):
            run = partial(call.op.steps, self._run_step)
            run.__name__ = "+".join(dict.fromkeys(names))  # type: ignore[attr-defined]
            yield Lowering(call.op, run)

    def _run_step(self, op: Op, *args: Any) -> Any:
        return next(self.serving(Call(op, args))).run(*args)

    def _routes_of_steps(self, call: Call) -> list[Lowering | str]:
        routes = []

        def choose(op: Op, *args: Any) -> Any:
            routes.append(self.choose(Call(op, args)))
            return op.fake(*args)

        if call.op.steps is not None:
            call.op.steps(choose, *call.args)
        return routes

    def choose(self, call: Call) -> Lowering | str:
        """The best lowering that serves the call, or why none does."""
        return next(self.serving(call), None) or self.refusals(call) or f"{self.name} has no lowering of {call.op.name}"

    def refusals(self, call: Call) -> str:
        reasons = [*(self._refusal(each, call) for each in self.lowerings(call)), *self._routes_of_steps(call)]
        return "; ".join(dict.fromkeys(each for each in reasons if isinstance(each, str)))

    def _refusal(self, lowering: Lowering, call: Call) -> str | None:
        return lowering.refusal(call, None if self.guarded else self.largest_sizes)

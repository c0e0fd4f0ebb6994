"""What the pipeline asks of a target."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import torch
from torch.fx import GraphModule, Node

from ascend_compile._torch.operators import OpOverload
from ascend_compile.ops import OPS, Call, Op
from ascend_compile.options import Options
from ascend_compile.rewrite.emit import Context
from ascend_compile.runtime.device import Device
from ascend_compile.targets.lowering import Lowering, lowerings_of
from ascend_compile.targets.served import PAGED_ATTENTIONS


class Place(enum.Enum):
    """Where in the pipeline a target's own passes may run."""

    BEFORE_CHAINS = enum.auto()
    BEFORE_LOWERING = enum.auto()
    AFTER_LOWERING = enum.auto()


@dataclass(frozen=True)
class TargetPass:
    name: str
    place: Place
    run: Callable[[Context, Any], bool | None]
    """It is also given the target, and may return False to say that it has changed nothing."""
    applies: Callable[[Any], bool]
    """Whether it runs for this target of its class."""
    optional: bool = True


@dataclass(frozen=True)
class Target(ABC):
    options: Options
    guarded: bool
    """Whether the caller checks Dynamo's guards. vLLM drops them, so there a condition on sizes needs a proof."""
    largest_sizes: Mapping[Any, int] = field(default_factory=dict)
    """The most that each symbolic size will be, for such proofs."""
    withheld: Mapping[str, str] = field(default_factory=dict)
    """Why each of these routes is not to be taken, whatever the call."""
    planned_routes: frozenset[str] | None = None
    """The only routes of attention over a paged cache, where the caller has chosen them."""
    cards: Sequence[torch.device] = ()
    """Those that hold the graph's tensors. A plan has none, and tensors anywhere then stand for those on a card."""

    device_type: ClassVar[str]
    replays_python: ClassVar[bool]
    """Whether a replay calls an operator's Python body again. A device replays only what that body launched."""
    passes: ClassVar[Sequence[TargetPass]] = ()
    outside_graph: ClassVar[Sequence[OpOverload]] = ()
    """Operators that cannot be captured, and whose results become inputs of the graph."""
    derivations: ClassVar[Sequence[OpOverload]] = ()
    """Operators that make a weight of frozen ones. Their results become inputs too, and never move."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def lower(self, context: Context, routes: Mapping[Node, Lowering]) -> None:
        """Turn each of these calls of our ops into what the target runs."""

    @abstractmethod
    def device(self) -> Device: ...

    def identity(self) -> Any:
        """Whatever, beside the graph and the options, decides what a graph compiles to."""
        routes = sorted(self.withheld.items()), self.planned_routes and sorted(self.planned_routes)
        return self.name, self.guarded, sorted(map(str, self.largest_sizes.items())), routes

    def aten_decompositions(self) -> dict[OpOverload, Callable[..., Any]]:
        """How to trace the operators that this target's device keeps whole and rules expect taken apart."""
        return {}

    def knows(self, op: OpOverload) -> bool:
        """Whether an operator outside ATen is one of the target's own."""
        return False

    def needs_host(self, node: Node) -> bool:
        """Whether the host would have to refresh this node's arguments at each replay."""
        return False

    def capture_refusal(self, lowering: Lowering, call: Call) -> str | None:
        """Why a captured graph cannot hold an extension's lowering, if it cannot."""
        return None

    def advice(self, op: Op) -> str | None:
        """What the user could install to give this op a better route."""
        return None

    def notes(self) -> list[str]:
        """What the report says of any graph for this target."""
        return []

    def standalone(self, lowering: Lowering) -> Callable[..., Any]:
        """A lowering as a function of real tensors."""
        return lowering.run

    def executable(self, module: GraphModule) -> Callable[..., Any]:
        """A lowered graph as a function that can be called or captured."""
        return module.forward

    def on_its_device(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """`run`, with the graph's device as the current one."""
        return run

    def lowerings(self, op: Op) -> Sequence[Lowering]:
        """The candidates, best first."""
        return [each for each in lowerings_of(op, self.device_type) if self.options.graph_mode in each.modes]

    def has_lowering(self, op: Op) -> bool:
        """Whether one is installed that some call could take."""
        return bool(self.lowerings(op))

    def choose(self, call: Call) -> Lowering | str:
        """The best lowering that serves the call, or why none does."""
        return next(self.serving(call), None) or self.refusals(call) or f"{self.name} has no lowering of {call.op.name}"

    def refusal(self, operator: Any, args: tuple[Any, ...]) -> str | None:
        """Why the target would not run this call, if it is of one of our ops."""
        chosen = self.choose(Call(OPS[operator], args)) if operator in OPS else None
        return chosen if isinstance(chosen, str) else None

    def serving(self, call: Call) -> Iterator[Lowering]:
        """Every lowering that can serve the call, best first; then a decomposition, and an extension's reference."""
        yield from (each for each in self.lowerings(call.op) if not self._refusal(each, call))
        parts = self._routes_of_parts(call)
        lowerings = [each for each in parts if isinstance(each, Lowering)]
        if call.op.decomposition and len(lowerings) == len(parts):
            run = partial(call.op.decomposition, self._run_part)
            yield Lowering(call.op, self._name_of_decomposition(call.op, lowerings), run, is_decomposition=True)
        yield from (each for each in self._as_reference(call.op) if not self._refusal(each, call))

    def refusals(self, call: Call) -> str:
        candidates = (*self.lowerings(call.op), *self._as_reference(call.op))
        reasons = [*(self._refusal(each, call) for each in candidates), *self._routes_of_parts(call)]
        return "; ".join(dict.fromkeys(each for each in reasons if isinstance(each, str)))

    def _refusal(self, lowering: Lowering, call: Call) -> str | None:
        if reason := self.withheld.get(lowering.name):
            return f"{lowering.name} {reason}"
        if self.planned_routes and lowering.op in PAGED_ATTENTIONS and lowering.name not in self.planned_routes:
            return f"{lowering.name} is not in the plan"
        if lowering.option and not getattr(self.options, lowering.option):
            return f"{lowering.name} needs the option {lowering.option}"
        return lowering.refusal(call, None if self.guarded else self.largest_sizes)

    def _as_reference(self, op: Op) -> list[Lowering]:
        """Our own references are written to be exact, and are slower than the formula that a rule would replace."""
        if op.is_built_in:
            return []
        note = f"{op!r} runs as its PyTorch reference where no lowering for the {self.device_type.upper()} serves it."
        return [Lowering(op, f"{op.name}_reference", op.in_place, op.reference, self.device_type, note=note)]

    def _name_of_decomposition(self, op: Op, parts: Sequence[Lowering]) -> str:
        return "+".join(dict.fromkeys(each.name for each in parts)) or op.name

    def _run_part(self, op: Op, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(op, op.bind(*args, **kwargs))
        return next(self.serving(call)).run(*call.args)

    def _routes_of_parts(self, call: Call) -> list[Lowering | str]:
        routes = []

        def choose(op: Op, /, *args: Any, **kwargs: Any) -> Any:
            part = Call(op, op.bind(*args, **kwargs))
            routes.append(self.choose(part))
            return op.fake(*part.args)

        if call.op.decomposition is not None:
            call.op.decomposition(choose, *call.args)
        return routes

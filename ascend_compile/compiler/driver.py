"""Run passes: skip those that are disabled, and time, verify and show each of the others."""

import enum
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch.fx import Graph, GraphModule, Node

from ascend_compile._torch.aot import Convention
from ascend_compile.compiler.request import Request
from ascend_compile.diagnostics.report import Report
from ascend_compile.passes.pre_aot.repeats import Trace
from ascend_compile.rewrite.emit import Context
from ascend_compile.rewrite.verify import Verifier
from ascend_compile.runtime.prologue import Hoisted
from ascend_compile.targets.lowered_calls import LoweredCall

logger = logging.getLogger(__name__)


class Phase(enum.Enum):
    PRE_AOT = enum.auto()
    """On Dynamo's graph."""
    FUSION = enum.auto()
    """On functional ATen, in which only the final copies write anything."""
    LATE = enum.auto()
    """Writes are in place again, and our ops become what the target runs."""


@dataclass
class State:
    """One graph on its way through the passes, with what a pass leaves for a later one."""

    request: Request
    report: Report
    module: GraphModule
    watchers: Sequence["Watcher"] = ()
    """Those that follow the graph both before it is traced and after."""
    tracing_started: float = 0
    context: Context = field(init=False)
    """It exists once the graph is functional, as does `convention`."""
    convention: Convention = field(init=False)
    traces: Sequence[Trace] = ()
    addressed_copies: Sequence[Node] = ()
    hoisted: Hoisted = field(default_factory=Hoisted)
    lowered_calls: dict[LoweredCall, None] = field(default_factory=dict)

    @property
    def graph(self) -> Graph:
        return self.module.graph


@dataclass(frozen=True)
class Pass:
    name: str
    phase: Phase
    run: Callable[[State], bool | None]
    """It may return False to say that it has changed nothing."""
    optional: bool = True
    """Whether the graph still runs, and is right, without it."""
    applies: Callable[[Request], bool] = lambda _: True


@dataclass(frozen=True)
class Finished:
    """What a watcher is told after a pass, or after tracing."""

    name: str
    module: GraphModule
    changed: bool
    seconds: float | None


Watcher = Callable[[Finished], None]


def run_passes(passes: Sequence[Pass], state: State, watchers: Sequence[Watcher]) -> None:
    request, verifier = state.request, Verifier(state.graph, guarded=state.request.target.guarded)
    for each in passes:
        if (each.optional and each.name in request.options.disable_passes) or not each.applies(request):
            continue
        started = time.perf_counter()
        try:
            changed = each.run(state) is not False
        except Exception as error:
            advice = " The option disable_passes can leave it out." * each.optional
            error.add_note(f'Raised in the pass {each.name} of backend "ascend".{advice}')
            raise
        finished = Finished(each.name, state.module, changed, seconds := time.perf_counter() - started)
        logger.debug("%s took %.1f ms", each.name, 1e3 * seconds)
        # Watchers come first, so that a dump shows a graph that is broken.
        for watch in watchers:
            watch(finished)
        if changed:
            verifier.check(each.name)

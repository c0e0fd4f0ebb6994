"""Run the calls that were moved in front of a graph. Their results are the graph's last inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from ascend_compile._torch.operators import OpOverload

Prepare = Callable[[OpOverload, Sequence[Any]], Tensor]
"""Makes one of the prologue's calls, or knows its result already."""


@dataclass(frozen=True)
class Hoisted:
    """The graph's last inputs are the derived weights, and then the results of the other calls."""

    prologue: GraphModule | None = None
    """A module of the graph's own inputs. It returns each operator's call as (op, arguments), and computes the rest."""
    derived: Sequence[Node] = ()
    each_step: Sequence[Node] = ()


def call_now(op: OpOverload, args: Sequence[Any]) -> Tensor:
    result: Tensor = op(*args)
    return result


def with_prologue(run: Callable[..., Any], prologue: GraphModule, prepare: Prepare) -> Callable[..., Any]:
    def run_after_prologue(*args: Any) -> Any:
        return run(*args, *(prepare(*each) if isinstance(each, tuple) else each for each in prologue.forward(*args)))

    return run_after_prologue

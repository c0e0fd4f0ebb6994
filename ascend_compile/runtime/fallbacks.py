"""Let a kernel tell its graph of a fallback that shows only when it runs."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

Listener = Callable[[str, str], None]
"""Takes what falls back, and why. It raises if the `strict` option forbids that."""

listener_of_running_graph: ContextVar[Listener | None] = ContextVar("listener_of_running_graph", default=None)
"""None where a kernel is called by itself, as in a trial."""


def heard_by(listener: Listener, run: Callable[..., Any]) -> Callable[..., Any]:
    def listening(*args: Any) -> Any:
        token = listener_of_running_graph.set(listener)
        try:
            return run(*args)
        finally:
            listener_of_running_graph.reset(token)

    return listening

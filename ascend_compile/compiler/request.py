"""What a caller asks of the pipeline."""

from dataclasses import dataclass

from ascend_compile.options import Options
from ascend_compile.runtime.prologue import Prepare, call_now
from ascend_compile.targets.target import Target


@dataclass(frozen=True)
class Request:
    target: Target
    caller_captures: bool = False
    """Then the result runs its kernels one by one, for the caller to record."""
    prepare: Prepare = call_now
    expected_ops: frozenset[str] = frozenset()
    """Names of the caller's own operators that it leaves in the graph on purpose."""
    counts: bool = False
    """Whether the report counts launches and bytes. That takes a dry run, so it is for callers that show a report."""
    lists_calls: bool = False
    """Whether the compiled graph lists its calls of lowerings, for the caller to try them."""
    draws: bool = False
    """Whether the report keeps a layer as each pass leaves it."""
    exports: bool = False
    """Whether the compilation keeps the compiled graph as bytes, for another process."""

    @property
    def options(self) -> Options:
        return self.target.options

    @property
    def captures(self) -> bool:
        """Whether we capture and replay the graph ourselves."""
        return not self.caller_captures and self.options.graph_mode == "aclgraph"

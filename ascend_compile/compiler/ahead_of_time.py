"""What `torch.compile(...).aot_compile(...)` gets from the backend, and saves.

Saved files name `SavedGraph` by its module, so it must stay importable from here.
"""

import logging
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from ascend_compile._torch import precompile
from ascend_compile._torch.dynamo import compile_apart
from ascend_compile.compiler.cache import is_stable_graph, own_sources
from ascend_compile.compiler.pass_list import parse_options
from ascend_compile.compiler.pipeline import Compilation
from ascend_compile.compiler.request import Request
from ascend_compile.errors import AscendCompileError
from ascend_compile.registration import extensions_key
from ascend_compile.rewrite.snapshot import Snapshot
from ascend_compile.targets.selection import require_device, select_target
from ascend_compile.targets.target import Target

logger = logging.getLogger(__name__)

FORMAT = 1
"""Of a pickled dict. Every release reads `options` and `dynamo_graph`, and `compiled` only if `key` is its own."""


def _key(target: Target) -> str:
    return repr((own_sources(), extensions_key(), target.identity()))


class SavedGraph(precompile.SerializableCallable):
    def __init__(self, state: dict[str, Any], dynamo_graph: Snapshot, run: Callable[..., Any] | None = None) -> None:
        self._state, self._dynamo_graph, self._run = state, dynamo_graph, run

    @classmethod
    def compile(
        cls, module: GraphModule, inputs: Sequence[Any], target: Target, options: Mapping[str, Any]
    ) -> "SavedGraph":
        exports = is_stable_graph(module) and extensions_key() is not None
        dynamo_graph, compilation = Snapshot(module), Compilation(Request(target, exports=exports))
        with precompile.without_autograd_cache():
            run = compilation.compile(module, inputs)
        state = {"format": FORMAT, "options": dict(options), "key": _key(target), "compiled": compilation.exported}
        return cls(state, dynamo_graph, run)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "SavedGraph") -> bytes:
        return pickle.dumps({**fn._state, "dynamo_graph": precompile.dynamo_graph_to_bytes(fn._dynamo_graph.module)})

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "SavedGraph":
        state = pickle.loads(data)
        if state["format"] > FORMAT:
            raise AscendCompileError(
                f"This function was saved by a newer ascend_compile, in format {state['format']}, and this one reads "
                f"formats up to {FORMAT}. Upgrade ascend_compile, or compile the function again."
            )
        return cls(state, Snapshot(precompile.dynamo_graph_from_bytes(state.pop("dynamo_graph"))))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The target follows the inputs, so a loaded graph waits for its first call.
        self._run = self._run or self._load(args)
        return self._run(*args)

    def _load(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        options, compiled = self._state["options"], self._state["compiled"]
        target = select_target(parse_options(options), inputs, guarded=True)
        require_device(target, inputs)
        if compiled is not None and self._state["key"] == _key(target):
            return Compilation(Request(target)).load(compiled, self._dynamo_graph, inputs)
        logger.info("A saved function holds no compiled graph for this version and target, so it is compiled again")
        return compile_apart(self._dynamo_graph.module.forward, backend="ascend", options=options)

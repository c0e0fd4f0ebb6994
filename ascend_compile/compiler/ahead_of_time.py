"""What `torch.compile(...).aot_compile(...)` gets from the backend, and saves.

Saved files name `SavedGraph` by its module, so it must stay importable from here.
"""

import dataclasses
import hashlib
import logging
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from ascend_compile._torch import precompile
from ascend_compile._torch.dynamo import compile_apart
from ascend_compile.compiler.cache import is_stable_graph, own_sources
from ascend_compile.compiler.pass_list import parse_options
from ascend_compile.compiler.pipeline import compile_graph, load_graph
from ascend_compile.compiler.request import Request
from ascend_compile.errors import AscendCompileError
from ascend_compile.registration import extensions_key
from ascend_compile.rewrite.snapshot import Snapshot
from ascend_compile.targets.selection import cards_among, require_device, select_target, tensors_of
from ascend_compile.targets.target import Target

logger = logging.getLogger(__name__)

FORMAT = 2
"""A pickled dict of `format`, the pickled `state`, and that state's `checksum`. Format 1 was the bare state.

Every release reads the state's `options` and `dynamo_graph`, and `compiled` only if `key` is its own.
"""
_DAMAGED = "This saved function is damaged: {}. Copy the file again, or compile the function again."


def _key(target: Target) -> str:
    return repr((own_sources(), extensions_key(), target.identity()))


def _read_state(data: bytes) -> dict[str, Any]:
    try:
        saved: dict[str, Any] = pickle.loads(data)
        version = int(saved["format"])
    except Exception as error:
        # A damaged pickle may raise anything.
        raise AscendCompileError(_DAMAGED.format(f"it cannot be read ({error!r})")) from error
    if version > FORMAT:
        raise AscendCompileError(
            f"This function was saved by a newer ascend_compile, in format {version}, and this one reads "
            f"formats up to {FORMAT}. Upgrade ascend_compile, or compile the function again."
        )
    if version == 1 and saved.keys() >= {"options", "dynamo_graph"}:
        return saved | {"compiled": None, "cards": []}
    if not isinstance(state := saved.get("state"), bytes) or hashlib.sha256(state).digest() != saved.get("checksum"):
        raise AscendCompileError(_DAMAGED.format("its checksum does not match"))
    return dict(pickle.loads(state))


class SavedGraph(precompile.SerializableCallable):
    def __init__(self, state: dict[str, Any], dynamo_graph: Snapshot, run: Callable[..., Any] | None = None) -> None:
        self._state, self._dynamo_graph, self._run = state, dynamo_graph, run

    @classmethod
    def compile(
        cls, module: GraphModule, inputs: Sequence[Any], target: Target, options: Mapping[str, Any]
    ) -> "SavedGraph":
        cards = cards_among(tensors_of(module))
        exports = is_stable_graph(module) and extensions_key() is not None
        dynamo_graph = Snapshot(module)
        with precompile.without_autograd_cache():
            made = compile_graph(Request(target, exports=exports), module, inputs)
        state = {"options": dict(options), "key": _key(target), "compiled": made.exported, "cards": cards}
        return cls(state, dynamo_graph, made.run)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "SavedGraph") -> bytes:
        state = pickle.dumps({**fn._state, "dynamo_graph": precompile.dynamo_graph_to_bytes(fn._dynamo_graph.module)})
        return pickle.dumps({"format": FORMAT, "checksum": hashlib.sha256(state).digest(), "state": state})

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "SavedGraph":
        state = _read_state(data)
        return cls(state, Snapshot(precompile.dynamo_graph_from_bytes(state.pop("dynamo_graph"))))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The target follows the inputs, so a loaded graph waits for its first call.
        self._run = self._run or self._load(args)
        return self._run(*args)

    def _load(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        options, compiled, cards = (self._state[name] for name in ("options", "compiled", "cards"))
        target = select_target(parse_options(options), [*inputs, *cards], guarded=True)
        require_device(target, [*inputs, *cards])
        if compiled is not None and self._state["key"] == _key(target):
            return load_graph(Request(dataclasses.replace(target, cards=cards)), compiled, self._dynamo_graph)
        logger.info("A saved function holds no compiled graph for this version and target, so it is compiled again")
        return compile_apart(self._dynamo_graph.module.forward, backend="ascend", options=options)

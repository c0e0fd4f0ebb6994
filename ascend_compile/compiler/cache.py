"""The compile cache: lowered graphs on disk, by everything that decided them."""

import dataclasses
import enum
import functools
import hashlib
import logging
import os
import pickle
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from ascend_compile._torch.aot import tracing_settings
from ascend_compile._torch.dynamo import changes_no_setting, has_static_address, is_weight
from ascend_compile._torch.operators import (
    OpOverload,
    OpOverloadPacket,
    any_autocast_enabled,
    is_traced_through,
    schema,
)
from ascend_compile._torch.precompile import loaded_artifacts, offer_artifact
from ascend_compile._torch.symbolic import expression_of, guard_scalar, hint_of, shape_env_of, symbolic_item, symbols_of
from ascend_compile._torch.tensors import detect_fake_mode, is_plain, storage_id, tree_leaves
from ascend_compile.compiler.artifact import CompiledGraph
from ascend_compile.compiler.request import Request
from ascend_compile.registration import digest_of_sources, extensions_key
from ascend_compile.rewrite.nodes import example, source_line

logger = logging.getLogger(__name__)

MOST_BYTES = 256 << 20
_TRUSTED_MODULES = ("torch", "_operator", "operator", "math", "builtins", "ascend_compile")
# The text of these says all that there is to them.
_LITERALS = (
    Node,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    enum.Enum,
    type(None),
    type(...),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
    OpOverload,
)


@dataclasses.dataclass(frozen=True)
class _Assumptions:
    """What compiling assumed of the inputs' values. It must hold on a hit, and be guarded for the calls after it."""

    integer_guards: str | None
    constant_floats: tuple[int, ...]
    """Positions among the floats. An entry that has any is stored under the floats' exact values too."""


class CompileCache:
    """The entry of one graph."""

    def __init__(self, path: Path, module: GraphModule) -> None:
        values = example(module.graph.find_nodes(op="placeholder"))
        numbers = [each if isinstance(each, SymInt) else symbolic_item(each) for each in values]
        # An unbacked size has no value to guard on. What is known of it is asserted in the graph.
        self._integers = [each for each in numbers if isinstance(each, SymInt) and hint_of(each) is not None]
        self._floats = [each for each in numbers if isinstance(each, SymFloat)]
        self._numbers: list[SymInt | SymFloat] = [*self._integers, *self._floats]
        self._shape_env = shape_env_of(self._numbers[0]) if self._numbers else None
        self._guards_of_dynamo = len(self._shape_env.guards) if self._shape_env else 0
        self._path = path
        self._path_by_floats = path.with_name(_digest((path.name, [hint_of(each) for each in self._floats])))
        self._nodes = list(module.graph.nodes)

    @classmethod
    def of(cls, module: GraphModule, request: Request) -> "CompileCache | None":
        """None if the cache is off, or if the graph calls code that may change without the graph changing."""
        options, target = request.options, request.target
        if options.cache_dir is None or options.verify or options.dump_dir or not is_stable_graph(module):
            return None
        if (extensions := extensions_key()) is None:
            return None
        key = (
            own_sources(),
            extensions,
            torch.__version__,
            dataclasses.replace(options, cache_dir=None, ge_dump_dir=None, strict=False, race=True),
            target.identity(),
            request.caller_captures,
            request.counts,
            request.lists_calls,
            sorted(request.expected_ops),
            _global_state(target.device_type),
            _size_ranges(module),
            _shared_storages(module),
            [_describe(node) for node in module.graph.nodes],
        )
        return cls(options.cache_dir / "graphs" / _digest(key), module)

    def load(self) -> CompiledGraph | None:
        payload = (self._floats and _find(self._path_by_floats)) or _find(self._path)
        if payload is None:
            return None
        assumptions, refused_nodes, data = pickle.loads(payload)
        if not self._assume(assumptions):
            return None
        compiled = CompiledGraph.from_bytes(data)
        compiled.report.refused = [
            refusal if index is None else dataclasses.replace(refusal, source=source_line(self._nodes[index]))
            for refusal, index in zip(compiled.report.refused, refused_nodes, strict=True)
        ]
        return compiled

    def _assume(self, assumptions: _Assumptions) -> bool:
        if guards := assumptions.integer_guards:
            assert self._shape_env is not None
            if not self._shape_env.evaluate_guards_expression(guards, [hint_of(each) for each in self._integers]):
                return False
            self._shape_env.evaluate_guards_expression(guards, self._integers)
        for index in assumptions.constant_floats:
            guard_scalar(self._floats[index])
        return True

    def _assumptions(self, *, guarded: bool) -> _Assumptions | None:
        """None if compiling has assumed something that a hit could not check."""
        if (shape_env := self._shape_env) is None:
            return _Assumptions(None, ())
        added = [guard.expr.free_symbols for guard in shape_env.guards[self._guards_of_dynamo :]]
        floats = tuple(
            index
            for index, each in enumerate(self._floats)
            if expression_of(each).is_number or any(symbols & symbols_of(each) for symbols in added)
        )
        if not guarded or not self._integers:
            return _Assumptions(None, floats)
        integers = {expression_of(each) for each in self._integers if expression_of(each).is_symbol}
        checkable = integers.union(*(symbols_of(each) for each in self._numbers))
        if not all(symbols <= checkable for symbols in added):
            return None
        if not all(expression_of(each).free_symbols <= integers for each in self._integers):
            return None
        # A guard may name a symbol that another guard has since replaced.
        guards = [guard for guard in shape_env.guards if shape_env.replace(guard.expr).free_symbols <= integers]
        return _Assumptions(shape_env.produce_guards_expression(self._integers, guards=guards), floats)

    def _refused_nodes(self, compiled: CompiledGraph) -> list[int | None]:
        """A node of each refusal's source line, by which a program that has moved finds the line again."""
        by_trace = {node.meta.get("stack_trace"): index for index, node in enumerate(self._nodes)}
        by_line = {source_line(self._nodes[index]): index for index in by_trace.values()}
        return [by_line.get(refusal.source) for refusal in compiled.report.refused]

    def store(self, compiled: CompiledGraph, *, guarded: bool) -> None:
        if (assumptions := self._assumptions(guarded=guarded)) is None:
            return
        payload = pickle.dumps((assumptions, self._refused_nodes(compiled), compiled.to_bytes()))
        path = self._path_by_floats if assumptions.constant_floats else self._path
        folder, entry = path.parent, hashlib.sha256(payload).digest() + payload
        offer_artifact(path.name, entry)
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not _is_private(folder):
                return
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                file.write(entry)
            Path(file.name).replace(path)
            _trim(folder)
        except OSError as error:
            _warn_once(folder, error.strerror)


def _digest(key: Any) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()


def _find(path: Path) -> bytes | None:
    """An entry's payload, from our own folder or else from what `torch.compiler.load_cache_artifacts` has brought."""
    # torch makes its folders with the user's umask, which often lets the user's own group write.
    entry = _read(path, 0o022) or next(filter(None, (_read(each, 0o002) for each in loaded_artifacts(path.name))), None)
    if entry:
        offer_artifact(path.name, entry)
    return entry and entry[32:]


def _read(path: Path, forbidden_modes: int) -> bytes | None:
    try:
        if not path.exists() or not _is_private(path.parent, forbidden_modes):
            return None
        data = path.read_bytes()
        if os.access(path, os.W_OK):
            path.touch()
    except OSError as error:
        _warn_once(path.parent, error.strerror)
        return None
    checksum, payload = data[:32], data[32:]
    if hashlib.sha256(payload).digest() != checksum:
        logger.warning("The compile cache's entry %s is damaged; compiling again", path)
        return None
    return data


def _is_private(folder: Path, forbidden_modes: int = 0o022) -> bool:
    """Entries are pickles, so whoever can write them can run code here."""
    status = folder.stat()
    private = status.st_uid == os.geteuid() and not status.st_mode & forbidden_modes
    if not private:
        _warn_once(folder, "other users can write to it")
    return private


@functools.cache
def _warn_once(folder: Path, reason: str | None) -> None:
    logger.warning(
        "The compile cache in %s is not used: %s. Set the cache_dir option to a folder of your own, or to None.",
        folder,
        reason,
    )


def _trim(folder: Path) -> None:
    """Drop the least recently used entries beyond the bound."""
    entries = []
    for path in folder.iterdir():
        try:
            entries.append((path.stat(), path))
        except FileNotFoundError:
            continue  # another process has just replaced or dropped it
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)


@functools.cache
def own_sources() -> str:
    return digest_of_sources(Path(__file__).parents[1])


def _global_state(device_type: str) -> Any:
    devices = [each for each in ("cpu", device_type) if hasattr(torch, each)]
    autocast = [(torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in devices]
    modes = (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.are_deterministic_algorithms_enabled())
    return autocast, tracing_settings(), modes, torch.get_default_dtype(), torch.get_default_device()


def _size_ranges(module: GraphModule) -> Any:
    fake_mode = detect_fake_mode([node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")])
    return fake_mode and fake_mode.shape_env and sorted(map(str, fake_mode.shape_env.var_to_range.items()))


def _shared_storages(module: GraphModule) -> list[int]:
    """For each input tensor, the first that has its storage."""
    storages = [storage_id(each) for each in example(module.graph.find_nodes(op="placeholder")) if is_plain(each)]
    first: dict[int, int] = {}
    return [first.setdefault(storage, index) for index, storage in enumerate(storages)]


def _overloads(target: Any) -> list[OpOverload]:
    if isinstance(target, OpOverloadPacket):
        return [getattr(target, name) for name in target.overloads()]
    return [target] if isinstance(target, OpOverload) else []


def is_stable_graph(module: GraphModule) -> bool:
    nodes = module.graph.nodes
    # Under autocast or a transform, tracing runs the rule that a custom op's author has registered for it.
    if any(each.namespace not in ("aten", "ascend") for node in nodes for each in _overloads(node.target)) and (
        any_autocast_enabled() or not all(map(changes_no_setting, nodes))
    ):
        return False
    return all(map(_is_stable, nodes))


def _is_stable(node: Node) -> bool:
    """Whether the node's description decides all that tracing makes of it."""
    if node.op in ("get_attr", "call_module"):
        return False
    if node.op == "placeholder":
        value = node.meta.get("example_value")
        return is_plain(value) or isinstance(value, SymInt | int)
    operands: list[Any] = []
    map_aggregate((node.args, node.kwargs), operands.append)
    if not all(isinstance(each, _LITERALS) for each in operands):
        return False
    if overloads := _overloads(node.target):
        return all(each.namespace == "aten" or not is_traced_through(each) for each in overloads)
    return node.op != "call_function" or _is_library_function(node.target)


def _is_library_function(function: Any) -> bool:
    """A closure, a bound method or a wrapper may bear one of torch's names and run the user's code."""
    module = str(getattr(function, "__module__", ""))
    if isinstance(function, types.FunctionType):
        named = getattr(sys.modules.get(module), function.__name__, None) is function
        return named and function.__globals__["__name__"].split(".")[0] in _TRUSTED_MODULES
    return isinstance(function, types.BuiltinFunctionType | type) and module.split(".")[0] in _TRUSTED_MODULES


def _describe(node: Node) -> Any:
    """A node's operation and operands, and the dtype and geometry of its results. Not where its source lies."""
    target: Any = node.target
    name = [(str(schema(each)), each.tags, node.is_impure()) for each in _overloads(target)] or (
        target if isinstance(target, str) else (target.__module__, target.__qualname__, target.__name__)
    )
    values = list(map(_describe_value, tree_leaves(node.meta.get("example_value"))))
    return node.op, node.name, name, node.args, node.kwargs, values, has_static_address(node), is_weight(node)


def _describe_value(value: Any) -> Any:
    if isinstance(value, SymFloat) and expression_of(value).is_number:
        return hint_of(value)  # The expression's text is rounded.
    if not isinstance(value, Tensor):
        return str(value) if isinstance(value, (*_LITERALS, SymInt, SymFloat, torch.SymBool)) else type(value).__name__
    place = (value.stride(), value.storage_offset(), value.is_conj(), value.is_neg()) if is_plain(value) else None
    return value.dtype, value.device, value.layout, value.shape, value.requires_grad, place

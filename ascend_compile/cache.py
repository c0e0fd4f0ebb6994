"""The compile cache: lowered graphs on disk, by everything that decided them."""

import dataclasses
import functools
import hashlib
import logging
import os
import pickle
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import GraphModule, Node

from ascend_compile._torch import (
    OpOverload,
    OpOverloadPacket,
    detect_fake_mode,
    has_static_address,
    is_composite,
    is_weight,
    schema,
    tree_leaves,
)
from ascend_compile.lowered import Lowered
from ascend_compile.runtime.target import Target

logger = logging.getLogger(__name__)

MOST_BYTES = 256 << 20
_TRUSTED_MODULES = ("torch", "_operator", "operator", "math", "builtins", "ascend_compile")


class CompileCache:
    """The entry of one graph."""

    def __init__(self, path: Path, module: GraphModule) -> None:
        self._path = path
        values = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
        self._sizes = [value for value in values if isinstance(value, SymInt)]

    @classmethod
    def of(cls, module: GraphModule, target: Target) -> "CompileCache | None":
        """None if the cache is off, or if the graph calls code that may change without the graph changing."""
        options = target.options
        if options.cache_dir is None or options.verify or not all(map(_is_stable, module.graph.nodes)):
            return None
        key = (
            own_sources(),
            torch.__version__,
            dataclasses.replace(options, cache_dir=None, ge_dump_dir=None, strict=False),
            target.identity(),
            target.guarded,
            sorted(target.expected_ops),
            sorted(map(str, target.largest_sizes.items())),
            _global_state(target.device_type),
            _size_ranges(module),
            [_describe(node) for node in module.graph.nodes],
        )
        return cls(options.cache_dir / "graphs" / hashlib.sha256(repr(key).encode()).hexdigest(), module)

    def load(self) -> Lowered | None:
        try:
            if not self._path.exists() or not _is_private(self._path.parent):
                return None
            data = self._path.read_bytes()
            if os.access(self._path, os.W_OK):
                self._path.touch()
        except OSError as error:
            _warn_once(self._path.parent, error.strerror)
            return None
        checksum, payload = data[:32], data[32:]
        if hashlib.sha256(payload).digest() != checksum:
            logger.warning("The compile cache's entry %s is damaged; compiling again", self._path)
            return None
        guards, lowered = pickle.loads(payload)
        # Compiling may have assumed things of the sizes. They must hold now, and be checked on later calls.
        if guards:
            shape_env = self._sizes[0].node.shape_env
            if not shape_env.evaluate_guards_expression(guards, [size.node.hint for size in self._sizes]):
                return None
            shape_env.evaluate_guards_expression(guards, self._sizes)
        return Lowered.from_bytes(lowered)

    def store(self, lowered: Lowered, *, guarded: bool) -> None:
        guards = None
        if guarded and self._sizes:
            shape_env = self._sizes[0].node.shape_env
            guards = shape_env.produce_guards_expression(self._sizes, guards=shape_env.get_pruned_guards(self._sizes))
        payload = pickle.dumps((guards, lowered.to_bytes()))
        folder = self._path.parent
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not _is_private(folder):
                return
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                file.write(hashlib.sha256(payload).digest() + payload)
            Path(file.name).replace(self._path)
            _trim(folder)
        except OSError as error:
            _warn_once(folder, error.strerror)


def _is_private(folder: Path) -> bool:
    """Entries are pickles, so whoever can write them can run code here."""
    status = folder.stat()
    private = status.st_uid == os.geteuid() and not status.st_mode & 0o022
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
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _global_state(device_type: str) -> Any:
    devices = [each for each in ("cpu", device_type) if hasattr(torch, each)]
    autocast = [(torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in devices]
    attention = [getattr(torch.backends.cuda, f"{kind}_sdp_enabled")() for kind in ("flash", "math")]
    modes = (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.are_deterministic_algorithms_enabled())
    return autocast, attention, modes, torch.get_default_dtype(), torch.get_default_device()


def _size_ranges(module: GraphModule) -> Any:
    fake_mode = detect_fake_mode([node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")])
    return fake_mode and fake_mode.shape_env and sorted(map(str, fake_mode.shape_env.var_to_range.items()))


def _overloads(target: Any) -> list[OpOverload]:
    if isinstance(target, OpOverloadPacket):
        return [getattr(target, name) for name in target.overloads()]
    return [target] if isinstance(target, OpOverload) else []


def _is_stable(node: Node) -> bool:
    if node.op in ("get_attr", "call_module"):
        return False
    if node.op == "placeholder":
        return isinstance(node.meta.get("example_value"), Tensor | SymInt | int)
    if any(isinstance(each, Tensor) for each in tree_leaves((node.args, node.kwargs))):
        return False
    if overloads := _overloads(node.target):
        return all(each.namespace == "aten" or not is_composite(each) for each in overloads)
    package = str(getattr(node.target, "__module__", "")).split(".")[0]
    our_closure = package == __package__ and "<locals>" in getattr(node.target, "__qualname__", "")
    return node.op != "call_function" or (package in _TRUSTED_MODULES and not our_closure)


def _describe(node: Node) -> Any:
    """A node's operation and operands, and the dtype and geometry of its results."""
    values = [
        (each.dtype, each.device, each.layout, each.shape, each.requires_grad, _strides(each, node))
        if isinstance(each, Tensor)
        else str(each)
        for each in tree_leaves(node.meta.get("example_value"))
    ]
    target = node.target
    name = [str(schema(each)) for each in _overloads(target)] or (
        target if isinstance(target, str) else (target.__module__, getattr(target, "__qualname__", repr(target)))
    )
    return (
        node.op,
        node.name,
        name,
        node.args,
        node.kwargs,
        values,
        has_static_address(node),
        is_weight(node),
        node.meta.get("stack_trace"),
    )


def _strides(value: Tensor, node: Node) -> Any:
    if value.layout != torch.strided:
        return None
    return value.stride(), value.storage_offset(), value.is_conj(), value.is_neg()

"""What the registries of ops, rules and lowerings have in common, and the list of what extensions have added."""

import contextlib
import functools
import hashlib
import importlib
import importlib.metadata
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ascend_compile.errors import AscendCompileError

ENTRY_POINT_GROUP = "ascend_compile.extensions"
_CONSTANTS = (int, float, complex, str, bytes, type(None))


@dataclass(frozen=True)
class Extension:
    """An op, a rule or a lowering from outside this package."""

    kind: str
    name: str
    function: Callable[..., Any]
    declaration: str
    sources: str | None
    """A digest of its files as they were when it was defined. None if it has no file, as in a notebook."""


EXTENSIONS: list[Extension] = []


def import_modules_of(package: str) -> None:
    """A module registers what it defines when it is imported, so a new one needs no entry in a list."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")


@functools.cache
def load_extensions() -> None:
    for entry_point in sorted(importlib.metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda each: each.name):
        try:
            entry_point.load()
        except Exception as error:
            raise AscendCompileError(
                f"The extension {entry_point.name!r} ({entry_point.value}) failed to load: {error!r}. "
                "Repair it, or uninstall its package."
            ) from error


def is_built_in(function: Callable[..., Any]) -> bool:
    return str(function.__module__).partition(".")[0] == __package__


def redefines(new: Callable[..., Any], old: Callable[..., Any]) -> bool:
    """Whether a definition has been run again, as by a notebook or a reload. A loop or a factory reuses its code."""
    same_name = (new.__module__, new.__qualname__) == (old.__module__, old.__qualname__)
    return same_name and "<" not in new.__qualname__ and _code(new) is not _code(old)


def _code(function: Callable[..., Any]) -> Any:
    return getattr(function, "__code__", function)


def note_definition(kind: str, name: str, function: Callable[..., Any], *declaration: Any) -> None:
    """`declaration` is whatever its decorator was given that decides what a graph compiles to."""
    if not is_built_in(function):
        EXTENSIONS[:] = [each for each in EXTENSIONS if each.kind != kind or not redefines(function, each.function)]
        EXTENSIONS.append(Extension(kind, name, function, repr(declaration), _sources_of(function)))


def extensions_key() -> list[Any] | None:
    """For a cache's key. None if an extension could change unseen."""
    if any(each.sources is None for each in EXTENSIONS):
        return None
    return [(each.kind, each.name, each.declaration, each.sources, _constants_of(each.function)) for each in EXTENSIONS]


def _sources_of(function: Callable[..., Any]) -> str | None:
    """Its helpers may be anywhere in its package."""
    file = Path(getattr(_code(function), "co_filename", ""))
    if not file.is_file():
        return None
    package = sys.modules.get(str(function.__module__).partition(".")[0])
    return digest_of_sources(file, *map(Path, getattr(package, "__path__", ())))


def digest_of_sources(*files_and_folders: Path) -> str:
    files = [each for path in files_and_folders for each in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]
    return hashlib.sha256(b"".join(_digest_of_file(each, each.stat().st_mtime_ns) for each in files)).hexdigest()


@functools.cache
def _digest_of_file(path: Path, _modified: int) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def _constants_of(function: Callable[..., Any]) -> list[Any]:
    """The plain values that it reads from its closure and its module. They may come from a setting, not from a file."""
    module = getattr(function, "__globals__", {})
    values = [module[name] for name in getattr(_code(function), "co_names", ()) if name in module]
    for cell in getattr(function, "__closure__", None) or ():
        # A cell is empty until its variable is assigned.
        with contextlib.suppress(ValueError):
            values.append(cell.cell_contents)
    return [each for each in (*values, *(getattr(function, "__defaults__", None) or ())) if _is_constant(each)]


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, _CONSTANTS)

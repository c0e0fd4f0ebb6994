"""Read and replace the names of vLLM, vllm-ascend, torch and Triton strictly.

After an upstream rename, a read with a default would silently choose wrongly, and an assignment would patch nothing.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ascend_compile.errors import AscendCompileError


class ForeignNameError(AscendCompileError):
    """Another package is not as the version that we are tested with."""


def read(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise _missing(owner, name) from error


def _original(owner: Any, name: str) -> Any:
    """What a class only inherits does not count: after a rename, that would be a default that nothing calls."""
    if isinstance(owner, type) and name not in vars(owner):
        raise _missing(owner, name)
    return read(owner, name)


def replace(owner: Any, name: str, value: Any) -> None:
    _original(owner, name)
    setattr(owner, name, value)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function or a method by `wrapper`, which is given the original before its arguments."""
    original = _original(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def wrap_classmethod(owner: type, name: str, wrapper: Callable[..., Any], *, inherited: bool = False) -> None:
    """With `inherited`, a base class's method will do."""
    original = read(owner, name) if inherited else _original(owner, name)
    setattr(owner, name, classmethod(lambda _, *args: wrapper(original, *args)))


def add(owner: Any, name: str, value: Any) -> None:
    """Give it a name of ours, which must not hide one of its own."""
    if hasattr(owner, name):
        raise ForeignNameError(f"{_name_of(owner)} already has an attribute {name!r}, which ascend_compile would hide")
    setattr(owner, name, value)


def _missing(owner: Any, name: str) -> ForeignNameError:
    return ForeignNameError(
        f"{_name_of(owner)} has no attribute {name!r}, which ascend_compile relies on. "
        "Its README names the versions that it is tested with"
    )


def _name_of(owner: Any) -> str:
    return owner.__name__ if isinstance(owner, type | ModuleType) else type(owner).__name__

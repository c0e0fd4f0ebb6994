"""Read and replace the names of vLLM, vllm-ascend, torch and Triton strictly.

After an upstream rename, a read with a default would silently choose wrongly, and an assignment would patch nothing.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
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


def original(owner: Any, name: str) -> Any:
    """A method that a class only inherits does not count: after a rename, that would be a default that nothing calls.

    A class method does, as vLLM asks those of every platform.
    """
    found = read(owner, name)
    if isinstance(owner, type) and name not in vars(owner) and not inspect.ismethod(found):
        raise _missing(owner, name)
    return found


def replace(owner: Any, name: str, value: Any) -> None:
    original(owner, name)
    setattr(owner, name, value)


@contextlib.contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: read(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function or a method by `wrapper`, which is given the original before its arguments."""
    function = original(owner, name)

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    takes_no_object = isinstance(owner, type) and isinstance(
        inspect.getattr_static(owner, name), classmethod | staticmethod
    )
    setattr(owner, name, staticmethod(wrapped) if takes_no_object else wrapped)


def add(owner: Any, name: str, value: Any) -> None:
    """Give it a name of ours, which must not hide one of its own."""
    if hasattr(owner, name):
        raise ForeignNameError(f"{_name_of(owner)} already has an attribute {name!r}, which ascend_compile would hide")
    setattr(owner, name, value)


def _missing(owner: Any, name: str) -> ForeignNameError:
    return ForeignNameError(f"{_name_of(owner)} has no attribute {name!r}, which ascend_compile relies on")


def _name_of(owner: Any) -> str:
    return owner.__name__ if isinstance(owner, type | ModuleType) else type(owner).__name__

"""The kinds of row in the table of patches. Each can say how upstream differs from what it expects."""

import inspect
import pkgutil
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ascend_compile import foreign

_LAYOUT = re.compile(r"\w+_stride|\w*BLOCK(_SIZE)?|\w+_PO2")
"""A stand-in gets arrays, which know their strides, and works on them whole."""


@dataclass(frozen=True, eq=False)
class Patch:
    target: str
    """As in "module:Owner.name(parameters)". "(...)" stands for any, and is for torch's and Triton's names alone."""
    ours: Any = None
    """A value, or the name of one. A name that starts with a dot is in this package, and is imported when needed."""
    versions: str = ""
    """The releases of vLLM that need it, as pip writes them. By default all do."""

    @property
    def name(self) -> str:
        return self.target.partition("(")[0]

    @property
    def place(self) -> tuple[Any, str]:
        owner, _, attribute = re.split(r"([.:])(?=\w+$)", self.name)
        return pkgutil.resolve_name(owner), attribute

    @property
    def value(self) -> Any:
        is_named = isinstance(self.ours, str)
        return pkgutil.resolve_name(__package__ * (self.ours[0] == ".") + self.ours) if is_named else self.ours

    def misfits(self) -> Iterator[str]:
        original, _ = foreign.original(*self.place), self.value
        expected = self.target.partition("(")[2][:-1]
        if "(" in self.target and expected != "..." and (found := ", ".join(parameters(original))) != expected:
            yield f"it takes ({found}), and we expect ({expected})"

    def install(self) -> None:
        """A plain row only checks."""


class Replace(Patch):
    def install(self) -> None:
        foreign.replace(*self.place, self.value)


class Wrap(Patch):
    """Our function is given the original before its arguments."""

    def install(self) -> None:
        foreign.wrap(*self.place, self.value)


class Add(Patch):
    def misfits(self) -> Iterator[str]:
        if hasattr(*self.place):
            yield "it exists already, and ours would hide it"

    def install(self) -> None:
        foreign.add(*self.place, self.value)


@dataclass(frozen=True, eq=False)
class StandIn(Patch):
    """Our function names the parameters that it reads, in lower case and without "_ptr". The row names all others."""

    ignores: str = ""
    defers: str = ""
    """Where one of these is given, the original runs."""
    lacks: Mapping[str, Any] = field(default_factory=dict)
    """What our function gets for a parameter that these releases lack."""

    @property
    def theirs(self) -> dict[str, inspect.Parameter]:
        """By our name for each."""
        kernel = foreign.original(*self.place)
        while hasattr(kernel, "fn"):
            kernel = kernel.fn
        return {name.lower().removesuffix("_ptr"): each for name, each in inspect.signature(kernel).parameters.items()}

    def misfits(self) -> Iterator[str]:
        known = {*parameters(self.value), *self.ignores.split(), *self.defers.split()} - {"grid", *self.lacks}
        theirs = self.theirs
        if new := [
            each.name for name, each in theirs.items() if name not in known and not _LAYOUT.fullmatch(each.name)
        ]:
            yield f"it takes {', '.join(new)}, which we would drop"
        if gone := sorted(known - set(theirs)):
            yield f"it does not take {', '.join(gone)}"


@dataclass(frozen=True, eq=False)
class Subclass(Patch):
    """Each public method of our class overrides one of the target's, and takes its parameters or passes them on."""

    ignores: str = ""
    """The parameters that our methods take without naming them."""
    adds: str = ""
    """The methods that override nothing."""

    def misfits(self) -> Iterator[str]:
        base, ours = foreign.original(*self.place), self.value
        if inspect.isabstract(ours):
            yield f"it has abstract methods that we lack: {', '.join(sorted(ours.__abstractmethods__))}"
        for name in {name for each in ours.__mro__ if each.__module__.startswith(__package__) for name in vars(each)}:
            if not inspect.isroutine(method := getattr(ours, name, None)) or name in self.adds.split():
                continue
            if not hasattr(base, name):
                yield from [f"it has no method {name} to override"] * (name[0] != "_")
            elif not {"*args", "**kwargs"} <= set(taken := parameters(method)):
                theirs = [each for each in parameters(getattr(base, name)) if each[0] != "*" and each != "self"]
                needed = [each for each in theirs if each in taken or each not in self.ignores.split()]
                if needed != [each for each in taken if each in theirs]:
                    yield f"its {name} takes ({', '.join(theirs)}), and ours ({', '.join(taken)})"


def parameters(function: Any) -> list[str]:
    stars: dict[Any, str] = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return [stars.get(each.kind, "") + name for name, each in inspect.signature(function).parameters.items()]

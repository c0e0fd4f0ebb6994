"""A generated program, the calls that are made to it, and how it prints as a script."""

import dataclasses
import textwrap
from dataclasses import dataclass

import torch

IMPORTS = """\
import torch
import torch.nn.functional as F

from tests.programs import custom_ops
"""


@dataclass(frozen=True, repr=False)
class Input:
    """A tensor argument of one call. Those that name the same storage share memory."""

    storage: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    fill: str = "normal"
    limit: int = 0
    """The bound on the values of a tensor of indices."""
    role: str = "argument"
    """A "buffer" or a "parameter" is an attribute of the program's first argument, a module."""
    dynamic_dims: tuple[int, ...] = ()
    unbacked_dims: tuple[int, ...] = ()

    @property
    def end(self):
        """How many elements its storage needs."""
        if 0 in self.shape:
            return self.offset
        return self.offset + 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def __repr__(self):
        values = [(field, getattr(self, field.name)) for field in dataclasses.fields(self)]
        required = [repr(value) for field, value in values[:4]]
        optional = [f"{field.name}={value!r}" for field, value in values[4:] if value != field.default]
        return f"Input({', '.join(required + optional)})"


@dataclass(frozen=True, repr=False)
class Program:
    parameters: tuple[str, ...]
    lines: tuple[str, ...]
    results: tuple[str, ...]
    runs: tuple[tuple[dict, ...], ...]
    """The calls of each run. Runs share a compile cache and nothing else, as two processes would.

    A call maps each name to an `Input`, a number, or the name of another argument that it is identical to.
    """
    dynamic: bool | None = None
    near_misses: int = 0
    """How many times its formulas depart from what a rule matches."""
    change: str | None = None
    """How its weights are changed for one more call, after the first run."""
    is_refused: bool = False
    """Whether eager raises for the dtypes of its last formula."""

    @property
    def source(self):
        body = "\n".join([*self.lines, f"return [{', '.join(self.results)}]"])
        return f"def program({', '.join(('model', *self.parameters))}):\n{textwrap.indent(body, '    ')}\n"

    def function(self):
        namespace = new_namespace()
        exec(compile(self.source, "<program>", "exec"), namespace)
        return namespace["program"]

    def script(self):
        """Source that repeats the check when it is run from the repository's root."""
        calls = distinct_calls(self.runs)
        definitions = "".join(
            f"call{index} = {{\n" + "".join(f"    {name!r}: {value!r},\n" for name, value in call.items()) + "}\n"
            for index, call in enumerate(calls)
        )
        runs = ", ".join("[" + ", ".join(f"call{calls.index(call)}" for call in run) + "]" for run in self.runs)
        return (
            f"{IMPORTS}from tests.programs.oracle import check\nfrom tests.programs.program import Input\n\n\n"
            f"{self.source}\n\n{definitions}check(program, [{runs}], "
            f"dynamic={self.dynamic}, change={self.change!r})\n"
        )

    def _repr_pretty_(self, printer, cycle):
        """Hypothesis prints a failing example through this."""
        printer.text(f"\n{self.script()}")


def distinct_calls(runs):
    calls = [call for run in runs for call in run]
    return [call for index, call in enumerate(calls) if call not in calls[:index]]


def new_namespace():
    namespace = {"__name__": __name__}
    exec(IMPORTS, namespace)
    return namespace

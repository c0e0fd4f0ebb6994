"""Declare an op once: schema, reference, result shapes, samples and tolerance."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ascend_compile._torch import OpOverload

_LIBRARY = torch.library.Library("ascend", "DEF")
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_QUANTISED_TOLERANCE = 5e-2

# These parameters mean the same in every op that has them.
_INDICES = ("positions", "slots", "places", "block_table", "lengths", "query_starts", "experts", "adapters")

Samples = Callable[[torch.dtype], Iterator[tuple[Any, ...]]]

OPS: dict[Any, "Op"] = {}
"""Each op, by its functional overload and by its in-place one."""


class Op:
    """An operation that passes emit and targets lower.

    Passes work on functional graphs, so an op that writes caches has two overloads. `functional` returns
    updated copies of the caches after its own results. `in_place` is the reference's own form.
    """

    def __init__(
        self,
        reference: Callable[..., Any],
        fake: Callable[..., Any],
        samples: Samples,
        writes: tuple[str, ...],
        real_rows: Callable[..., Any],
        steps: Callable[..., Any] | None,
        int8: tuple[str, ...],
        shapes: Mapping[str, str],
    ) -> None:
        self.real_rows, self.steps, self.int8 = real_rows, steps, int8
        self.name = reference.__name__
        self.reference, self.fake, self.samples, self.writes, self.shapes = reference, fake, samples, writes, shapes
        declared = inspect.signature(reference).parameters
        self.parameters = list(declared)
        self.defaults = {name: each.default for name, each in declared.items() if each.default is not each.empty}
        self.written = [self.parameters.index(name) for name in writes]
        schema = torch.library.infer_schema(reference, mutates_args=writes)
        self.functional = self.in_place = _define(self.name + "_" * bool(writes), schema, reference, fake)
        self.result_count = schema.split(" -> ")[1].count("Tensor")
        if writes:
            arguments = torch.library.infer_schema(reference, mutates_args=()).split(" -> ")[0]
            returns = ", ".join(["Tensor"] * (self.result_count + len(writes)))
            self.functional = _define(
                self.name,
                f"{arguments} -> ({returns})",
                self._on_copies(reference, torch.clone),
                self._on_copies(fake, torch.empty_like),
            )
        OPS[self.functional] = OPS[self.in_place] = self

    def refusal(self, args: Sequence[Any]) -> str | None:
        """Why the op is not defined for these arguments, if it is not. A target may have limits of its own."""
        for name, value in zip(self.parameters, args, strict=False):
            if isinstance(value, Tensor) and (needed := self._other_dtype_needed(name, value.dtype)):
                return f"{name} is {value.dtype}, and {self.name} needs {needed}"
        return None

    def _other_dtype_needed(self, parameter: str, dtype: torch.dtype) -> str | None:
        if parameter in _INDICES:
            return None if dtype in (torch.int32, torch.int64) else "int32 or int64"
        if dtype.is_floating_point:
            return None
        if parameter == "mask":
            return None if dtype == torch.bool else "a float or bool"
        if parameter in self.int8:
            return None if dtype == torch.int8 else "a float or int8"
        return "a float"

    def _on_copies(self, function: Callable[..., Any], copy: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
        def functional(*args: Any) -> tuple[Tensor, ...]:
            copied = [copy(arg) if index in self.written else arg for index, arg in enumerate(args)]
            return (*results_of(function(*copied)), *(copied[index] for index in self.written))

        return functional

    def __repr__(self) -> str:
        return f"ascend.{self.name}"


def results_of(returned: Tensor | tuple[Tensor, ...] | None) -> tuple[Tensor, ...]:
    if returned is None:
        return ()
    return (returned,) if isinstance(returned, Tensor) else tuple(returned)


def _define(name: str, schema: str, implementation: Callable[..., Any], fake: Callable[..., Any]) -> OpOverload:
    _LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ascend::{name}", fake, lib=_LIBRARY)
    overload: OpOverload = getattr(torch.ops.ascend, name).default
    return overload


def op(
    *,
    fake: Callable[..., Any],
    samples: Samples,
    writes: tuple[str, ...] = (),
    real_rows: Callable[..., Any] = lambda *_: ...,
    steps: Callable[..., Any] | None = None,
    int8: tuple[str, ...] = (),
    **shapes: str,
) -> Callable[[Callable[..., Any]], Op]:
    """Make an op of its reference.

    `real_rows` gives the index of the results' rows that are not padding. `shapes` names each tensor's
    dimensions, for targets to state their limits in. `steps(run, *args)` spells a fusion as calls of
    `run(op, *args)`, for a target that has no kernel for the whole. Tensors are floats, except for indices, a bool
    mask, and the parameters that `int8` names, which may be quantised.
    """
    return lambda reference: Op(reference, fake, samples, writes, real_rows, steps, int8, shapes)


def run_reference(step: Op, *args: Any) -> Any:
    return step.reference(*args)


def run_fake(step: Op, *args: Any) -> Any:
    return step.fake(*args)


def like_input(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def wide(x: Tensor) -> Tensor:
    """References compute in float32 or better, and round once."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


@dataclass(frozen=True)
class Call:
    """An op with its arguments, whose tensors may be fake."""

    op: Op
    args: tuple[Any, ...]

    def __getitem__(self, parameter: str) -> Any:
        index = self.op.parameters.index(parameter)
        return self.args[index] if index < len(self.args) else self.op.defaults[parameter]

    @property
    def dtype(self) -> torch.dtype:
        """That of the floats it takes, or of those it makes from integers."""
        dtype: torch.dtype = self["dtype"] if "dtype" in self.op.parameters else self.args[0].dtype
        return dtype

    @property
    def tolerance(self) -> float:
        """The error that a lowering may have, relative to the reference's largest value."""
        # An op that takes floats and int8 weights quantises inside, where a rounding can move a value by a whole step.
        dtypes = [each.dtype for each in self.args if isinstance(each, Tensor)]
        return _QUANTISED_TOLERANCE if torch.int8 in dtypes[1:] and dtypes[0] != torch.int8 else TOLERANCE[self.dtype]

    def sizes(self) -> dict[str, Any]:
        """The value of each named dimension and integer argument. `rows` stands for a leading `...`."""
        sizes: dict[str, Any] = {}
        for name in self.op.parameters:
            value = self[name]
            if isinstance(value, int | float):
                sizes[name] = value
            elif value is not None and name in self.op.shapes:
                labels = self.op.shapes[name].split()
                shape = list(value.shape)
                if labels[0] == "...":
                    leading = len(shape) - len(labels) + 1
                    labels, shape = ["rows", *labels[1:]], [math.prod(shape[:leading]), *shape[leading:]]
                for label, size in zip(labels, shape, strict=True):
                    sizes.setdefault(label, size)
        return sizes

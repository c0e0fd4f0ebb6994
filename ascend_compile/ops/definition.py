"""Declare an op once: its reference, and all that passes, targets and the report need to know of it."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, overload

import torch
from torch import Tensor
from torch.fx import Node

from ascend_compile._torch.tensors import tree_leaves
from ascend_compile.ops.cost import COSTS, Cost
from ascend_compile.ops.library import BODIES, as_returned, define, results_of, with_new_results
from ascend_compile.ops.operands import FLOAT, DtypeKind, by_name
from ascend_compile.registration import is_built_in, note_definition, redefines
from ascend_compile.rewrite.emit import Refused
from ascend_compile.rewrite.nodes import arguments, fake
from ascend_compile.rewrite.pattern import DeclaredOp

TOLERANCE = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

Samples = Callable[[torch.dtype], Iterable[tuple[Any, ...]]]

OPS: dict[Any, "Op"] = {}
"""Each op, by its functional overload and by its in-place one."""


class Op(DeclaredOp):
    """An operation that rules emit and targets lower. `op` explains the arguments.

    Passes work on functional graphs, so an op that writes caches has two overloads. `functional` returns
    updated copies of the caches after its own results. `in_place` is the reference's own form.
    """

    def __init__(
        self,
        reference: Callable[..., Any],
        *,
        fake: Callable[..., Any] | None = None,
        samples: Samples = lambda _: (),
        writes: tuple[str, ...] = (),
        decomposition: Callable[..., Any] | None = None,
        dtypes: Mapping[str, DtypeKind] | None = None,
        keeps_layout_of: str | None = None,
        cost: Cost | None = None,
        tolerance: float | Callable[["Call"], float | None] | None = None,
        real_rows: Callable[..., Any] | None = None,
        **shapes: str,
    ) -> None:
        self.name, self.reference, self.is_built_in = reference.__name__, reference, is_built_in(reference)
        self._signature = inspect.signature(reference)
        self.parameters = list(self._signature.parameters)
        self.defaults = {
            name: each.default for name, each in self._signature.parameters.items() if each.default is not each.empty
        }
        self.samples, self.writes, self.dtypes, self.shapes = samples, writes, dtypes or {}, shapes
        self.keeps_layout_of, self.tolerance = keeps_layout_of, tolerance
        self._check_declaration()
        self.dimensions = {"rows" if label == "..." else label for each in shapes.values() for label in each.split()}
        self.written = [self.parameters.index(name) for name in writes]
        self.schema = torch.library.infer_schema(reference, mutates_args=writes)
        returns = self.schema.split(" -> ")[1]
        if not self.is_built_in and not set(returns.strip("()").split(", ")) <= {"Tensor", ""}:
            raise TypeError(f"{self.name} returns {returns}, and an op returns a tensor, a tuple of tensors or None.")
        self.result_count = returns.count("Tensor")

        self._own_fake = fake and self.by_name(fake)
        self.fake = self._own_fake or self._fake_by_reference
        self.kernel = reference if self.is_built_in else with_new_results(reference, self._own_fake)
        self.real_rows = real_rows and self.by_name(real_rows)
        self.decomposition = decomposition and self.by_name(decomposition, leading=1)
        self._define_overloads()
        self.is_replaced = False
        for earlier in all_ops():
            earlier.is_replaced = redefines(reference, earlier.reference)
        OPS[self.functional] = OPS[self.in_place] = self
        COSTS[self.functional] = COSTS[self.in_place] = cost or Cost()
        if not self.is_built_in:
            BODIES[self.in_place] = self.kernel
        note_definition("op", self.name, reference, str(self.in_place), self.schema, shapes)

    def _check_declaration(self) -> None:
        named = (*self.shapes, *self.dtypes, *self.writes, *filter(None, [self.keeps_layout_of]))
        if unknown := [name for name in named if name not in self.parameters]:
            raise TypeError(f"{self.name} has no parameter {unknown[0]!r}. It has: {', '.join(self.parameters)}.")
        for name, each in self._signature.parameters.items():
            if each.kind is not each.POSITIONAL_OR_KEYWORD:
                raise TypeError(
                    f"{self.name}'s parameter {name!r} is {each.kind.description}, which an op's cannot be."
                )

    def _define_overloads(self) -> None:
        in_place_name = self.name + "_" * bool(self.writes)
        self.functional = self.in_place = define(self.reference, in_place_name, self.schema, self.kernel, self.fake)
        if self.writes:
            arguments = torch.library.infer_schema(self.reference, mutates_args=()).split(" -> ")[0]
            # Passes pick each result out by its index, so a lone one comes in a list.
            count = self.result_count + len(self.writes)
            returns = ", ".join(["Tensor"] * count) if count > 1 else "Tensor[]"
            kernel, fake = self._on_copies(self.kernel, torch.clone), self._on_copies(self.fake, torch.empty_like)
            self.functional = define(self.reference, self.name, f"{arguments} -> ({returns})", kernel, fake)

    def operator_for(self, lowering: Callable[..., Any]) -> Any:
        """An extension's lowering as an operator, so that a graph can hold it without tracing into its kernels."""
        kernel = with_new_results(self.by_name(lowering), self._own_fake)

        def with_defaults(*args: Any) -> Any:
            return kernel(*self.bind(*args))

        operator = define(lowering, lowering.__name__, self.schema, with_defaults, self.fake)
        BODIES[operator], COSTS[operator] = with_defaults, COSTS[self.in_place]
        return operator

    def _on_copies(self, function: Callable[..., Any], copy: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
        def functional(*args: Any) -> tuple[Tensor, ...]:
            copied = [copy(arg) if index in self.written else arg for index, arg in enumerate(args)]
            return (*results_of(function(*copied)), *(copied[index] for index in self.written))

        return functional

    def _fake_by_reference(self, *args: Any) -> Any:
        try:
            return self.kernel(*args)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise Refused(
                f"the reference of {self.name} fails on fake tensors ({cause}). If it reads values, give the op a fake"
            ) from error

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A model may call an op itself. In eager PyTorch that runs the reference."""
        if not (self.writes and torch.compiler.is_compiling()):
            return self.in_place(*args, **kwargs)
        results, given = self.functional(*args, **kwargs), dict(zip(self.parameters, args, strict=False)) | kwargs
        for name, updated in zip(self.writes, results[self.result_count :], strict=True):
            given[name].copy_(updated)
        return as_returned(results[: self.result_count])

    def bind(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Every operand in order, defaults included."""
        if len(args) == len(self.parameters) and not kwargs:
            return args
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}({', '.join(self.parameters)}): {error}") from None
        bound.apply_defaults()
        return bound.args

    def by_name(self, function: Callable[..., Any], leading: int = 0) -> Callable[..., Any]:
        return by_name(function, self.name, self.parameters, self.defaults, leading)

    def refusal(self, args: Iterable[Any]) -> str | None:
        """Why the op is not defined for these operands, if it is not. A target may have limits of its own."""
        for name, value in zip(self.parameters, args, strict=False):
            if not isinstance(value, Tensor):
                continue
            kind = self.dtypes.get(name, FLOAT if self.is_built_in else None)
            if kind and not kind.includes(value.dtype):
                return f"{name} is {value.dtype}, and {self.name} needs {kind.description}"
            labels = self.shapes.get(name, "...").split()
            if value.dim() < len(labels) - 1 if labels[:1] == ["..."] else value.dim() != len(labels):
                return f"{name} has {value.dim()} dimensions, and {self.name} needs [{', '.join(labels)}]"
        return None

    def ignores_layout(self, parameter: str) -> bool:
        """Whether the results, their strides included, are the same whatever this operand's strides are."""
        # An extension's reference may take a view that only the program's own strides allow.
        return self.is_built_in and parameter != self.keeps_layout_of and parameter not in self.writes

    def __repr__(self) -> str:
        return f"ascend.{self.name}" if self.is_built_in else f"{self.reference.__module__}.{self.name}"


@overload
def op(reference: Callable[..., Any], /, **declaration: Any) -> Op: ...
@overload
def op(**declaration: Any) -> Callable[[Callable[..., Any]], Op]: ...
def op(reference: Callable[..., Any] | None = None, /, **declaration: Any) -> Any:
    """Make an op of its reference, an annotated function in plain PyTorch. Every keyword is optional.

    Functions that are given here take the operands that they name.

    - `x="... D"` names the dimensions of the tensor `x`, for lowerings to state their limits in.
    - `fake` makes empty results. By default the reference runs on fake tensors, and results are contiguous.
    - `samples(dtype)` yields tuples of operands, on which `ascend-compile doctor` checks each lowering.
    - `writes` names the operands that are written in place.
    - `decomposition(run, ...)` spells the op as calls of `run(other_op, ...)`, for a target with no lowering of it.
    - `dtypes` gives each operand's kind of dtype. A built-in op's other tensors are floats.
    - `keeps_layout_of` names the operand whose order of dimensions in memory the result keeps.
    - `cost` says what the report counts, and `tolerance` how far a lowering may be from the reference.
    - `real_rows` gives the index of the results' rows that are not padding.
    """
    return functools.partial(Op, **declaration) if reference is None else Op(reference, **declaration)


def all_ops() -> list[Op]:
    return [each for each in dict.fromkeys(OPS.values()) if not each.is_replaced]


def run_reference(part: Op, *args: Any, **kwargs: Any) -> Any:
    """A decomposition's `run`, which makes a reference of it."""
    return part.reference(*args, **kwargs)


def like_input(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def wide(x: Tensor) -> Tensor:
    """References compute in float32 or better, and round once."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


@dataclass(frozen=True)
class Call:
    """An op with its operands, whose tensors may be fake."""

    op: Op
    args: tuple[Any, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "args", self.op.bind(*self.args))

    @classmethod
    def of(cls, node: Node) -> "Call | None":
        """With fake operands. None unless the node calls one of our ops."""
        return cls(OPS[node.target], tuple(fake(arguments(node)))) if node.target in OPS else None

    def __getitem__(self, parameter: str) -> Any:
        return self.args[self.op.parameters.index(parameter)]

    @property
    def dtype(self) -> torch.dtype:
        """That of its first tensor, or of the floats that it makes from integers."""
        if "dtype" in self.op.parameters and isinstance(self["dtype"], torch.dtype):
            return self["dtype"]
        return next((each.dtype for each in tree_leaves(self.args) if isinstance(each, Tensor)), torch.float32)

    @property
    def tolerance(self) -> float:
        """The error that a lowering may have, relative to the reference's largest value."""
        own = self.op.tolerance(self) if callable(self.op.tolerance) else self.op.tolerance
        return TOLERANCE.get(self.dtype, TOLERANCE[torch.float32]) if own is None else own

    def sizes(self) -> dict[str, Any]:
        """The value of each named dimension and each number. `rows` stands for a leading `...`."""
        sizes: dict[str, Any] = {}
        for name, value in zip(self.op.parameters, self.args, strict=True):
            if isinstance(value, int | float | torch.SymInt):
                sizes[name] = value
            elif value is not None and name in self.op.shapes:
                labels, shape = self.op.shapes[name].split(), list(value.shape)
                if labels[:1] == ["..."]:
                    leading = len(shape) - len(labels) + 1
                    labels, shape = ["rows", *labels[1:]], [math.prod(shape[:leading]), *shape[leading:]]
                for label, size in zip(labels, shape, strict=True):
                    sizes.setdefault(label, size)
        return sizes

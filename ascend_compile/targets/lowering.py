"""The registry of lowerings: each is a way for one target to run an op, with the limits within which it may."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from sympy.logic.boolalg import Boolean
from torch import Tensor

from ascend_compile.ops import Call, Op, all_ops
from ascend_compile.options import CHIPS, GRAPH_MODES, require_choice, suggestion
from ascend_compile.registration import is_built_in, note_definition, redefines
from ascend_compile.targets.limits import FLOATS, Largest, Need, reason_outside
from ascend_compile.targets.packages import Package
from ascend_compile.targets.served import ServedModel

Function = TypeVar("Function", bound=Callable[..., Any])
Trial = Callable[[Op, ServedModel], Iterable[tuple[Any, ...]]]
"""Gives the operands to try a lowering with for this model, and none if the model cannot take it."""


@dataclass(frozen=True, eq=False)
class Lowering:
    """`lowering` explains the fields."""

    op: Op
    name: str
    run: Callable[..., Any]
    """Takes all of the op's operands, in order."""
    function: Callable[..., Any] | None = None
    """As its author wrote it. None for a route that the target has put together."""
    target: str = "npu"
    priority: int = 0
    limits: Sequence[Boolean] = ()
    dtypes: Sequence[torch.dtype] | None = None
    needs: Sequence[Need] = ()
    chips: Sequence[str] = CHIPS
    modes: Sequence[str] = GRAPH_MODES
    package: Package | None = None
    option: str | None = None
    """The option that must be on, for a lowering that is safe only where the user says so."""
    capturable: bool | None = None
    source: str = ""
    note: str = ""
    last_resort: bool = False
    for_longest_query: Callable[["Lowering", int], "Lowering"] | None = None
    """Gives a better form of this lowering for steps in which no request has more query tokens than that."""
    trial: Trial | None = None
    """By default the op's samples, or for an attention route decode steps of the model's own layers."""
    is_decomposition: bool = False

    @property
    def is_built_in(self) -> bool:
        return self.function is None or is_built_in(self.function)

    def refusal(self, call: Call, largest: Largest) -> str | None:
        """Why this lowering cannot serve the call, if it cannot."""
        if self.dtypes is not None and call.dtype not in self.dtypes:
            return f"{self.name} takes {_dtype_names(self.dtypes)}, not {_dtype_names([call.dtype])}"
        if any(isinstance(each, Tensor) and each.layout != torch.strided for each in call.args):
            return f"{self.name} takes dense tensors"
        reason = next(filter(None, (need(call) for need in self.needs)), None)
        reason = reason or (reason_outside(self.limits, call.sizes(), largest) if self.limits else None)
        return reason and f"{self.name} {reason}"


def _dtype_names(dtypes: Sequence[torch.dtype]) -> str:
    return " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


LOWERINGS: list[Lowering] = []


def lowering(op: Op | str, *, target: str = "npu", **fields: Any) -> Callable[[Function], Function]:
    """Register a function that computes `op` on `target`, "npu" or "cpu". It takes the operands that it names.

    Of the lowerings that can serve a call, the one with the highest `priority` does. Of equals an extension's goes
    before ours, and then the one that was defined first. Every keyword is optional.

    - `limits` are sympy conditions on the op's named dimensions and its numbers, made with `size_symbols`.
    - `dtypes`, `chips` and `modes` list the dtypes, the chips and the graph modes that it serves.
    - `needs` are conditions that are not about sizes, made with `need`.
    - `capturable` says whether an ACL graph may hold it: it only launches kernels on the current stream, and reads
      no tensor's values on the host. If that is not said, it holds where the function calls only ATen and torch_npu.
    - `source` says on whose word the limits hold, and `note` what the report says where it is taken.
    - A `last_resort` is right but slow, so vllm-ascend's own attention is preferred to it.
    """
    op = op_named(op) if isinstance(op, str) else op
    if not isinstance(op, Op):
        raise TypeError(f"A lowering needs an op, as in @lowering(my_op), where @op has made my_op. It got {op!r}.")
    _check_declaration(op, target, fields)

    def register(function: Function) -> Function:
        defaults: dict[str, Any] = {"dtypes": FLOATS} if is_built_in(function) else {}
        run = op.by_name(function) if is_built_in(function) else op.operator_for(function)
        made = Lowering(op, function.__name__, run, function, target, **defaults | fields)
        LOWERINGS[:] = [*(each for each in LOWERINGS if not _replaces(made, each)), made]
        declaration = {name: value for name, value in fields.items() if name != "needs"}
        note_definition("lowering", made.name, function, op.name, str(run), target, declaration)
        return function

    return register


def _replaces(new: Lowering, old: Lowering) -> bool:
    same_place = (new.op.name, new.target) == (old.op.name, old.target)
    return same_place and bool(new.function and old.function and redefines(new.function, old.function))


def op_named(name: str) -> Op:
    by_name = {each.name: each for each in all_ops()}
    return by_name[require_choice("op", name, by_name)]


def _check_declaration(op: Op, target: str, fields: dict[str, Any]) -> None:
    require_choice("target", target, ("npu", "cpu"))
    for name, kind, choices in (("chips", "chip", CHIPS), ("modes", "graph mode", GRAPH_MODES)):
        if isinstance(given := fields.get(name, ()), str):
            raise TypeError(f"A lowering's {name} are a list, as in {name}=[{given!r}].")
        for each in given:
            require_choice(kind, each, choices)
    known = sorted({*op.dimensions, *op.parameters})
    for limit in fields.get("limits", ()):
        if not isinstance(limit, Boolean):
            raise TypeError(f"A limit is a sympy condition, such as D <= 4096 or Eq(D % 16, 0), not {limit!r}.")
        if unknown := sorted({each.name for each in limit.free_symbols} - set(known)):
            raise TypeError(
                f"A limit uses {unknown[0]!r}, which is no dimension or operand of {op.name}."
                f"{suggestion(unknown[0], known)} Name dimensions where the op is defined, as in @op(x='... D')."
            )


def lowerings_of(op: Op, target: str) -> list[Lowering]:
    """Best first."""
    found = [each for each in LOWERINGS if each.op is op and each.target == target]
    return sorted(found, key=lambda each: (-each.priority, each.is_built_in))

"""Check the types of a Triton operation once for each signature, and from then on run only its arithmetic.

The interpreter works out casts and broadcasts anew at every call, which takes longer than the arithmetic.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime.interpreter import interpreter_builder, interpreter_semantic

from ascend_compile import foreign

_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift"]
_OTHER_OPERATORS = ["lt", "le", "gt", "ge", "eq", "ne", "neg", "invert", "getitem"]
# What these do follows from their operands' types and their constants alone.
PLANNED = {
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")),
    *(f"__{name}__" for name in _OTHER_OPERATORS),
    *("to", "cast", "where", "maximum", "minimum", "exp", "exp2", "rsqrt", "abs", "dot", "load", "store"),
    *("arange", "full", "reshape", "broadcast_to", "permute", "trans"),
}
# A loop's counter is a constant to each operation that reads it.
_MOST_PLANS = 4096


class _Slot(int):
    """Stands for the data of a tensor while a plan is made: its place among the values of a run."""

    @property
    def data(self) -> Any:
        raise _NeedsDataError


class _NeedsDataError(Exception):
    """This call does not follow from types and constants, so it has no plan."""


class _Plan:
    """Takes the place of the interpreter's builder, and notes each call that depends on an operand's data."""

    def __init__(self, operation: Callable[..., Any], arguments: tuple[Any, ...], names: tuple[str, ...]) -> None:
        self._values: list[Any] = []
        self._steps: list[tuple[Callable[..., Any], Callable[[list[Any]], Any], _Slot]] = []
        slots = [tl.tensor(self._new_slot(), each.type) if isinstance(each, tl.tensor) else each for each in arguments]
        self._operands = len(self._values)
        with foreign.replaced(interpreter_semantic, builder=self):
            self._result = _call(operation, tuple(slots), names)

    def __getattr__(self, name: str) -> Any:
        found = getattr(interpreter_builder, name)
        return functools.partial(self._note, found) if callable(found) else found

    def _new_slot(self, value: Any = None) -> _Slot:
        self._values.append(value)
        return _Slot(len(self._values) - 1)

    def _note(self, step: Callable[..., Any], *arguments: Any) -> Any:
        if not any(isinstance(each, _Slot) for each in arguments):
            return step(*arguments)
        slots = [each if isinstance(each, _Slot) else self._new_slot(each) for each in arguments]
        pick = operator.itemgetter(*slots) if len(slots) > 1 else operator.itemgetter(slice(slots[0], slots[0] + 1))
        self._steps.append((step, pick, result := self._new_slot()))
        return result

    def run(self, handles: list[Any]) -> Any:
        values = handles + self._values[self._operands :]
        for step, pick, slot in self._steps:
            values[slot] = step(*pick(values))
        if not isinstance(like := self._result, tl.tensor):
            return like
        result = object.__new__(tl.tensor)
        vars(result).update(vars(like), handle=values[like.handle] if isinstance(like.handle, _Slot) else like.handle)
        return result


def _call(operation: Callable[..., Any], arguments: tuple[Any, ...], names: tuple[str, ...]) -> Any:
    first = len(arguments) - len(names)
    keywords = dict(zip(names, arguments[first:], strict=True))
    return operation(*arguments[:first], **keywords, _semantic=interpreter_semantic)


def _constant(value: Any) -> Any:
    """As text, 1 differs from 1.0 and True, and 0.0 from -0.0."""
    if value is None or isinstance(value, (int, float, str, slice, tl.dtype, tl.PropagateNan)):
        return repr(value)
    if isinstance(value, tl.constexpr):
        return _constant(value.value)
    if isinstance(value, (tuple, list, tl.tuple)):
        return tuple(map(_constant, value))
    raise _NeedsDataError


def planned(operation: Callable[..., Any]) -> Callable[..., Any]:
    plans: dict[tuple[Any, ...], _Plan] = {}

    def run(*arguments: Any, _semantic: Any = None, **keywords: Any) -> Any:
        names, arguments = tuple(keywords), (*arguments, *keywords.values())
        if interpreter_semantic.builder is not interpreter_builder:
            # Another operation's plan is being made, and this one is a part of it.
            return _call(operation, arguments, names)
        try:
            signature = (names, *[each.type.name if type(each) is tl.tensor else _constant(each) for each in arguments])
            if (plan := plans.get(signature)) is None:
                if len(plans) == _MOST_PLANS:
                    plans.clear()
                plan = plans[signature] = _Plan(operation, arguments, names)
        except _NeedsDataError:
            return _call(operation, arguments, names)
        return plan.run([each.handle for each in arguments if type(each) is tl.tensor])

    return run

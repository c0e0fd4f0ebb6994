"""An op's operands: which dtypes each may have, and how a function takes them by name."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import torch


@dataclass(frozen=True)
class DtypeKind:
    description: str
    floats: bool
    others: tuple[torch.dtype, ...] = ()

    def includes(self, dtype: torch.dtype) -> bool:
        return dtype in self.others or (self.floats and dtype.is_floating_point)


FLOAT = DtypeKind("a float", True)
INDEX = DtypeKind("int32 or int64", False, (torch.int32, torch.int64))
MASK = DtypeKind("a float or bool", True, (torch.bool,))
FLOAT_OR_INT8 = DtypeKind("a float or int8", True, (torch.int8,))


def by_name(
    function: Callable[..., Any], op_name: str, parameters: Sequence[str], defaults: Mapping[str, Any], leading: int = 0
) -> Callable[..., Any]:
    """Adapt a function that names the operands it needs, after `leading` other arguments, to take all in order.

    One that has `**operands` gets all by name. One that takes all in order may call them what it likes.
    """
    declared = list(inspect.signature(function).parameters.values())[leading:]
    kinds = {each.kind for each in declared}
    names = [
        each.name
        for each in declared
        if each.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        and (each.name in parameters or each.default is each.empty)
    ]
    unknown = [name for name in names if name not in parameters]
    in_order = names == list(parameters) or (unknown and len(names) == len(parameters))
    if Parameter.VAR_POSITIONAL in kinds or in_order:
        return function
    if unknown:
        raise TypeError(
            f"{function.__name__} has a parameter {unknown[0]!r}, which is no operand of {op_name}. "
            f"Its operands are: {', '.join(parameters)}."
        )
    wanted = parameters if Parameter.VAR_KEYWORD in kinds else names
    positions = {name: leading + parameters.index(name) for name in wanted}
    return functools.update_wrapper(functools.partial(_call_by_name, function, leading, positions, defaults), function)


def _call_by_name(
    function: Callable[..., Any], leading: int, positions: Mapping[str, int], defaults: Mapping[str, Any], *args: Any
) -> Any:
    # The dispatcher leaves out trailing arguments that have their default values.
    operands = {name: args[at] if at < len(args) else defaults[name] for name, at in positions.items()}
    return function(*args[:leading], **operands)

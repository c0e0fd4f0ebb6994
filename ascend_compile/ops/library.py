"""Define torch operators for ops, and for the lowerings that extensions add."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ascend_compile._torch.operators import OpOverload
from ascend_compile._torch.tensors import storage_id, tree_leaves
from ascend_compile.errors import AscendCompileError
from ascend_compile.registration import is_built_in
from ascend_compile.rewrite.sizes import same_layout

_LIBRARIES = {name: torch.library.Library(name, "DEF") for name in ("ascend", "ascend_extension")}
_defined: set[str] = set()

BODIES: dict[OpOverload, Callable[..., Any]] = {}
"""For an operator that only wraps a function, that function. Tracing it shows what a call really launches."""


def define(
    author: Callable[..., Any], name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]
) -> OpOverload:
    """`author` is the function that the operator is made for. An extension's operators are named after its module."""
    namespace = "ascend" if is_built_in(author) else "ascend_extension"
    if not is_built_in(author):
        stem = re.sub(r"\W", "_", f"{str(author.__module__).strip('_')}_{name}", flags=re.ASCII)
        # torch cannot define a name twice, and a definition may be run again.
        candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        _defined.add(name := next(each for each in candidates if each not in _defined))
    library = _LIBRARIES[namespace]
    library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{namespace}::{name}", fake, lib=library)
    overload: OpOverload = getattr(getattr(torch.ops, namespace), name).default
    return overload


def is_extension(operator: object) -> bool:
    return isinstance(operator, OpOverload) and operator.namespace == "ascend_extension"


def results_of(returned: Tensor | Sequence[Tensor] | None) -> tuple[Tensor, ...]:
    if returned is None:
        return ()
    return (returned,) if isinstance(returned, Tensor) else tuple(returned)


def as_returned(results: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...] | None:
    return results[0] if len(results) == 1 else tuple(results) or None


def with_new_results(function: Callable[..., Any], fake: Callable[..., Any] | None) -> Callable[..., Any]:
    """Passes rely on an op's results being new tensors with its fake's strides. An extension need not ensure that.

    Without a fake, results are contiguous.
    """

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        results = list(results_of(function(*args)))
        promised = results_of(fake(*args)) if fake else None
        if promised is not None and _kinds(results) != _kinds(promised):
            raise AscendCompileError(
                f"{function.__name__} gave {_kinds(results)}, and its op gives {_kinds(promised)}."
            )
        taken = {storage_id(each) for each in tree_leaves(args) if isinstance(each, Tensor)}
        for index, result in enumerate(results):
            fits = same_layout(result, promised[index]) if promised else result.is_contiguous()
            if not fits or storage_id(result) in taken or result.storage_offset() != 0:
                results[index] = (promised[index] if promised else result.new_empty(result.shape)).copy_(result)
            taken.add(storage_id(results[index]))
        return as_returned(results)

    return run


def _kinds(results: Sequence[Tensor]) -> list[tuple[torch.dtype, list[int]]]:
    return [(each.dtype, list(each.shape)) for each in results]

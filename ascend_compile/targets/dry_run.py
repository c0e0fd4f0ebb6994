"""Find what a function launches by running it on fake tensors, which have shapes and no values."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor
from torch.fx.node import map_aggregate

from ascend_compile._torch.aot import apart_from_tracing
from ascend_compile._torch.distributed import collectives
from ascend_compile._torch.operators import (
    OpOverload,
    PrivateAten,
    TorchDispatchMode,
    outside_dispatch_modes,
    schema,
)
from ascend_compile._torch.symbolic import expression_of, hint_of
from ascend_compile._torch.tensors import (
    compute_required_storage_length,
    strict_fake_mode,
    tree_leaves,
    without_logging_fake_errors,
)
from ascend_compile.ops.library import BODIES
from ascend_compile.rewrite.nodes import ALLOCATIONS

_NO_LAUNCH = {*ALLOCATIONS, PrivateAten.unsafe_view, collectives.wait_tensor, torch.ops.aten.lift_fresh}
# On a card each of these is two launches: a copy, and a write to it.
_COPYING_WRITES = (torch.ops.aten.masked_fill, torch.ops.aten.slice_scatter, torch.ops.aten.select_scatter)


@dataclass(frozen=True)
class Launch:
    operator: OpOverload | None
    """None for one of the CPU target's native kernels."""
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] | None = None
    result: Any = None


launches_of_dry_run: ContextVar[list[Launch] | None] = ContextVar("launches_of_dry_run", default=None)
"""While it is set, a native kernel adds itself here and does not run."""


def is_launch(operator: OpOverload, result: Any) -> bool:
    if operator.is_view or operator.overloadpacket in _NO_LAUNCH or torch.Tag.inplace_view in operator.tags:
        return False
    return schema(operator).is_mutable or any(isinstance(each, Tensor) for each in tree_leaves(result))


class _Watcher(TorchDispatchMode):
    def __init__(self, launches: list[Launch], opens_bodies: bool) -> None:
        super().__init__()
        self._launches, self._opens_bodies = launches, opens_bodies

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._opens_bodies and op in BODIES:
            with self:
                return BODIES[op](*args, **kwargs)
        if self._opens_bodies and op.overloadpacket in _COPYING_WRITES:
            # The write's own launch accounts for the bytes.
            self._launches.append(Launch(torch.ops.aten.clone.default))
        if is_launch(op, result := op(*args, **kwargs)):
            self._launches.append(Launch(op, args, kwargs, result))
        return result


class DryRun:
    """Symbolic sizes take the values of the call that was traced, or are all `size` if that is given."""

    def __init__(self, size: int | None = None, *, opens_bodies: bool = False) -> None:
        self._size, self._opens_bodies, self._fake_mode = size, opens_bodies, strict_fake_mode()

    def launches(self, function: Callable[..., Any], args: Any, kwargs: Any) -> list[Launch]:
        """Raises whatever the function raises, as when it reads a value or an address."""
        launches: list[Launch] = []
        token = launches_of_dry_run.set(launches)
        try:
            with self._faking():
                args, kwargs = self._all_concrete((args, kwargs))
                with _Watcher(launches, self._opens_bodies):
                    function(*args, **kwargs)
        finally:
            launches_of_dry_run.reset(token)
        return launches

    def concrete(self, values: Any) -> Any:
        with self._faking():
            return self._all_concrete(values)

    def _all_concrete(self, values: Any) -> Any:
        """A tensor that is given twice stays one tensor."""
        made: dict[int, Any] = {}
        return map_aggregate(values, lambda each: made.setdefault(id(each), self._concrete(each)))

    @contextlib.contextmanager
    def _faking(self) -> Iterator[None]:
        with (
            outside_dispatch_modes(),
            apart_from_tracing(),
            without_logging_fake_errors(),
            torch.inference_mode(False),
            torch.no_grad(),
            self._fake_mode,
        ):
            yield

    def _concrete(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("cpu") if value.type == "meta" else value
        if not isinstance(value, Tensor):
            return self._number(value)
        shape, strides = ([self._number(each) for each in sizes] for sizes in (value.shape, value.stride()))
        offset = self._number(value.storage_offset())
        length = compute_required_storage_length(shape, strides, offset)
        memory = torch.empty(length, dtype=value.dtype, device=self._concrete(value.device))
        return memory.as_strided(shape, strides, offset)

    def _number(self, value: Any) -> Any:
        if not isinstance(value, SymInt | SymFloat | torch.SymBool):
            return value
        if isinstance(value, SymInt) and (self._size is not None or hint_of(value) is None):
            expression = expression_of(value)
            return int(expression.subs(dict.fromkeys(expression.free_symbols, self._size or 1)))
        return hint_of(value)

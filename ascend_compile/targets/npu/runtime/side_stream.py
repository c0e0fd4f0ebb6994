"""A second stream, on which one branch of a graph runs beside the rest."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx.node import has_side_effect

from ascend_compile.ops.cost import Cost
from ascend_compile.targets.npu import vendor

WAIT_BY_THEMSELVES: set[Any] = set()
"""Operators that call `wait_now` before they touch a branch's result, so that their earlier work overlaps it."""

# The stream that each card's last branch has left.
_origins: dict[int, Any] = {}


@functools.cache
def _stream(card: int) -> Any:
    return vendor.load_torch_npu().npu.Stream(card)


def wait_now() -> None:
    if origin := _origins.pop(card := vendor.load_torch_npu().npu.current_device(), None):
        origin.wait_stream(_stream(card))


def _enter() -> None:
    npu = vendor.load_torch_npu().npu
    side = _stream(card := npu.current_device())
    _origins[card] = npu.current_stream()
    side.wait_stream(_origins[card])
    npu.set_stream(side)


def _leave() -> None:
    npu = vendor.load_torch_npu().npu
    npu.set_stream(_origins[npu.current_device()])


def _wait(operands: Sequence[Tensor]) -> None:
    """It holds the branch's operands until now. The allocator would else give their memory away while it is read."""
    wait_now()


def _copy(result: Tensor) -> Tensor:
    return result.clone()


independent = vendor.define("independent", lambda result: result.new_empty(result.shape), _copy)
"""Says that what only this result needs may run beside what follows it. The pass `side_stream` acts on that."""

enter, leave, wait = (
    has_side_effect(vendor.define(f"side_stream{run.__name__}", lambda *_: None, run, cost=Cost(launches=lambda _: 0)))
    for run in (_enter, _leave, _wait)
)

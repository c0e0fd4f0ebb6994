"""Launches, and ACL graphs. A captured kernel keeps addresses and scalars, and keeps no tensor alive."""

import ctypes
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_size_t, c_uint64
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ascend_compile.emulator import activity, runtime
from ascend_compile.emulator.activity import Traffic
from ascend_compile.emulator.errors import CardError

_npu: Any = torch.npu  # type: ignore[attr-defined]
_ORDINARY_POOL = (0, 0)


@dataclass
class _Kernel:
    name: str
    run: Callable[[], Any]
    operands: list[tuple[int, StorageWeakRef]]
    """The address of each operand that is not known to lie in a graph's pool, and the storage that it came from."""
    traffic: Traffic | None


@dataclass
class _TaskGroup:
    """Kernels that the host may replace between replays."""

    kernels: list[_Kernel] = field(default_factory=list)


@dataclass(frozen=True)
class _Wait:
    """An external event, which is a word of memory. The host sets it once it has updated the task behind it."""

    address: int


_Step = _Kernel | _TaskGroup | _Wait

_graphs: dict[int, list[_Step]] = defaultdict(list)
_groups: dict[int, _TaskGroup] = {}
_group_handles = itertools.count(1)
_open_groups: list[_TaskGroup] = []
_unfinished: deque[_Step] = deque()
_set_events: set[int] = set()


def is_recording() -> bool:
    """Whether a launch would now be kept for a replay, and not run."""
    return bool(_open_groups) or (bool(runtime.CAPTURE.value) and _npu.is_current_stream_capturing())


def launch(name: str, run: Callable[[], Any], operands: Sequence[Tensor] = (), traffic: Traffic | None = None) -> Any:
    """Gives what `run` does, or None if the kernel was recorded."""
    if is_recording():
        places = [(each.data_ptr(), StorageWeakRef(each.untyped_storage())) for each in operands if each.numel()]
        steps: list[Any] = _open_groups[-1].kernels if _open_groups else _captured_steps()
        steps.append(_Kernel(name, run, places, traffic))
        return None
    if runtime.REPLAY_IS_WAITING.value:
        runtime.REPLAY_IS_WAITING.value = False
        raise CardError(
            f"{name} is behind a replay that waits for a host update that was never made. A card would hang."
        )
    activity.note("launch", name, traffic)
    return run()


def _captured_steps() -> list[_Step]:
    if runtime.CAPTURE.value not in _graphs:
        activity.note("capture")
    return _graphs[runtime.CAPTURE.value]


@runtime.implements("aclmdlRIExecuteAsync", c_size_t)
def _replay(graph: int) -> None:
    activity.note("replay")
    if not runtime.REPLAY_IS_WAITING.value:
        # What is left belongs to a replay whose failure has been reported.
        _unfinished.clear()
    steps = _graphs[graph]
    _require_live_operands([step for step in steps if isinstance(step, _Kernel)])
    _unfinished.extend(steps)
    _continue_replay()


def _continue_replay() -> None:
    runtime.REPLAY_IS_WAITING.value = False
    while _unfinished:
        step = _unfinished[0]
        if isinstance(step, _Wait):
            if step.address not in _set_events:
                runtime.REPLAY_IS_WAITING.value = True
                return
            _set_events.remove(step.address)
        else:
            for kernel in step.kernels if isinstance(step, _TaskGroup) else [step]:
                activity.note("replayed_launch", kernel.name, kernel.traffic)
                kernel.run()
        _unfinished.popleft()


def _require_live_operands(kernels: Sequence[_Kernel]) -> None:
    """A graph's pool outlives its tensors. Any other memory that a graph reads must still be allocated."""
    suspects = [kernel for kernel in kernels if any(storage.expired() for _, storage in kernel.operands)]
    if not suspects:
        return
    pooled, allocated = [], []
    for segment in _npu.memory_snapshot():
        start = segment["address"]
        if tuple(segment["segment_pool_id"]) != _ORDINARY_POOL:
            pooled.append(range(start, start + segment["total_size"]))
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                allocated.append(range(start, start + block["size"]))
            start += block["size"]
    for kernel in suspects:
        kernel.operands = [each for each in kernel.operands if not any(each[0] in pool for pool in pooled)]
        for address, storage in kernel.operands:
            if storage.expired() and not any(address in block for block in allocated):
                raise CardError(f"The replay of {kernel.name} uses a stale address: its tensor has been freed.")


@runtime.implements("aclmdlRIDestroy", c_size_t)
def _destroy(graph: int) -> None:
    _graphs.pop(graph, None)


@runtime.implements("aclrtValueWait", c_size_t)
def _wait_for_event(address: int) -> None:
    if is_recording():
        _captured_steps().append(_Wait(address))


@runtime.implements("aclrtValueWrite", c_size_t, c_uint64)
def _set_event(address: int, value: int) -> None:
    # A graph writes 0 after its wait, which `_continue_replay` does for it.
    if value:
        _set_events.add(address)
        if runtime.REPLAY_IS_WAITING.value:
            _continue_replay()


@runtime.implements("aclmdlRICaptureTaskGrpBegin")
def _begin_group() -> None:
    _open_groups.append(group := _TaskGroup())
    _captured_steps().append(group)


@runtime.implements("aclmdlRICaptureTaskGrpEnd", c_size_t, POINTER(c_size_t))
def _end_group(_stream: int, handle: "ctypes._Pointer[c_size_t]") -> None:
    handle[0] = number = next(_group_handles)
    _groups[number] = _open_groups.pop()


@runtime.implements("aclmdlRICaptureTaskUpdateBegin", c_size_t, c_size_t)
def _begin_update(_stream: int, handle: int) -> None:
    group = _groups[handle]
    activity.note("host_update", ", ".join(kernel.name for kernel in group.kernels))
    group.kernels.clear()
    _open_groups.append(group)


@runtime.implements("aclmdlRICaptureTaskUpdateEnd")
def _end_update() -> None:
    _open_groups.pop()

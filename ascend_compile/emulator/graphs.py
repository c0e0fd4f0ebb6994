"""Launches and ACL graphs, on the card's clock. A captured kernel keeps addresses and scalars, and no tensor alive."""

import ctypes
import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from ctypes import POINTER, c_float, c_size_t, c_uint32, c_uint64
from dataclasses import dataclass, field
from typing import Any

import torch_npu
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ascend_compile import foreign
from ascend_compile.emulator import activity, runtime
from ascend_compile.emulator.activity import Event
from ascend_compile.emulator.costs import Cost
from ascend_compile.emulator.errors import CardError
from ascend_compile.emulator.prices import HOST
from ascend_compile.emulator.runtime import Order, Ordering
from ascend_compile.emulator.timeline import CLOCK, Span, Timeline

_npu: Any = torch_npu.npu
_stream_of_card = foreign.read(foreign.read(torch_npu, "_C"), "_npu_getCurrentRawStream")
_ORDINARY_POOL = (0, 0)


@dataclass
class _Kernel:
    name: str
    run: Callable[[], Any]
    cost: Cost
    stream: int
    operands: list[tuple[int, StorageWeakRef]] = field(default_factory=list)
    """The address of each operand that is not known to lie in a graph's pool, and the storage that it came from."""


@dataclass
class _TaskGroup:
    """Kernels that the host may replace between replays."""

    stream: int
    kernels: list[_Kernel] = field(default_factory=list)


@dataclass(frozen=True)
class _Wait:
    """An external event, which is a word of memory. The host sets it once it has updated the task behind it."""

    stream: int
    address: int


_Step = _Kernel | _TaskGroup | _Wait | Ordering

_graphs: dict[int, list[_Step]] = defaultdict(list)
_groups: dict[int, _TaskGroup] = {}
_group_handles = itertools.count(1)
_open_groups: list[_TaskGroup] = []
_unfinished: deque[tuple[_Step, int]] = deque()
"""Each with the stream of its replay."""
_set_events: dict[int, float] = {}
"""When each was set."""
LEFT_OUT_OF_REPLAYS: list[bool] = []
"""While it is not empty, a replay takes its time and computes nothing."""


def is_recording() -> bool:
    """Whether a launch would now be kept for a replay, and not run."""
    return bool(_open_groups) or (bool(runtime.CAPTURE.value) and _npu.is_current_stream_capturing())


def clock() -> Timeline:
    """The clock, once it has followed each event and synchronisation so far."""
    for each in runtime.orderings():
        if each.graph:
            _steps_of(each.graph).append(each)
        elif each.order in (Order.RECORD, Order.WAIT):
            CLOCK.submit(each.stream)
            _order(each, each.stream)
        elif each.order == Order.FORGET:
            CLOCK.events.pop(each.event, None)
        # Another thread's wait does not hold up the one that launches.
        elif each.thread == threading.get_ident():
            awaited = {
                Order.HOST_WAITS_FOR_STREAM: CLOCK.streams.get(each.stream),
                Order.HOST_WAITS_FOR_CARD: CLOCK.card,
            }
            CLOCK.block_until(awaited.get(each.order, CLOCK.events.get(each.event)) or 0.0)
    return CLOCK


def _order(ordering: Ordering, stream: Hashable) -> None:
    (CLOCK.record if ordering.order == Order.RECORD else CLOCK.wait)(stream, ordering.event)


@runtime.implements("aclrtEventElapsedTime", POINTER(c_float), c_size_t, c_size_t)
def _elapsed(milliseconds: "ctypes._Pointer[c_float]", start: int, end: int) -> None:
    times = clock().events
    milliseconds[0] = (times[end] - times[start]) / 1000


def launch(name: str, run: Callable[[], Any], cost: Cost, operands: Sequence[Tensor] = (), stream: int = 0) -> Any:
    """Gives what `run` does, or None if the kernel was recorded. The stream is by default the current one."""
    timeline, kernel = clock(), _Kernel(name, run, cost, stream or _stream_of_card(-1))
    if is_recording():
        kernel.stream = _in_graph(kernel.stream)
        kernel.operands = [
            (each.data_ptr(), StorageWeakRef(each.untyped_storage())) for each in operands if each.numel()
        ]
        (_open_groups[-1].kernels.append if _open_groups else _capture)(kernel)
        return None
    if runtime.REPLAY_IS_WAITING.value and cost.is_counted:
        runtime.REPLAY_IS_WAITING.value = False
        raise CardError(
            f"{name} is behind a replay that waits for a host update that was never made. A card would hang."
        )
    on_host = timeline.spend(cost.host_microseconds)
    timeline.submit(kernel.stream)
    result = _execute("launch", kernel, kernel.stream, on_host)
    if cost.blocks_host:
        timeline.block_until(timeline.streams[kernel.stream])
    return result


def _execute(kind: activity.Kind, kernel: _Kernel, stream: Hashable, on_host: Span | None = None) -> Any:
    price = kernel.cost.price()
    on_card = CLOCK.run(stream, price.microseconds)
    if kernel.cost.is_counted:
        activity.note(Event(kind, kernel.name, on_host, on_card, price.law, price.bytes_moved, kernel.cost.origin))
    return None if kind == "replayed_launch" and LEFT_OUT_OF_REPLAYS else kernel.run()


def _in_graph(stream: int) -> int:
    return 0 if stream == runtime.CAPTURE_STREAM.value else stream


def _steps_of(graph: int) -> list[_Step]:
    if graph not in _graphs:
        activity.note(Event("capture", ""))
    return _graphs[graph]


def _capture(step: _Step) -> None:
    clock()
    _steps_of(runtime.CAPTURE.value).append(step)


@runtime.implements("aclmdlRIExecuteAsync", c_size_t, c_size_t)
def _replay(graph: int, stream: int) -> None:
    activity.note(Event("replay", "", clock().spend(HOST["replay"])))
    CLOCK.submit(stream)
    if not runtime.REPLAY_IS_WAITING.value:
        # What is left belongs to a replay whose failure has been reported.
        _unfinished.clear()
    steps = _graphs[graph]
    _require_live_operands([step for step in steps if isinstance(step, _Kernel)])
    _unfinished.extend((step, stream) for step in steps)
    _continue_replay()


def _continue_replay() -> None:
    runtime.REPLAY_IS_WAITING.value = False
    while _unfinished:
        step, first_stream = _unfinished[0]
        # A graph has streams of its own for those that joined its capture.
        stream = ("graph", step.stream) if step.stream else first_stream
        if isinstance(step, _Wait):
            if step.address not in _set_events:
                runtime.REPLAY_IS_WAITING.value = True
                return
            CLOCK.delay(stream, _set_events.pop(step.address))
        elif isinstance(step, Ordering):
            _order(step, stream)
        else:
            for kernel in step.kernels if isinstance(step, _TaskGroup) else [step]:
                _execute("replayed_launch", kernel, stream)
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


@runtime.implements("aclrtValueWait", c_size_t, c_uint64, c_uint32, c_size_t)
def _wait_for_event(address: int, _value: int, _flag: int, stream: int) -> None:
    if is_recording():
        _capture(_Wait(_in_graph(stream), address))


@runtime.implements("aclrtValueWrite", c_size_t, c_uint64, c_uint32, c_size_t)
def _set_event(address: int, value: int, _flag: int, stream: int) -> None:
    # A graph writes 0 after its wait, which `_continue_replay` does for it.
    if value:
        clock().submit(stream)
        _set_events[address] = CLOCK.streams[stream]
        if runtime.REPLAY_IS_WAITING.value:
            _continue_replay()


@runtime.implements("aclmdlRICaptureTaskGrpBegin", c_size_t)
def _begin_group(stream: int) -> None:
    _capture(group := _TaskGroup(_in_graph(stream)))
    _open_groups.append(group)


@runtime.implements("aclmdlRICaptureTaskGrpEnd", c_size_t, POINTER(c_size_t))
def _end_group(_stream: int, handle: "ctypes._Pointer[c_size_t]") -> None:
    handle[0] = number = next(_group_handles)
    _groups[number] = _open_groups.pop()


@runtime.implements("aclmdlRICaptureTaskUpdateBegin", c_size_t, c_size_t)
def _begin_update(_stream: int, handle: int) -> None:
    group = _groups[handle]
    names = ", ".join(kernel.name for kernel in group.kernels if kernel.cost.is_counted)
    on_host = clock().spend(HOST["paged_update" if "paged_attention" in names else "update"])
    activity.note(Event("host_update", names, on_host))
    group.kernels.clear()
    _open_groups.append(group)


@runtime.implements("aclmdlRICaptureTaskUpdateEnd")
def _end_update() -> None:
    _open_groups.pop()

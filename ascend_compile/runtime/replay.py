"""Capture a function for each signature it is called with, and replay it, on any target.

A graph has fixed addresses and frozen scalars. So an input is either part of the signature by its address
(weights, caches, anything written), or copied into a buffer of the graph's own; outputs are copied out.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ascend_compile._torch import compute_required_storage_length, storage_id
from ascend_compile.runtime.target import Device, Graph

MOST_GRAPHS = 32
"""For each compiled graph. The least recently used goes first."""

_MOST_REMEMBERED = 256
_LARGEST_COPIED_BYTES = 1 << 18
_SIGHTINGS_TO_CAPTURE = 2
_SIGHTINGS_TO_EVICT = 8


@dataclass(frozen=True)
class Inputs:
    """The roles of a function's arguments, by position."""

    scalars: tuple[int, ...]
    """Numbers that a graph freezes."""
    returned: Mapping[int, int]
    """For each output that is one of the numbers given, that number's position."""
    fixed: tuple[int, ...]
    """Tensors that a graph must use where they lie."""
    movable: tuple[int, ...]
    resizable: tuple[int, ...]
    """Tensors whose shape or strides differ between calls."""


@dataclass(frozen=True)
class _InputView:
    """An output that shares an input's memory."""

    index: int
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    offset_bytes: int

    def of(self, args: Sequence[Any]) -> Tensor:
        base: Tensor = args[self.index]
        offset = (_offset_bytes(base) + self.offset_bytes) // self.dtype.itemsize
        if base.dtype == self.dtype:
            return base.as_strided(self.shape, self.strides, offset)
        return base.new_empty(0, dtype=self.dtype).set_(base.untyped_storage(), offset, self.shape, self.strides)


@dataclass(frozen=True)
class _InputNumber:
    index: int

    def of(self, args: Sequence[Any]) -> Any:
        return args[self.index]


@dataclass
class _Captured:
    graph: Graph
    buffers: dict[int, Tensor]
    outputs: list[Any]
    replay_and_copy: Callable[[], Sequence[Tensor]] | None
    """The quick way, for outputs that are all plain."""


class Replayer:
    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        inputs: Inputs,
        device: Device,
        on_failure: Callable[[str], None],
    ) -> None:
        self._function, self._inputs, self._device = function, inputs, device
        self._on_failure = on_failure
        self._graphs: OrderedDict[Hashable, _Captured] = OrderedDict()
        self._sightings: OrderedDict[Hashable, int] = OrderedDict()
        # A large input is worth no copy until it has been seen to move.
        self._resting: dict[int, int] | None = None
        self._failed, self._sizes_vary = False, bool(inputs.scalars or inputs.resizable)

    def __call__(self, *args: Any) -> Sequence[Any]:
        # Graphs share one pool. While another thread or an outer call has it, this call runs without a graph.
        if self._failed or self._device.is_capturing() or not self._device.pool_lock.acquire(blocking=False):
            return self._function(*args)
        try:
            first_call = self._resting is None
            signature = self._signature(args)
            if captured := self._graphs.get(signature):
                self._graphs.move_to_end(signature)
                return self._replay(captured, args)
            if (first_call and not self._sizes_vary) or self._repeats(signature):
                return self._capture(signature, args)
        finally:
            self._device.pool_lock.release()
        return self._function(*args)

    def _signature(self, args: Sequence[Any]) -> Hashable:
        inputs = self._inputs
        if self._resting is None:
            large = [index for index in inputs.movable if _span(args[index]).nbytes > _LARGEST_COPIED_BYTES]
            self._resting = {index: args[index].data_ptr() for index in large}
        if self._resting and (moved := [at for at, address in self._resting.items() if args[at].data_ptr() != address]):
            self._resting = {index: address for index, address in self._resting.items() if index not in moved}
            self._graphs.clear()
        addresses = tuple(map(Tensor.data_ptr, map(args.__getitem__, inputs.fixed)))
        if not self._sizes_vary:
            return addresses
        geometry = [(args[index].shape, args[index].stride()) for index in inputs.resizable]
        return (addresses, *map(args.__getitem__, inputs.scalars), *geometry)

    def _repeats(self, signature: Hashable) -> bool:
        sightings = self._sightings.pop(signature, 0) + 1
        if sightings >= (_SIGHTINGS_TO_CAPTURE if len(self._graphs) < MOST_GRAPHS else _SIGHTINGS_TO_EVICT):
            return True
        self._sightings[signature] = sightings
        if len(self._sightings) > _MOST_REMEMBERED:
            self._sightings.popitem(last=False)
        return False

    def _capture(self, signature: Hashable, args: Sequence[Any]) -> Sequence[Any]:
        assert self._resting is not None
        copied = [index for index in self._inputs.movable if index not in self._resting]
        with torch.inference_mode(False), torch.no_grad():
            buffers = {index: _span(args[index]).clone() for index in copied}
        graph_args = list(args)
        for index, buffer in buffers.items():
            graph_args[index] = buffer.as_strided(args[index].shape, args[index].stride())
        borrowed = [args[index] for index in (*self._inputs.fixed, *self._resting)]
        capture = self._device.capture(lambda: self._function(*graph_args), borrowed)
        owners = {storage_id(arg): index for index, arg in enumerate(graph_args) if isinstance(arg, Tensor)}
        returned = self._inputs.returned
        views = [
            _InputNumber(returned[place]) if place in returned else _as_input_view(result, owners, graph_args)
            for place, result in enumerate(capture.results)
        ]
        if capture.graph is None:
            self._failed = True
            self._on_failure(capture.failure)
        else:
            outputs: list[Any] = [view or output for view, output in zip(views, capture.outputs, strict=True)]
            quickly = capture.graph.copying(outputs) if _are_plain(outputs) else None
            self._graphs[signature] = _Captured(capture.graph, buffers, outputs, quickly)
            if len(self._graphs) > MOST_GRAPHS:
                self._graphs.popitem(last=False)
        return [view.of(args) if view else result for view, result in zip(views, capture.results, strict=True)]

    def _replay(self, captured: _Captured, args: Sequence[Any]) -> Sequence[Any]:
        for index, buffer in captured.buffers.items():
            buffer.copy_(_span(args[index]))
        if captured.replay_and_copy:
            return captured.replay_and_copy()
        captured.graph.replay()
        copies: dict[int, torch.UntypedStorage] = {}
        return [_own_copy(output, args, copies) for output in captured.outputs]


def _span(tensor: Tensor) -> Tensor:
    """All the memory from a tensor's first element to its last, so that a copy can have the same strides."""
    length = (
        tensor.numel() if tensor.is_contiguous() else compute_required_storage_length(tensor.shape, tensor.stride(), 0)
    )
    return tensor.as_strided((length,), (1,))


def _as_input_view(result: Any, owners: dict[int, int], args: Sequence[Any]) -> _InputView | None:
    if not isinstance(result, Tensor) or result.layout != torch.strided or storage_id(result) not in owners:
        return None
    index = owners[storage_id(result)]
    offset_bytes = _offset_bytes(result) - _offset_bytes(args[index])
    return _InputView(index, result.shape, result.stride(), result.dtype, offset_bytes)


def _offset_bytes(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def _are_plain(outputs: Sequence[Any]) -> bool:
    whole = [each for each in outputs if isinstance(each, Tensor) and each.is_contiguous()]
    return len({storage_id(each) for each in whole if each.nbytes == each.untyped_storage().nbytes()}) == len(outputs)


def _own_copy(output: Any, args: Sequence[Any], copies: dict[int, torch.UntypedStorage]) -> Any:
    """A result that no later replay overwrites. Outputs that share memory still do."""
    if isinstance(output, _InputView | _InputNumber):
        return output.of(args)
    if not isinstance(output, Tensor):
        return output
    if (owner := storage_id(output)) not in copies:
        copies[owner] = output.untyped_storage().clone()
    return output.new_empty(0).set_(copies[owner], output.storage_offset(), output.shape, output.stride())

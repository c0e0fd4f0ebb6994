"""Capture a function for each signature it is called with, and replay it, on any target.

A graph has fixed addresses and frozen scalars. So an input is either borrowed, and part of the signature by its
address (weights, caches, large tensors), or staged: copied into a buffer of the graph's own. Outputs are copied out.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ascend_compile._torch.tensors import storage_id
from ascend_compile.runtime.device import Device, Graph
from ascend_compile.runtime.guard import InputGuard
from ascend_compile.runtime.spans import Spans
from ascend_compile.runtime.staging import InputBuffer, InputNumber, are_plain, as_input_view, own_copy, staged_bytes

MOST_GRAPHS = 32
"""For each compiled graph and each set of weights that it runs with. The least recently used goes first."""

_MOST_WEIGHT_SETS = 1024
_MOST_REMEMBERED = 256
_LARGEST_ALWAYS_STAGED_BYTES = 1 << 18
_SIGHTINGS_TO_CAPTURE = 2
_SIGHTINGS_TO_EVICT = 8


@dataclass(frozen=True)
class Inputs:
    """The roles of a function's arguments, by position."""

    scalars: tuple[int, ...]
    """Numbers that a graph freezes."""
    returned: Mapping[int, int]
    """For each output that is one of the numbers given, that number's position."""
    weights: tuple[int, ...]
    """Always borrowed. Like blocks share one function, and these tell them apart."""
    resident: tuple[int, ...]
    """Borrowed unless they keep moving: caches, buffers and whatever else is written."""
    transient: tuple[int, ...]
    """The other tensors. Staged if they are small, and otherwise treated as resident."""
    written: frozenset[int]
    resizable: tuple[int, ...]
    """Tensors whose shape or strides differ between calls."""
    addressed: tuple[int, ...]
    """Never staged, since the function reads their storage by position."""
    exposed: frozenset[int]
    """Given to an operator that may keep them."""
    strided: frozenset[int]
    """Tensors whose exact strides may show in a result."""
    copy_budget: int
    """How many bytes can be copied in the time that a replay saves."""


@dataclass
class _Captured:
    graph: Graph
    buffers: dict[int, InputBuffer]
    written_back: list[int]
    written_spans: Spans
    """Of the borrowed inputs."""
    outputs: list[Any]
    replay_and_copy: Callable[[], Sequence[Tensor]] | None
    """The quick way, for outputs that are all plain."""
    last_call: int


@dataclass
class _Sighting:
    first_call: int
    storages: list[weakref.ref[Any]]
    count: int = 0


@dataclass
class _Plan:
    """How the calls with one set of sizes are served."""

    borrowed: tuple[int, ...]
    """Beside the weights."""
    addresses: tuple[Hashable, ...]
    """Of the borrowed inputs, at the last call that found no graph for them."""
    moving: frozenset[int] = frozenset()
    worth_replaying: bool = True


@dataclass
class _Block:
    """The graphs of one set of weights. They are dropped when any of the weights is freed."""

    watches: list[weakref.ref[Any]]
    plans: OrderedDict[Hashable, _Plan] = field(default_factory=OrderedDict)
    graphs: OrderedDict[Hashable, _Captured] = field(default_factory=OrderedDict)
    sightings: OrderedDict[Hashable, _Sighting] = field(default_factory=OrderedDict)


class Replayer:
    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        inputs: Inputs,
        guard: InputGuard | None,
        device: Device,
        on_failure: Callable[[str], None],
        on_note: Callable[[str], None],
    ) -> None:
        self._function, self._inputs, self._guard, self._device = function, inputs, guard, device
        self._uncaptured = guard.before(function) if guard else function
        self._on_failure, self._on_note = on_failure, on_note
        self._blocks: OrderedDict[Hashable, _Block] = OrderedDict()
        self._calls, self._failed = 0, False
        self._sizes_vary = bool(inputs.scalars or inputs.resizable)

    def __call__(self, *args: Any) -> Sequence[Any]:
        # Graphs share one pool. While another thread or an outer call has it, this call runs without a graph.
        if self._failed or self._device.is_capturing() or not self._device.pool_lock.acquire(blocking=False):
            return self._uncaptured(*args)
        try:
            results = self._replay_or_capture(args)
        finally:
            self._device.pool_lock.release()
        return self._uncaptured(*args) if results is None else results

    def _replay_or_capture(self, args: Sequence[Any]) -> Sequence[Any] | None:
        self._calls += 1
        weights, sizes = self._addresses(args, self._inputs.weights), self._sizes(args)
        block = self._blocks.get(weights) or self._new_block(weights, args)
        plan = block.plans.get(sizes) or self._new_plan(block, sizes, args)
        addresses = self._addresses(args, plan.borrowed)
        in_place = sizes, addresses
        if in_place in block.graphs:
            return self._replay(block, in_place, args)
        if not plan.worth_replaying:
            return None
        moved = zip(plan.borrowed, addresses, plan.addresses, strict=False)
        plan.moving |= {index for index, now, then in moved if now != then and index not in self._inputs.addressed}
        plan.addresses = addresses
        staying = tuple(index for index in plan.borrowed if index not in plan.moving)
        staged = sizes, plan.moving, self._addresses(args, staying)
        can_stage = bool(plan.moving) and self._affords(plan.moving, args)
        # An allocator often hands out an address again. Where staging serves, that alone is worth no graph.
        if (self._calls == 1 and not self._sizes_vary) or self._repeats(
            block, in_place, [args[index] for index in plan.moving] if can_stage else ()
        ):
            block.sightings.pop(staged, None)
            return self._capture(block, plan, in_place, plan.borrowed, args)
        if can_stage and staged in block.graphs:
            return self._replay(block, staged, args)
        if can_stage and self._repeats(block, staged, ()):
            return self._capture(block, plan, staged, staying, args)
        return None

    def _addresses(self, args: Sequence[Any], indices: Sequence[int]) -> tuple[Hashable, ...]:
        addresses = tuple(map(Tensor.data_ptr, map(args.__getitem__, indices)))
        if not (exposed := self._inputs.exposed):
            return addresses
        # An operator gets the very storage that it was captured with, so another at that address will not do.
        return tuple(
            (address, storage_id(args[index])) if index in exposed else address
            for index, address in zip(indices, addresses, strict=True)
        )

    def _sizes(self, args: Sequence[Any]) -> Hashable:
        inputs = self._inputs
        if not self._sizes_vary and not inputs.addressed:
            return None
        geometry = [(args[index].shape, args[index].stride()) for index in inputs.resizable]
        storages = [(args[at].storage_offset(), args[at].untyped_storage().nbytes()) for at in inputs.addressed]
        return (*map(args.__getitem__, inputs.scalars), *geometry, *storages)

    def _new_block(self, weights: Hashable, args: Sequence[Any]) -> _Block:
        blocks = weakref.ref(self._blocks)

        def forget(_: Any) -> None:
            if (live := blocks()) is not None:
                live.pop(weights, None)

        block = _Block([weakref.ref(args[index].untyped_storage(), forget) for index in self._inputs.weights])
        _remember(self._blocks, weights, block, _MOST_WEIGHT_SETS)
        return block

    def _new_plan(self, block: _Block, sizes: Hashable, args: Sequence[Any]) -> _Plan:
        large = [index for index in self._inputs.transient if staged_bytes(args[index]) > _LARGEST_ALWAYS_STAGED_BYTES]
        plan = _Plan((*self._inputs.resident, *large), ())
        _remember(block.plans, sizes, plan, _MOST_REMEMBERED)
        return plan

    def _affords(self, moving: Collection[int], args: Sequence[Any]) -> bool:
        copied = sum(staged_bytes(args[index]) * (1 + (index in self._inputs.written)) for index in moving)
        if copied > self._inputs.copy_budget:
            self._on_note("Some large inputs move between calls. Those calls run uncaptured, which beats copying them.")
        return copied <= self._inputs.copy_budget

    def _repeats(self, block: _Block, signature: Hashable, same_tensors: Sequence[Tensor]) -> bool:
        """Whether to capture now. A sighting counts only while the `same_tensors` of the first one live."""
        sighting = block.sightings.pop(signature, None)
        if sighting is None or any(storage() is None for storage in sighting.storages):
            sighting = _Sighting(self._calls, [weakref.ref(each.untyped_storage()) for each in same_tensors])
        sighting.count += 1
        if len(block.graphs) < MOST_GRAPHS:
            if sighting.count >= _SIGHTINGS_TO_CAPTURE:
                return True
        elif sighting.count >= _SIGHTINGS_TO_EVICT:
            # Signatures that take turns would evict each other for ever, so only an idle graph makes room.
            if next(iter(block.graphs.values())).last_call < sighting.first_call:
                return True
            sighting.first_call, sighting.count = self._calls, 0
        _remember(block.sightings, signature, sighting, _MOST_REMEMBERED)
        return False

    def _capture(
        self, block: _Block, plan: _Plan, signature: Hashable, in_place: Sequence[int], args: Sequence[Any]
    ) -> Sequence[Any]:
        inputs = self._inputs
        if self._guard:
            self._guard.check(args)
        staged = sorted({*inputs.resident, *inputs.transient}.difference(in_place))
        buffers = {index: InputBuffer(args[index], same_strides=index in inputs.strided) for index in staged}
        graph_args = list(args)
        for index, buffer in buffers.items():
            buffer.load(args[index])
            graph_args[index] = buffer.tensor
        borrowed = [args[index] for index in (*inputs.weights, *in_place)]
        written_back = sorted(inputs.written.intersection(staged))

        def step() -> Sequence[Any]:
            return self._function(*graph_args)

        try:
            capture = self._device.capture(step, borrowed)
        finally:
            for index in written_back:
                buffers[index].store(args[index])
        owners = {storage_id(arg): index for index, arg in enumerate(graph_args) if isinstance(arg, Tensor)}
        returned = inputs.returned
        views = [
            InputNumber(returned[place]) if place in returned else as_input_view(result, owners, graph_args)
            for place, result in enumerate(capture.results)
        ]
        new_results = [result for view, result in zip(views, capture.results, strict=True) if not view]
        if capture.graph is None:
            self._failed = True
            self._on_failure(capture.failure)
        elif _storage_bytes(new_results) > inputs.copy_budget:
            plan.worth_replaying = False
            self._on_note("Some calls have large outputs. Those run uncaptured, which beats copying the outputs.")
        else:
            outputs: list[Any] = [view or output for view, output in zip(views, capture.outputs, strict=True)]
            quickly = capture.graph.copying(outputs) if are_plain(outputs) else None
            spans = Spans(args[index] for index in inputs.written.intersection(in_place))
            captured = _Captured(capture.graph, buffers, written_back, spans, outputs, quickly, self._calls)
            _remember(block.graphs, signature, captured, MOST_GRAPHS)
        return [view.of(args) if view else result for view, result in zip(views, capture.results, strict=True)]

    def _replay(self, block: _Block, signature: Hashable, args: Sequence[Any]) -> Sequence[Any]:
        captured = block.graphs[signature]
        block.graphs.move_to_end(signature)
        captured.last_call = self._calls
        # The borrowed inputs lie as they did when the guard passed them, so only the staged ones can fail it.
        suspect = bool(captured.written_back)
        for index, buffer in captured.buffers.items():
            buffer.load(args[index])
            suspect = suspect or captured.written_spans.meet(args[index].data_ptr(), buffer.span_bytes)
        if suspect and self._guard:
            self._guard.check(args)
        if captured.replay_and_copy:
            results = captured.replay_and_copy()
        else:
            captured.graph.replay()
            copies: dict[int, Any] = {}
            results = [own_copy(output, args, copies) for output in captured.outputs]
        for index in captured.written_back:
            captured.buffers[index].store(args[index])
        return results


def _remember(entries: OrderedDict[Hashable, Any], key: Hashable, value: Any, most: int) -> None:
    entries[key] = value
    if len(entries) > most:
        entries.popitem(last=False)


def _storage_bytes(values: Sequence[Any]) -> int:
    sizes = {storage_id(each): each.untyped_storage().nbytes() for each in values if isinstance(each, Tensor)}
    return sum(sizes.values())

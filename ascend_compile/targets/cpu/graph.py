"""Capture and replay on the CPU, with the rules of an ACL graph: fixed addresses and frozen scalars.

A capture runs the step and records it. Memory that the step allocated and dropped is then planned into a
pool's arena, and the steps go to a native tape, whose replay is one call.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from ascend_compile._torch.operators import (
    OpOverload,
    PrivateAten,
    get_out_arg_names,
    outside_dispatch_modes,
    schema,
    to_out_variant,
)
from ascend_compile._torch.tensors import borrow_cpu_storage, revive_storage, tree_leaves, tree_map_only
from ascend_compile.diagnostics.counters import count
from ascend_compile.errors import CaptureError
from ascend_compile.runtime.device import Capture
from ascend_compile.runtime.memory import Lifetime, plan
from ascend_compile.targets.cpu.build import native
from ascend_compile.targets.cpu.pool import Pool, Reservation
from ascend_compile.targets.cpu.recorder import Buffer, Origin, Place, Recorder, Step
from ascend_compile.targets.dry_run import Launch, launches_of_dry_run

aten = torch.ops.aten

# Beside pointwise ops, those whose out= form is known to keep the destination's shape and strides.
_WRITE_DIRECTLY = {aten.mm, aten.addmm, aten.bmm, aten.cat, aten.index_select, PrivateAten.softmax, aten.gelu}
_COPIES = {PrivateAten.to_copy.default, aten.clone.default}


class _Capturing(threading.local):
    recorder: Recorder | None = None


_capturing = _Capturing()


def launch(kernel: str, **operands: Tensor | float | None) -> None:
    """Run the native kernel of this name. Operands that are None are absent."""
    if (launches := launches_of_dry_run.get()) is not None:
        launches.append(Launch(None))
        return
    native().launch(kernel, operands)
    if (recorder := _capturing.recorder) and not recorder.paused:
        recorder.add_kernel(kernel, operands)


def launch_python(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a kernel that is written in Python and touches memory behind torch's back. A replay calls it again."""
    recorder = _capturing.recorder
    if recorder is None or recorder.paused:
        return function(*args, **kwargs)
    with recorder.pausing(), outside_dispatch_modes():
        result = function(*args, **kwargs)
    recorder.add_call(function, args, kwargs, result)
    return result


def is_capturing() -> bool:
    return _capturing.recorder is not None


class _NamingSteps(Interpreter):
    def __init__(self, module: GraphModule, recorder: Recorder) -> None:
        super().__init__(module)
        self._recorder, self.extra_traceback = recorder, False

    def run_node(self, node: Node) -> Any:
        self._recorder.origin = Origin(getattr(node.target, "__name__", ""), node.meta.get("module", ""))
        return super().run_node(node)


def run_lowered(module: GraphModule, *args: Any) -> Any:
    """A capture goes node by node, so that each step that it records knows its op and its module."""
    if (recorder := _capturing.recorder) is None:
        return module.forward(*args)
    outer = recorder.origin
    try:
        return _NamingSteps(module, recorder).run(*args)
    finally:
        recorder.origin = outer


@functools.cache
def shared_pool(handle: Hashable) -> Pool:
    return Pool()


class CpuGraph:
    """Has the methods of `torch.accelerator.Graph`. Unlike a device's, its capture also runs the step."""

    def __init__(self, pool: Pool | None = None, opens: Callable[[OpOverload], bool] = lambda _: False) -> None:
        self._pool, self._opens = pool or Pool(), opens
        self._tape: Any = None
        self._memory: list[torch.UntypedStorage | Reservation] = []

    def pool(self) -> Pool:
        return self._pool

    def capture_begin(self, borrowed: Sequence[Tensor] | None = None) -> None:
        """If `borrowed` is given, every other tensor that the step touches is the graph's own."""
        if is_capturing():
            raise CaptureError("This thread is already capturing a graph")
        native()
        _capturing.recorder = Recorder(borrowed, self._opens).__enter__()

    def capture_end(self, outputs: Sequence[Any] = ()) -> list[Any]:
        """The step's tensors that are still alive keep their memory, except `outputs`: returns their new places."""
        recorder = self._stop()
        places = [recorder.place(each) if isinstance(each, Tensor) else each for each in outputs]
        if recorder.failure:
            raise CaptureError(recorder.failure)
        storages = self._allocate(recorder, {each.buffer for each in places if isinstance(each, Place)})

        def tensor_at(place: Place) -> Tensor:
            empty = torch.empty(0, dtype=place.dtype, device="cpu")
            return empty.set_(storages[place.buffer], place.offset, place.shape, place.strides)

        tape = native().Tape()
        for step in recorder.steps:
            _add_step(tape, step, tensor_at)
        self._tape = tape
        count("captures")
        return list(tree_map_only(Place, tensor_at, places))

    @contextlib.contextmanager
    def capturing(self, pool: Pool) -> Iterator[None]:
        self._pool = pool
        self.capture_begin()
        with self.abandoned_on_error():
            yield
        self.capture_end()

    @contextlib.contextmanager
    def abandoned_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._stop()
            raise

    def _stop(self) -> Recorder:
        recorder, _capturing.recorder = _capturing.recorder, None
        assert recorder is not None
        recorder.__exit__(None, None, None)
        return recorder

    def _allocate(self, recorder: Recorder, outputs: set[Buffer]) -> dict[Buffer, torch.UntypedStorage]:
        self._memory, scratch = list(recorder.held), []
        for buffer in recorder.buffers.values():
            survivor = revive_storage(buffer.reference.cdata) if buffer.allocated else None
            if survivor is not None and buffer not in outputs:
                self._memory.append(survivor)
            elif buffer.allocated:
                scratch.append(buffer)
        offsets, size = plan([Lifetime(buffer.size, buffer.first, buffer.last) for buffer in scratch])
        arena = self._pool.reserve(size)
        self._memory.append(arena)
        moved = {buffer: arena.address + offset for buffer, offset in zip(scratch, offsets, strict=True)}
        return {
            each: borrow_cpu_storage(moved.get(each, each.address), each.size) for each in recorder.buffers.values()
        }

    def replay(self) -> Any:
        if self._tape is None:
            raise CaptureError("This graph has not been captured")
        copies = self._tape.replay()
        count("replays")
        return copies

    def copying(self, outputs: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        self._tape.add_outputs(outputs)
        return self.replay

    def reset(self) -> None:
        self._tape, self._memory = None, []


def _add_step(tape: Any, step: Step, tensor_at: Callable[[Place], Tensor]) -> None:
    args, kwargs, results = tree_map_only(Place, tensor_at, (step.args, step.kwargs, step.results))
    op = step.target
    tape.enter_module(step.origin.module)
    if isinstance(op, str):
        tape.add_kernel(op, kwargs, step.origin.op if step.origin.op.isidentifier() else op)
        return
    if not isinstance(op, OpOverload):
        tape.add_callback(functools.partial(_call_again, op, args, kwargs, results))
        return
    if op is aten.relu.default:
        # Its own out= form makes a temporary.
        op, args = aten.clamp_min.default, (*args, 0)
    if op in _COPIES:
        op, args, kwargs, results = aten.copy_.default, (results[0], args[0]), {}, ()
    elif len(results) == 1 and (direct := _out_variant(op)):
        op, kwargs, results = direct, {**kwargs, get_out_arg_names(direct)[0]: results[0]}, ()
    tape.add_operator(schema(op).name, schema(op).overload_name, tuple(args), kwargs, results)


def _call_again(function: Callable[..., Any], args: Any, kwargs: Any, destinations: Sequence[Tensor | None]) -> None:
    for destination, result in zip(destinations, tree_leaves(function(*args, **kwargs)), strict=False):
        if destination is None:
            continue
        if result.shape != destination.shape:
            raise RuntimeError(
                f"{function} gave a result of shape {list(result.shape)}, but {list(destination.shape)} when it was "
                "captured"
            )
        destination.copy_(result)


@functools.cache
def _out_variant(op: OpOverload) -> OpOverload | None:
    direct = op.namespace == "aten" and (torch.Tag.pointwise in op.tags or op.overloadpacket in _WRITE_DIRECTLY)
    # torch takes any name that ends in an underscore, such as __rshift__, for an op that writes in place.
    functional = not schema(op).is_mutable and not schema(op).name.endswith("_")
    return to_out_variant(op) if direct and functional else None


class CpuDevice:
    def __init__(self) -> None:
        self.pool, self.pool_lock = Pool(), threading.Lock()

    is_capturing = staticmethod(is_capturing)

    def capture(self, step: Callable[[], Sequence[Any]], borrowed: Sequence[Tensor]) -> Capture:
        graph = CpuGraph(self.pool)
        graph.capture_begin(borrowed)
        with graph.abandoned_on_error():
            results = step()
        try:
            return Capture(results, graph, graph.capture_end(results))
        except CaptureError as error:
            return Capture(results, failure=str(error))


DEVICE = CpuDevice()

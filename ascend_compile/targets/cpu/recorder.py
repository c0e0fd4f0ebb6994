"""Record the kernels and operators that a step runs, with where each operand lies."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ascend_compile._torch.distributed import collectives
from ascend_compile._torch.operators import (
    OpOverload,
    PrivateAten,
    TorchDispatchMode,
    call_composite,
    call_cpu_kernel,
    is_composite,
    schema,
)
from ascend_compile._torch.tensors import intercepts_ops, is_plain, storage_id, tree_leaves, tree_map_only
from ascend_compile.rewrite.nodes import ALLOCATIONS
from ascend_compile.rewrite.storage import is_foreign
from ascend_compile.targets.cpu.foreign import ForeignCall

aten = torch.ops.aten

_MOVES_MEMORY = {aten.set_, aten.resize_, aten.resize_as_}


@dataclass(eq=False)
class Buffer:
    """A storage that the step touches."""

    reference: StorageWeakRef
    address: int
    size: int
    first: int
    last: int
    allocated: bool
    """By the step itself, so that a replay may keep it elsewhere."""


@dataclass(frozen=True)
class Place:
    buffer: Buffer
    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int


@dataclass(frozen=True)
class Origin:
    """Where in a compiled graph a step comes from, for profiles."""

    op: str = ""
    module: str = ""


@dataclass
class Step:
    """A native kernel by name, an operator or a Python function, with places for its tensors."""

    origin: Origin
    target: str | Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: Sequence[Place | None] = ()


class Recorder(TorchDispatchMode):
    """Lets the step run, and lists what it launches. Host reads make the list useless, and set `failure`."""

    def __init__(self, borrowed: Sequence[Tensor] | None, opens: Callable[[OpOverload], bool]) -> None:
        """`opens` picks the operators whose Python body runs now only, as on a device, and not at each replay."""
        super().__init__()
        self.steps: list[Step] = []
        self.buffers: dict[int, Buffer] = {}
        self.held: list[torch.UntypedStorage] = []
        self.failure, self.paused, self.origin = "", False, Origin()
        self._borrowed, self._opens = set(map(storage_id, borrowed or ())), opens
        self._owns_the_rest = borrowed is not None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise Dynamo would run a compiled function's Python during a capture, and not its graph."""
        return True

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        """For a call that a replay makes again as a whole, so that the kernels it launches are not recorded too."""
        self.paused = True
        try:
            yield
        finally:
            self.paused = False

    def place(self, tensor: Tensor, *, allocated: bool = False) -> Place | None:
        if intercepts_ops(tensor) or tensor.layout != torch.strided or not tensor.is_cpu:
            return self._fail("a tensor is not a plain, dense CPU tensor")
        if tensor.is_conj() or tensor.is_neg() or tensor.is_quantized or tensor.is_nested:
            return self._fail("a tensor is conjugated, negated, quantised or nested")
        storage, now = tensor.untyped_storage(), len(self.steps)
        # The weak reference also keeps this id from being given to another storage.
        buffer = self.buffers.get(storage_id(tensor))
        if buffer is None:
            buffer = Buffer(StorageWeakRef(storage), storage.data_ptr(), storage.nbytes(), now, now, allocated)
            self.buffers[storage_id(tensor)] = buffer
            if not allocated and storage_id(tensor) not in self._borrowed:
                self.held.append(storage)
        elif buffer.address != storage.data_ptr():
            return self._fail("a tensor is resized")
        buffer.last = now
        return Place(buffer, tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def _fail(self, reason: str) -> Any:
        self.failure = self.failure or reason

    def add_kernel(self, name: str, operands: dict[str, Any]) -> None:
        placed = {key: self.place(each) if isinstance(each, Tensor) else each for key, each in operands.items()}
        self.steps.append(Step(self.origin, name, (), placed))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_composite(op) or self._opens(op):
            with self:
                return (call_composite if is_composite(op) else call_cpu_kernel)(op, *args, **kwargs)
        if "c10d" in op.namespace:
            op = partial(_finished_collective, op)
            self.add_call(op, args, kwargs, result := op(*args, **kwargs))
            return result
        if is_foreign(op) and not any(each.alias_info for each in schema(op).returns):
            return self._call_foreign(op, args, kwargs)
        result = op(*args, **kwargs)
        if op.is_view or op is PrivateAten.unsafe_view.default or op.namespace == "profiler":
            return result
        if op.overloadpacket in _MOVES_MEMORY:
            self._fail(f"{op} moves a tensor")
        elif reason := _host_read(op, args, result):
            self._fail(reason)
        elif op.overloadpacket in ALLOCATIONS:
            self.place(result, allocated=True)
        elif torch.Tag.inplace_view not in op.tags:
            self.add_call(op, args, kwargs, result)
        return result

    def _call_foreign(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        tree_map_only(Tensor, self.place, (args, kwargs))
        call = op if self.failure else ForeignCall(op, args, kwargs, self._graph_owns)
        with self.pausing():
            result = call(*args, **kwargs)
        result = tree_map_only(Tensor, _private_copy, result)
        if reason := _host_read(op, args, result):
            self._fail(reason)
        self.add_call(call, args, kwargs, result)
        return result

    def _graph_owns(self, tensor: Tensor) -> bool:
        storage = storage_id(tensor)
        return self.buffers[storage].allocated or (self._owns_the_rest and storage not in self._borrowed)

    def add_call(self, op: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        args, kwargs = tree_map_only(Tensor, self.place, (args, kwargs))
        operands = {each.buffer for each in tree_leaves((args, kwargs)) if isinstance(each, Place)}
        returned = tree_leaves(result)
        places = [self.place(each, allocated=True) if isinstance(each, Tensor) else None for each in returned]
        results = [place if place and place.buffer not in operands else None for place in places]
        self.steps.append(Step(self.origin, op, args, kwargs, results if any(results) else ()))


def _private_copy(result: Tensor) -> Tensor:
    if not is_plain(result) or 0 in result.stride():
        return result.clone()
    return result.new_empty_strided(result.shape, result.stride()).copy_(result)


def _finished_collective(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """A collective returns before it is done, and a recording would not hold the caller's wait for it."""
    result = op(*args, **kwargs)
    for each in tree_leaves(result):
        if isinstance(each, Tensor):
            collectives.wait_tensor(each)
        elif isinstance(each, torch.ScriptObject):
            torch.distributed.Work.unbox(each).wait()
    return result


def _host_read(op: OpOverload, args: Any, result: Any) -> str | None:
    if any(isinstance(each, bool | int | float | complex) for each in tree_leaves(result)):
        return (
            f"{op} reads a value on the host"
            if torch.Tag.data_dependent_output in op.tags or op.namespace != "aten"
            else None
        )
    if op is aten.index.Tensor and all(each is None or each.dtype.itemsize > 1 for each in args[1]):
        return None
    return f"the shape of {op}'s result depends on data" if torch.Tag.dynamic_output_shape in op.tags else None

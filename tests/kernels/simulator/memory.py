"""Memories and strided views of them. Every access is checked for bounds and for races, to the byte."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tests.kernels.simulator.errors import BoundsError, RaceError

BLOCK_BYTES = 32
# NumPy has no bfloat16, so its bits are kept as integers. A vector of i1 is packed, eight to a byte.
STORED_AS = {
    "f32": np.float32,
    "f16": np.float16,
    "bf16": np.uint16,
    "i64": np.int64,
    "index": np.int64,
    "i32": np.int32,
    "i16": np.int16,
    "i8": np.int8,
    "i1": np.uint8,
}
BITS = {element: 8 * np.dtype(dtype).itemsize for element, dtype in STORED_AS.items()} | {"i1": 1}
FLOATS = ("f32", "f16", "bf16")


def encode(values, element):
    """Values as memory holds them. A float is rounded to the nearest, and a tie to even."""
    if element != "bf16":
        return np.asarray(values).astype(STORED_AS[element], copy=False)
    values = np.asarray(values, np.float32)
    bits = values.view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def decode(stored, element):
    """A copy of what memory holds, with every float as float32."""
    if element == "bf16":
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32 if element in FLOATS else stored.dtype)


def round_up(count, multiple):
    return -(-count // multiple) * multiple


def dense_strides(sizes):
    strides = [1] * len(sizes)
    for axis in reversed(range(len(sizes) - 1)):
        strides[axis] = strides[axis + 1] * sizes[axis + 1]
    return tuple(strides)


class Memory:
    def __init__(self, name, data):
        self.name, self.bytes = name, data
        # For each pipe, the views that it has accessed, each with its last instruction to do so. The latest is last.
        self._reads, self._writes = {}, {}

    @classmethod
    def poisoned(cls, name, size, poison):
        return cls(name, np.full(size, poison, np.uint8))

    def record_read(self, pipe, view):
        for other, earlier in _unordered(pipe, view, self._writes):
            raise RaceError(f"{pipe} reads {earlier} while {other} may still write them")
        _remember(pipe, view, self._reads)

    def record_write(self, pipe, view, stored):
        for other, earlier in _unordered(pipe, view, self._reads):
            raise RaceError(f"{pipe} writes {earlier} while {other} may still read them")
        for other, earlier in _unordered(pipe, view, self._writes):
            # Both vector cores run the stores that the compiler does not split. If they agree, either may come last.
            if not (other is not pipe and other.name == pipe.name and earlier == view and view.holds(stored)):
                raise RaceError(f"{pipe} writes {earlier} while {other} may still write them")
        _remember(pipe, view, self._writes)


def _remember(pipe, view, histories):
    history = histories.setdefault(pipe, {})
    history.pop(view, None)
    history[view] = pipe.issued


def _unordered(pipe, view, histories):
    """The earlier accesses that share a byte with this one, and that need not have finished."""
    for other, history in histories.items():
        finished = pipe.finished.get(other, 0)
        for earlier, instruction in reversed(history.items()):
            if instruction <= finished:
                break
            if (other is not pipe or instruction < pipe.issued) and view.overlaps(earlier):
                yield other, earlier


@dataclass(frozen=True)
class View:
    """A memref. Its buffer is the memory's bytes from `start` up to `end`. The offset and strides count elements."""

    memory: Memory
    start: int
    end: int
    element: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def __str__(self):
        return f"bytes {self._span[0]} to {self._span[1]} of {self.memory.name}"

    @classmethod
    def dense(cls, memory, start, element, sizes):
        """A new buffer, which owns whole blocks."""
        size = round_up(math.prod(sizes) * BITS[element], 8 * BLOCK_BYTES) // 8
        return cls(memory, start, start + size, element, tuple(sizes), dense_strides(sizes))

    def reshaped(self, sizes, strides, shift=0):
        return View(self.memory, self.start, self.end, self.element, tuple(sizes), tuple(strides), self.offset + shift)

    def element_at(self, indices):
        return self.reshaped((), (), sum(index * stride for index, stride in zip(indices, self.strides, strict=True)))

    @property
    def address(self):
        return self.start + self.offset * BITS[self.element] // 8

    @cached_property
    def _span(self):
        reaches = [(size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True)]
        first = self.offset + sum(each for each in reaches if each < 0)
        last = self.offset + sum(each for each in reaches if each > 0)
        bits = BITS[self.element]
        return self.start + first * bits // 8, self.start + round_up((last + 1) * bits, 8) // 8

    @cached_property
    def _array(self):
        """The elements in place, or for packed bits the bytes that they span."""
        low, high = self._span
        if min(self.sizes, default=1) < 0:
            raise BoundsError(f"a view of {self.memory.name} has the sizes {self.sizes}")
        if low < max(self.start, 0) or high > min(self.end, len(self.memory.bytes)):
            raise BoundsError(
                f"{self} leave their buffer, {self.start} to {self.end}, or its {len(self.memory.bytes)} bytes"
            )
        if self.element == "i1":
            return self.memory.bytes[low:high]
        strides = [stride * BITS[self.element] // 8 for stride in self.strides]
        return np.ndarray(self.sizes, STORED_AS[self.element], self.memory.bytes, self.address, strides)

    def overlaps(self, other):
        (low, high), (other_low, other_high) = self._span, other._span
        return low < other_high and other_low < high and np.shares_memory(self._array, other._array)

    def holds(self, stored):
        return self._array.tobytes() == np.broadcast_to(stored, self.sizes).tobytes()

    def _among(self, bits):
        return np.ndarray(self.sizes, np.bool_, bits, self.offset % 8, self.strides)

    def read(self, pipe):
        if 0 in self.sizes:
            return decode(np.empty(self.sizes, STORED_AS[self.element]), self.element)
        array = self._array
        self.memory.record_read(pipe, self)
        if self.element == "i1":
            return self._among(np.unpackbits(array, bitorder="little"))
        return decode(array, self.element)

    def write(self, pipe, values):
        self.write_encoded(pipe, encode(values, self.element))

    def write_encoded(self, pipe, stored):
        if 0 in self.sizes:
            return
        array = self._array
        self.memory.record_write(pipe, self, stored)
        if self.element == "i1":
            bits = np.unpackbits(array, bitorder="little")
            self._among(bits)[...] = stored
            stored = np.packbits(bits, bitorder="little")
        array[...] = stored

    def poison(self, pipe, poison):
        self.write_encoded(pipe, np.full(8, poison, np.uint8).view(STORED_AS[self.element])[0])

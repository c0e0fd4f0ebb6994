"""Scratch memory for captured graphs, which goes back to the system when they are dropped."""

import mmap
import os
import threading
import weakref

import torch
from torch import Tensor

# Pages that are never touched cost nothing, so an arena reserves enough for larger graphs to join it later.
_RESERVED_BYTES = 1 << 30

# Re-entrant, since the garbage collector may drop a graph while this thread reserves memory for another.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _Arena:
    def __init__(self, size: int) -> None:
        self._pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        # An arena outlives the mode of the capture that made it.
        with torch.inference_mode(False):
            self.bytes = torch.frombuffer(self._pages, dtype=torch.uint8)
        self.claims: list[int] = []

    def release(self, size: int) -> None:
        with _lock:
            self.claims.remove(size)
            needed = -(-max(self.claims, default=0) // mmap.PAGESIZE) * mmap.PAGESIZE
            if size > needed:
                self._pages.madvise(mmap.MADV_DONTNEED, needed, size - needed)


class Reservation:
    """The first bytes of an arena, for as long as this object lives."""

    def __init__(self, arena: _Arena, size: int) -> None:
        self.address = arena.bytes.data_ptr()
        with _lock:
            arena.claims.append(size)
        weakref.finalize(self, arena.release, size).atexit = False


class Pool:
    """Scratch memory for graphs that never replay at the same time."""

    def __init__(self) -> None:
        self._arena: _Arena | None = None
        self.used_bytes = 0
        """The most that any graph has needed."""

    def reserve(self, size: int) -> Reservation:
        if self._arena is None or size > len(self._arena.bytes):
            self._arena = _Arena(max(2 * size, _RESERVED_BYTES))
        self.used_bytes = max(self.used_bytes, size)
        return Reservation(self._arena, size)

    def scratch(self) -> Tensor:
        """The bytes that live graphs use. Nothing in them survives from one replay to the next."""
        if self._arena is None:
            return torch.empty(0, dtype=torch.uint8)
        return self._arena.bytes[: max(self._arena.claims, default=0)]

"""Sleep mode on a CPU: pages go back to the system and their addresses stay, so captured graphs stay right."""

import ctypes
import mmap
from collections.abc import Iterable

from torch import Tensor

_madvise = ctypes.CDLL(None, use_errno=True).madvise


def release(tensors: Iterable[Tensor]) -> int:
    """Their contents are lost. Gives the number of bytes that were freed."""
    freed = 0
    for address, size in {
        each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors
    }.items():
        # The pages at either end may hold something else too.
        first = address + -address % mmap.PAGESIZE
        length = (address + size - first) // mmap.PAGESIZE * mmap.PAGESIZE
        if length > 0:
            if _madvise(ctypes.c_void_p(first), ctypes.c_size_t(length), mmap.MADV_DONTNEED):
                raise OSError(ctypes.get_errno(), "Sleep mode could not release a tensor's memory")
            freed += length
    return freed

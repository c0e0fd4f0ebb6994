"""The memory that tensors cover."""

import bisect
import functools
import types
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
from torch import Tensor

from ascend_compile._torch.tensors import compute_required_storage_length

_MOST_SOLVER_STEPS = 10_000


def span_length(tensor: Tensor) -> int:
    """How many elements lie from the tensor's first to its last, gaps included."""
    if tensor.is_contiguous():
        return tensor.numel()
    return int(compute_required_storage_length(tensor.shape, tensor.stride(), 0))


def span_bytes(tensor: Tensor) -> int:
    return span_length(tensor) * tensor.element_size()


class Spans:
    """The spans of some tensors, sorted so that one search says whether another meets any."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        spans = sorted((each.data_ptr(), span_bytes(each)) for each in tensors)
        self._starts = [start for start, _ in spans]
        self._ends = [0, *accumulate((start + size for start, size in spans), max)]

    def meet(self, start: int, size: int) -> bool:
        return self._ends[bisect.bisect_left(self._starts, start + size)] > start


def may_overlap_itself(tensor: Tensor) -> bool:
    """False if each dimension steps over all that the finer ones cover, as in any slice or permutation."""
    if tensor.is_contiguous():
        return False
    covered = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < covered:
            return True
        covered += stride * (size - 1)
    return False


def share_elements(first: Tensor, second: Tensor) -> bool:
    """Not if their elements only interleave, as the keys and values of one cache may. True if too hard to decide."""
    distance = second.data_ptr() - first.data_ptr()
    return first.device == second.device and _intersect(_geometry(first), _geometry(second), distance)


_Geometry = tuple[Sequence[int], Sequence[int], int]


def _geometry(tensor: Tensor) -> _Geometry:
    return tuple(tensor.shape), tensor.stride(), tensor.element_size()


@functools.lru_cache(1024)
def _intersect(first: _Geometry, second: _Geometry, distance: int) -> bool:
    def array(shape: Sequence[int], strides: Sequence[int], itemsize: int, address: int) -> np.ndarray:
        # NumPy solves for a common address, and reads none.
        steps = tuple(stride * itemsize for stride in strides)
        interface = {"shape": shape, "strides": steps, "typestr": f"V{itemsize}", "data": (address, True), "version": 3}
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))

    origin = 1 + abs(distance)
    return bool(np.may_share_memory(array(*first, origin), array(*second, origin + distance), _MOST_SOLVER_STEPS))

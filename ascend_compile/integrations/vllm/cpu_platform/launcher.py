"""Stand a NumPy or PyTorch function in for one of vLLM's Triton kernels."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ascend_compile.targets.cpu.graph import launch, launch_python

Array = NDArray[Any]

REPLACEMENTS: dict[str, Any] = {}
"""By the qualified name of what each replaces."""


class Launcher:
    """`launcher[grid](*args, CONSTANT=...)` calls `function(grid, *args, constant=...)`.

    Integer and bool tensors arrive as arrays. Floats stay tensors, since NumPy has no bfloat16.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return functools.partial(launch_python, self._run, grid)

    def _run(self, grid: Any, *args: Any, **constants: Any) -> None:
        arrays = [each.numpy() if isinstance(each, Tensor) and not each.is_floating_point() else each for each in args]
        self._function(grid, *arrays, **{name.lower(): value for name, value in constants.items()})


def replaces(kernel: str, package: str = "vllm.v1.worker.gpu") -> Callable[[Callable[..., None]], Callable[..., None]]:
    def register(function: Callable[..., None]) -> Callable[..., None]:
        REPLACEMENTS[f"{package}.{kernel}"] = Launcher(function)
        return function

    return register


def table_row(address: Any, stride: Any, row: Any) -> Array:
    """A row of an int32 table that a kernel is given by its address."""
    start = int(address) + 4 * int(stride) * int(row)
    return np.frombuffer(memoryview((ctypes.c_char * (4 * int(stride))).from_address(start)), np.int32)


def launch_native(kernel: str, **operands: Array | Tensor) -> None:
    launch(kernel, **{name: torch.as_tensor(each) for name, each in operands.items()})

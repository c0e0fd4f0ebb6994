"""Stand a NumPy or PyTorch function in for one of vLLM's Triton kernels."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.triton_utils.dispatcher import register_kernels

from ascend_compile import foreign
from ascend_compile.integrations.vllm import fit, patches
from ascend_compile.integrations.vllm.patching import StandIn, parameters
from ascend_compile.targets.cpu.graph import launch, launch_python

Array = NDArray[Any]


class ByName:
    """Takes the arguments of one of vLLM's functions, and gives ours those that it names."""

    def __init__(self, row: StandIn) -> None:
        theirs, self.original, self._function = row.theirs, foreign.original(*row.place), row.value
        self._positions, self._deferring = [each.name for each in theirs.values()], row.defers.split()
        self._defaults = {each.name: each.default for each in theirs.values() if each.default is not each.empty}
        self._defaults |= row.lacks
        self._taken = [
            theirs[name].name if name in theirs else name for name in parameters(row.value) if name != "grid"
        ]

    def _bind(self, args: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
        return self._defaults | dict(zip(self._positions, args, strict=False)) | keywords

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        given = self._bind(args, keywords)
        if any(given[name] is not self._defaults[name] for name in self._deferring):
            return self.original(*args, **keywords)
        return self._function(*(given[name] for name in self._taken))


class Launcher(ByName):
    """For a Triton kernel. Integer and bool tensors arrive as arrays. Floats stay tensors: NumPy has no bfloat16."""

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return functools.partial(launch_python, self._run, grid)

    def _run(self, grid: Any, *args: Any, **constants: Any) -> None:
        values = map(self._bind(args, constants).__getitem__, self._taken)
        self._function(
            grid,
            *[each.numpy() if isinstance(each, Tensor) and not each.is_floating_point() else each for each in values],
        )


def replace_triton_kernels() -> None:
    rows = [row for row in fit.claim(patches.KERNELS) if isinstance(row, StandIn)]
    kinds = {row: Launcher if "grid" in parameters(row.value) else ByName for row in rows}
    register_kernels({row.name.replace(":", "."): kind(row) for row, kind in kinds.items()})


def table_row(address: Any, stride: Any, row: Any) -> Array:
    """A row of an int32 table that a kernel is given by its address."""
    start = int(address) + 4 * int(stride) * int(row)
    return np.frombuffer(memoryview((ctypes.c_char * (4 * int(stride))).from_address(start)), np.int32)


def launch_native(kernel: str, **operands: Array | Tensor) -> None:
    launch(kernel, **{name: torch.as_tensor(each) for name, each in operands.items()})

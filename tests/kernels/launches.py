"""Watch what a launcher allocates and launches. This works with stock Triton and with triton-ascend."""

import inspect
from dataclasses import dataclass
from unittest import mock

import torch
from triton.runtime.jit import KernelInterface


@dataclass(frozen=True)
class Launch:
    """A kernel with the arguments that its launcher gave it."""

    kernel: KernelInterface
    programs: int
    arguments: dict

    @property
    def name(self):
        return self.kernel.fn.__name__

    @property
    def constants(self):
        """What triton-ascend compiles in: constexprs, absent tensors, and a 1 unless the kernel opts out."""
        return {
            param.name: value
            for param, value in zip(self.kernel.params, self.arguments.values(), strict=True)
            if param.is_constexpr
            or value is None
            or (isinstance(value, int) and value == 1 and not param.do_not_specialize)
        }

    @property
    def runtime_arguments(self):
        return {name: value for name, value in self.arguments.items() if name not in self.constants}


def record_launches(launcher, *args, **kwargs):
    """Call a launcher without running its kernels. Return its result, still unwritten, and its launches."""
    launches = []

    def with_grid(kernel, grid):
        (programs,) = grid
        bind = inspect.signature(kernel.fn).bind
        return lambda *args, **kwargs: launches.append(Launch(kernel, programs, bind(*args, **kwargs).arguments))

    with mock.patch.object(KernelInterface, "__getitem__", with_grid):
        return launcher(*args, **kwargs), launches


def poisoned_allocations():
    """Make `new_empty` return NaN or a huge integer, so that whatever is left unwritten shows."""

    def poisoned(like, size, dtype=None):
        dtype = dtype or like.dtype
        return like.new_full(size, torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max, dtype=dtype)

    return mock.patch.object(torch.Tensor, "new_empty", poisoned)

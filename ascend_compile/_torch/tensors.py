"""Tensors, real and fake, and their storages."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._functorch import config as functorch_config
from torch._guards import detect_fake_mode
from torch._prims_common import compute_required_storage_length
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "borrow_cpu_storage",
    "compute_required_storage_length",
    "detect_fake_mode",
    "inside_transform",
    "intercepts_ops",
    "is_plain",
    "is_transformed",
    "revive_storage",
    "storage_id",
    "strict_fake_mode",
    "tree_leaves",
    "tree_map_only",
    "version_of",
    "without_logging_fake_errors",
]

is_transformed = torch._C._functorch.is_functorch_wrapped_tensor


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def revive_storage(weak_pointer: int) -> torch.UntypedStorage | None:
    """The storage behind a StorageWeakRef, if anything still holds it."""
    storage: torch.UntypedStorage | None = torch.UntypedStorage._new_with_weak_ptr(weak_pointer)
    return storage


def borrow_cpu_storage(address: int, size: int) -> torch.UntypedStorage:
    """Memory that someone else owns."""
    storage: Any = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)
    return storage


def version_of(tensor: torch.Tensor) -> int:
    """Grows with each write that autograd would notice."""
    return 0 if tensor.is_inference() else tensor._version


def inside_transform() -> bool:
    """Whether the caller is inside a torch.func transform, or may hold dual tensors."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_plain(value: Any) -> bool:
    """Whether this is a dense tensor whose elements lie in a storage of its own, where its strides say."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    return not (intercepts_ops(value) or value.is_nested or value.is_quantized or is_transformed(value))


def intercepts_ops(tensor: torch.Tensor) -> bool:
    """Whether this is a subclass with operators of its own, which may have no memory to read."""
    own = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return own and not isinstance(tensor, FakeTensor)


def strict_fake_mode() -> FakeTensorMode:
    """A mode without symbolic sizes, in which reading a tensor's values or its address raises."""
    with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


@contextlib.contextmanager
def without_logging_fake_errors() -> Iterator[None]:
    """A call that fails on fake tensors logs its traceback before it raises, even if the caller expects that."""
    was_disabled, fake_tensor.log.disabled = fake_tensor.log.disabled, True
    try:
        yield
    finally:
        fake_tensor.log.disabled = was_disabled

"""See the card's tensors as CPU tensors, so that PyTorch's CPU kernels can work on them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_compile._torch.operators import below_python_overrides
from ascend_compile._torch.tensors import borrow_cpu_storage


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Hides what a kernel does inside from the program's default device, its modes and autograd."""
    with below_python_overrides(), torch.inference_mode():
        yield


def is_on_card(value: Any) -> bool:
    return isinstance(value, Tensor) and value.device.type == "npu"


def host_view(value: Any) -> Any:
    """A tensor of the card as a CPU tensor over the same bytes. Call it inside `on_host`."""
    if not is_on_card(value):
        return value
    storage = value.untyped_storage()
    view = torch.empty(0, dtype=value.dtype)
    view.set_(
        borrow_cpu_storage(storage.data_ptr(), storage.nbytes()), value.storage_offset(), value.shape, value.stride()
    )
    return view.conj() if value.is_conj() else view


def each_operand(change: Callable[[Any], Any], value: Any) -> Any:
    """Like pytree's map, which would take most of a small kernel's time."""
    if type(value) is dict:
        return {name: each_operand(change, each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        changed = [each_operand(change, each) for each in value]
        return changed if isinstance(value, list) else tuple(changed)
    return change(value)


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    each_operand(lambda each: isinstance(each, Tensor) and found.append(each), value)  # type: ignore[func-returns-value]
    return found

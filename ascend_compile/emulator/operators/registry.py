"""Where stand-ins are listed, and the checks that they share."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ascend_compile.emulator.errors import CardError, NotEmulatedError
from ascend_compile.options import EMULATED_CHIP_VARIABLE

Function = TypeVar("Function", bound=Callable[..., Any])

FLOAT16S = (torch.float16, torch.bfloat16)
FLOATS = (*FLOAT16S, torch.float32)
DTYPE_OF_CODE = {1: torch.int8, 3: torch.int32, 5: torch.float16, 6: torch.float32, 12: torch.qint8, 15: torch.bfloat16}
"""Some operators take a dtype as its number in c10::ScalarType."""

STAND_INS: dict[str, Callable[..., Any]] = {}
"""By operator. Each is one launch, and is given CPU tensors over the card's memory."""
HOST_FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""For operators that are no single launch. Each is given the card's own tensors."""
HOST_STEPS: dict[str, Callable[..., tuple[Any, ...]]] = {}
"""For operators that take tensors on the host. Each turns the positional arguments into those of the launch."""
CARD_CHECKS: dict[str, Callable[..., None]] = {}
"""Limits on what only the card's own tensors show, such as their format."""
RETURNED_OPERANDS: dict[str, tuple[str, ...]] = {}
"""The caches that an operator writes and gives as its first results. Its stand-in gives empty tensors for them."""


def stand_in(*names: str) -> Callable[[Function], Function]:
    """By default for the operator of the function's name in torch_npu. An argument that it does not list raises."""

    def register(function: Function) -> Function:
        for name in names or [f"npu::{function.__name__}"]:
            STAND_INS[name] = functools.partial(_call, name, inspect.signature(function), function)
        return function

    return register


def _call(name: str, signature: inspect.Signature, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise NotEmulatedError(f"The stand-in for {name} does not cover this call: {error}.") from None
    try:
        return function(*args, **kwargs)
    except CardError as error:
        raise CardError(f"{name} needs {error}.") from None
    except NotEmulatedError as error:
        raise NotEmulatedError(f"The stand-in for {name} covers only {error}.") from None


def require(holds: Any, limit: str) -> None:
    """A limit that the vendor documents."""
    if not holds:
        raise CardError(limit)


def is_chip(*chips: str) -> bool:
    return os.environ.get(EMULATED_CHIP_VARIABLE, "A2") in chips


def covers_only(holds: Any, cases: str) -> None:
    """A limit of the stand-in, which the real operator does not have."""
    if not holds:
        raise NotEmulatedError(cases)


def require_floats(x: Tensor, fewest_dimensions: int = 1) -> None:
    require(x.dtype in FLOATS, "float32, float16 or bfloat16")
    require(fewest_dimensions <= x.dim() <= 8, f"{fewest_dimensions} to 8 dimensions")


def require_contiguous(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            require(tensor.is_contiguous(), f"a contiguous {name}, and its strides are {tensor.stride()}")


def require_dense_pages(**caches: Tensor | None) -> None:
    """The docs ask for contiguous caches. vllm-ascend passes ones whose pages lie apart, so those are taken too."""
    for name, cache in caches.items():
        if cache is not None:
            require(cache[:1].is_contiguous(), f"contiguous pages in {name}, and its strides are {cache.stride()}")

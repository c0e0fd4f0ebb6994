"""Sizes, tensors and models as a reader would name them."""

from collections.abc import Mapping, Sequence
from typing import Any


def readable_bytes(count: float) -> str:
    """With three digits, in decimal units."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} TB"


def name_of(model: Any) -> str:
    """A transformers model's name on the hub, or else a function's name, or else the name of the model's class."""
    owner = getattr(model, "__self__", model)
    return str(getattr(owner, "name_or_path", None) or getattr(owner, "__name__", type(owner).__name__))


def describe_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """The dtypes and shapes of its tensors, which tell its batch and its length."""
    named = [*(("", each) for each in args), *((f"{name}=", each) for name, each in kwargs.items())]
    tensors = [
        f"{name}{str(each.dtype).removeprefix('torch.')}{list(each.shape)}"
        for name, each in named
        if hasattr(each, "dtype") and not getattr(each, "is_nested", True)
    ]
    return f"one call with {', '.join(tensors)}" if tensors else "one call"

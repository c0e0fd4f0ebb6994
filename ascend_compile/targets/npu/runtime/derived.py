"""Weights that lowerings make of others. Those of frozen weights are made once, and shared by every graph."""

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ascend_compile import foreign
from ascend_compile._torch.operators import TorchDispatchMode, current_dispatch_mode
from ascend_compile._torch.tensors import storage_id, version_of
from ascend_compile.rewrite.inline import Inliner
from ascend_compile.targets.lowering import Function
from ascend_compile.targets.npu import vendor

_RECIPES: dict[str, Callable[..., Tensor]] = {}


class AllFrozen(TorchDispatchMode):
    """Under it, a lowering that is traced by itself takes every weight for frozen."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **kwargs or {})


def from_weights(recipe: Function) -> Function:
    """For a function of tensors, then floats, then at most one dtype. Unless frozen, it runs at each step."""
    _RECIPES[recipe.__name__] = recipe

    @functools.wraps(recipe)
    def derived(*args: Any) -> Any:
        mode, weights = current_dispatch_mode(), [each for each in args if isinstance(each, Tensor)]
        if not (mode.is_frozen(weights) if isinstance(mode, Inliner) else isinstance(mode, AllFrozen)):
            return recipe(*args)
        dtype = args[-1] if isinstance(args[-1], torch.dtype) else None
        return derive(recipe.__name__, weights, [each for each in args if isinstance(each, float)], dtype)

    return derived  # type: ignore[return-value]


def are_remade_at_each_step(*weights: Tensor) -> bool:
    """Whether the graph that is being lowered would have to derive from these weights again at each step."""
    return isinstance(mode := current_dispatch_mode(), Inliner) and not mode.is_frozen(weights)


def _follow(recipe: str, weights: Sequence[Tensor], numbers: Sequence[float], dtype: torch.dtype | None) -> Tensor:
    return _RECIPES[recipe](*weights, *numbers, *([dtype] if dtype else []))


@dataclass
class _Derived:
    result: Tensor
    versions: list[Hashable]
    make: Callable[[], Tensor]


_DERIVED: dict[Hashable, _Derived] = {}
STALE = threading.Event()
"""Set by whoever reloads weights behind autograd's back."""


def _weakly(weight: Tensor) -> Callable[[], Tensor]:
    """Gives the weight back, without keeping its memory alive."""
    storage: Any = weakref.ref(weight.untyped_storage())
    empty, place = weight.new_empty(0), (weight.storage_offset(), weight.shape, weight.stride())
    return lambda: empty.new_empty(0).set_(storage(), *place)


@functools.cache
def _loads() -> Counter[str]:
    """Counts calls of `load_state_dict` from now on. Tensors made in inference mode have no version to tell one by."""
    counts = Counter[str]()

    def counted(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        counts["calls"] += 1
        return load(*args, **kwargs)

    foreign.wrap(torch.nn.Module, "load_state_dict", counted)
    return counts


def _version(weight: Tensor) -> Hashable:
    """A storage that was freed by `resize_` may come back at another address."""
    return weight.data_ptr(), _loads()["calls"] if weight.is_inference() else version_of(weight)


def _look_up(recipe: str, weights: Sequence[Tensor], numbers: Sequence[float], dtype: torch.dtype | None) -> Tensor:
    refresh()
    # An address would not tell a weight from the one that had its memory before.
    places = ((storage_id(each), each.storage_offset(), each.shape, each.stride(), each.dtype) for each in weights)
    key, versions = (recipe, *places, *numbers, dtype), list(map(_version, weights))
    if (found := _DERIVED.get(key)) is None:
        sources = list(map(_weakly, weights))
        with torch.inference_mode(False), torch.no_grad():
            result = _follow(recipe, weights, numbers, dtype)
            # A clone would lose the NZ format, so only a result that is a view of its source is cloned.
            if storage_id(result) in map(storage_id, weights):
                result = result.clone()
        found = _DERIVED[key] = _Derived(
            result, versions, lambda: _follow(recipe, [each() for each in sources], numbers, dtype)
        )
        for each in weights:
            weakref.finalize(each.untyped_storage(), _DERIVED.pop, key, None)
    elif found.versions != versions:
        found.versions = versions
        found.result.copy_(found.make())
    return found.result


def refresh() -> None:
    """If they are stale, make all derived weights again, where captured graphs read them."""
    if STALE.is_set():
        STALE.clear()
        with torch.no_grad():
            for each in list(_DERIVED.values()):
                each.result.copy_(each.make())


def _result(recipe: str, weights: Sequence[Tensor], numbers: Sequence[float], dtype: torch.dtype | None) -> Tensor:
    return _follow(recipe, weights, numbers, dtype).clone()


derive = vendor.define("derive", _result, _look_up)

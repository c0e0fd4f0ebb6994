"""How many bytes a launch reads and writes, from its operands' shapes. Scratch memory is left out."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ascend_compile.emulator.host_memory import is_on_card, tensors_in

_SCRATCH = {"workspace"}
_CACHES = {"key_cache", "value_cache", "rotary_cache", "kv_cache", "kr_cache", "k_cache", "v_cache", "ckv_cache"}
CACHES_OF_ATTENTION = {*_CACHES, "key", "value", "key_rope"}
_GATHERS = {"embedding", "index", "index_select", "gather"}
_SCATTERS = {"index_put_", "_index_put_impl_", "index_copy_", "index_fill_", "index_add_", "scatter_", "scatter_add_"}


def operator_of(name: str) -> str:
    """Without its library and its overload."""
    return name.partition("::")[2].partition(".")[0]


def caches_among(operands: Mapping[str, Any]) -> set[str]:
    """The names that a paged cache may have in this call."""
    return CACHES_OF_ATTENTION if operands.get("block_table") is not None and "query" in operands else _CACHES


def bytes_moved(name: str, operands: Mapping[str, Any], results: Any = ()) -> int:
    operator = operator_of(name)
    tensors = {key: list(filter(is_on_card, tensors_in(value))) for key, value in operands.items()}
    tensors = {key: value for key, value in tensors.items() if value and key not in _SCRATCH}
    written = sum(map(bytes_of, tensors_in(results)))
    if operator in _GATHERS or operator in _SCATTERS or "scatter_nd_update" in operator:
        # The first operand is only touched where the others say.
        others = [bytes_of(each) for value in list(tensors.values())[1:] for each in value]
        return sum(others) + written + (written if operator in _GATHERS else max(others, default=0))

    rows, moved, seen = _rows(tensors), written, set()
    # A Triton kernel that is given indices looks up one row of a table for each token.
    looks_up = name.startswith("triton::") and any(map(_holds_indices, tensors_in(tensors)))
    for key, each in ((key, each) for key, value in tensors.items() for each in value):
        if (place := (each.data_ptr(), each.shape)) in seen:
            continue
        seen.add(place)
        if key in _CACHES:
            moved += rows * bytes_of_a_slot(each, operands)
        elif each.dim() > 1 and (looks_up or key.endswith(("cache", "_state"))):
            moved += bytes_of(each) * min(rows, len(each)) // max(len(each), 1)
        else:
            moved += bytes_of(each)
    return moved


def bytes_of(tensor: Tensor) -> int:
    return math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step) * tensor.itemsize


def bytes_of_a_slot(cache: Tensor, operands: Mapping[str, Any]) -> int:
    return int(math.prod(cache.shape[1:]) * cache.itemsize // (operands.get("block_size") or cache.shape[1]))


def _holds_indices(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.itemsize >= 4


def _rows(tensors: Mapping[str, list[Tensor]]) -> int:
    """The tokens that a launch works on. Every operator here takes a tensor with a row for each first."""
    first = next((value[0] for key, value in tensors.items() if key not in (*_CACHES, "state_ptr")), None)
    return len(first) if first is not None and first.dim() else 1

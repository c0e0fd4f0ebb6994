"""How many bytes a launch reads and writes, from its operands' shapes. Scratch memory is left out."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ascend_compile.emulator.activity import Traffic
from ascend_compile.emulator.host_memory import is_on_card, tensors_in

_SCRATCH = {"workspace", "partials", "log_sums", "records"}
_CACHES = {"key_cache", "value_cache", "rotary_cache", "kv_cache", "kr_cache", "k_cache", "ckv_cache"}
_CACHES_OF_ATTENTION = {*_CACHES, "key", "value", "key_rope"}
_GATHERS = {"embedding", "index", "index_select", "gather"}
_SCATTERS = {"index_put_", "_index_put_impl_", "index_copy_", "index_fill_", "scatter_", "npu_scatter_nd_update_"}
_STACKS_OF_EXPERTS = {"weight", "weight_scale", "scale", "bias", "weight1", "weight2", "scale1", "scale2"}


def caches_among(operands: Mapping[str, Any]) -> set[str]:
    """The names that a paged cache may have in this call."""
    return _CACHES_OF_ATTENTION if _is_paged_attention(operands) else _CACHES


def _is_paged_attention(operands: Mapping[str, Any]) -> bool:
    return operands.get("block_table") is not None and "query" in operands


def traffic_of(name: str, operands: Mapping[str, Any], results: Any = ()) -> Traffic:
    operator = name.partition("::")[2].partition(".")[0]
    is_attention = _is_paged_attention(operands)
    tensors = {key: list(filter(is_on_card, tensors_in(value))) for key, value in operands.items()}
    tensors = {key: value for key, value in tensors.items() if value and key not in _SCRATCH}
    written = sum(map(_bytes, tensors_in(results)))
    if operator in _GATHERS or operator in _SCATTERS:
        # The first operand is only touched where the others say.
        others = [_bytes(each) for value in list(tensors.values())[1:] for each in value]
        return Traffic(sum(others) + written + (written if operator in _GATHERS else max(others, default=0)), 0)

    rows = _rows(tensors)
    moved, per_position, seen = written, 0, set()
    for key, each in ((key, each) for key, value in tensors.items() for each in value):
        if (place := (each.data_ptr(), each.shape)) in seen:
            continue
        seen.add(place)
        if is_attention and key in _CACHES_OF_ATTENTION:
            per_position += _bytes_of_a_slot(each, operands)
        elif key in _CACHES:
            moved += rows * _bytes_of_a_slot(each, operands)
        elif _is_read_by_row(name, key, each, operands):
            moved += _bytes(each) * min(rows, len(each)) // max(len(each), 1)
        else:
            moved += _bytes(each)
    return Traffic(moved, per_position)


def _bytes(tensor: Tensor) -> int:
    return math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step) * tensor.itemsize


def _rows(tensors: Mapping[str, list[Tensor]]) -> int:
    """The tokens that a launch works on. Every operator here takes a tensor with a row for each first."""
    first = next((value[0] for key, value in tensors.items() if key not in _CACHES), None)
    return len(first) if first is not None and first.dim() else 1


def _bytes_of_a_slot(cache: Tensor, operands: Mapping[str, Any]) -> int:
    return int(math.prod(cache.shape[1:]) * cache.itemsize // (operands.get("block_size") or cache.shape[1]))


def _is_read_by_row(name: str, key: str, tensor: Tensor, operands: Mapping[str, Any]) -> bool:
    """Each row reads one expert's weights, and a Triton kernel looks up one row of a table for each token."""
    if name.startswith("triton::"):
        return tensor.dim() > 1
    takes_experts = "group_list" in operands or "weight1" in operands
    return takes_experts and key in _STACKS_OF_EXPERTS and tensor.dim() > 1

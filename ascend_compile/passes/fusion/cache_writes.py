"""The spellings of a write to a dense KV cache, for the rules that absorb one."""

from typing import Any

import torch
from torch.fx import Node

from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.nodes import arguments, calls, fake, tensor
from ascend_compile.rewrite.pattern import Call, Pattern

aten = torch.ops.aten


def write_of(fresh: Any = ...) -> Pattern:
    return (
        Call(aten.index_copy.default, ..., ..., ..., fresh)
        | Call(aten.index_put.default, ..., ..., fresh)
        | Call(aten.slice_scatter.default, ..., fresh)
    )


def _parts_of_write(emit: Emit, write: Node) -> tuple[Node, int, Any, Node]:
    """The cache, the dimension written along, the positions (a node or a range) and the new values."""
    if calls(write, aten.index_copy.default):
        cache, dim, positions, fresh = arguments(write)
    elif calls(write, aten.index_put.default):
        cache, indices, fresh, accumulate = arguments(write)
        require(not accumulate, "the write adds to the cache")
        given = [dim for dim, index in enumerate(indices) if index is not None]
        require(len(given) == 1, "the write indexes more than the token dimension")
        dim, positions = given[0], indices[given[0]]
        # Assignment drops the value's leading dimensions of size 1.
        fresh = emit.reshape(fresh, [1, 1, 1, 1, *tensor(fresh).shape][-4:])
    else:
        cache, fresh, dim, start, _, step = arguments(write)
        start = 0 if start is None else start
        require(not isinstance(start, Node) and emit.sizes.holds(start >= 0) and step == 1, "the slice is irregular")
        return cache, dim % 4, (start, start + tensor(fresh).shape[dim]), fresh
    indices = tensor(positions)
    require(indices.dim() == 1 and indices.dtype in (torch.int32, torch.int64), "the positions are not a vector")
    return cache, dim % 4, positions, fresh


def operands_of_writes(emit: Emit, keys: Node, values: Node, token_dim: int, dtype: torch.dtype) -> dict[str, Node]:
    """The operands of the `dense_write` that does the same."""
    require(keys is not values, "the keys and the values are one tensor")
    key_cache, dim, positions, key = _parts_of_write(emit, keys)
    value_cache, value_dim, value_positions, value = _parts_of_write(emit, values)
    require(dim == value_dim == token_dim, "the write is not along the token dimension")
    if isinstance(positions, tuple) and isinstance(value_positions, tuple):
        require(emit.sizes.equal(positions, value_positions), "keys and values are written at different positions")
        positions = emit(aten.arange.start, *positions, device=tensor(key_cache).device)
    else:
        require(positions is value_positions, "keys and values are written at different positions")
    if calls(keys, aten.index_put.default):
        # Indexing counts negative positions from the end; the op, like index_copy, takes none.
        from_end = emit(aten.add.Tensor, positions, tensor(key_cache).shape[dim])
        positions = emit(aten.where.self, emit(aten.lt.Scalar, positions, 0), from_end, positions)
    for cache, fresh in fake(((key_cache, key), (value_cache, value))):
        fits = emit.sizes.equal(fresh.shape, (*cache.shape[:dim], tensor(positions).shape[0], *cache.shape[dim + 1 :]))
        require(fits, "the new values broadcast")
        require(fresh.dtype == cache.dtype == dtype, "the cache's dtype is not the query's")
    return {"key": key, "value": value, "key_cache": key_cache, "value_cache": value_cache, "positions": positions}

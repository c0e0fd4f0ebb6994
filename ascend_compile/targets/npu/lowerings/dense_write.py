"""Lowerings of the write to a dense cache."""

import torch
from sympy import Eq
from torch import Tensor

from ascend_compile import ops
from ascend_compile.rewrite.inline import once_per_step
from ascend_compile.targets.limits import size_symbols
from ascend_compile.targets.lowering import lowering
from ascend_compile.targets.npu import vendor
from ascend_compile.targets.npu.limits import CONTIGUOUS_CACHES, LARGE_CHIPS

B, H, D, Dv, W = size_symbols("B H D Dv W")


@once_per_step
def _multiples(count: int, step: int, device: torch.device) -> Tensor:
    return torch.arange(0, count * step, step, device=device)


@once_per_step
def checked_positions(positions: Tensor, length: int) -> Tensor:
    """As int64. The vendor's writes check no position. Looked up, one outside its row is an error, as in eager."""
    return _multiples(length, 1, positions.device).index_select(0, positions)


@once_per_step
def _first_slots(rows: int, length: int, device: torch.device) -> Tensor:
    return _multiples(rows, length, device)[:, None]


@once_per_step
def dense_slots(positions: Tensor, rows: int, length: int) -> Tensor:
    """The slots of these positions in each row of a cache."""
    return (_first_slots(rows, length, positions.device) + checked_positions(positions, length)).flatten()


@once_per_step
def _indices(positions: Tensor, batch: int, heads: int, length: int) -> Tensor:
    entries, kv_heads = (torch.arange(count, device=positions.device) for count in (batch, heads))
    axes = (entries[:, None, None], kv_heads[None, :, None], checked_positions(positions, length)[None, None])
    return torch.stack([axis.expand(batch, heads, positions.shape[0]) for axis in axes], dim=-1)


@lowering(
    ops.dense_write,
    chips=LARGE_CHIPS,
    # GE would copy a cache to write a view of it.
    modes=("aclgraph", "eager"),
    needs=[CONTIGUOUS_CACHES],
    limits=[Eq(W, 1)],
    source="op-plugin docs, npu_scatter_pa_kv_cache",
)
def scatter_pa_kv_cache(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, positions: Tensor) -> None:
    """One launch for both caches, with each head of each batch entry as a block."""
    batch, heads, length, _ = key_cache.shape
    fresh = (each.reshape(-1, 1, each.shape[-1]).contiguous() for each in (key, value))
    blocks = (each.view(batch * heads, length, 1, each.shape[-1]) for each in (key_cache, value_cache))
    vendor.npu_scatter_pa_kv_cache(*fresh, *blocks, dense_slots(positions, batch * heads, length), cache_mode="Norm")


@lowering(
    ops.dense_write, chips=("A2", "A3"), limits=[Eq(W, 1), B * H * D * Dv > 0], source="op-plugin docs, scatter_update_"
)
def scatter_update(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, positions: Tensor) -> None:
    """The operator writes a run of positions from a given start, and one position is always a run."""
    starts = checked_positions(positions, key_cache.shape[2]).expand(key_cache.shape[0])
    for fresh, cache in ((key, key_cache), (value, value_cache)):
        vendor.scatter_update_(cache, starts, fresh, 2)


@lowering(ops.dense_write, modes=["ge"], source="op-plugin docs, npu_scatter_nd_update_")
def scatter_nd_update(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, positions: Tensor) -> None:
    for fresh, cache in ((key, key_cache), (value, value_cache)):
        vendor.npu_scatter_nd_update_(cache, _indices(positions, *cache.shape[:3]), fresh)


@lowering(ops.dense_write, modes=("aclgraph", "eager"), source="ATen")
def index_copy(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, positions: Tensor) -> None:
    for fresh, cache in ((key, key_cache), (value, value_cache)):
        cache.index_copy_(2, positions.long(), fresh)

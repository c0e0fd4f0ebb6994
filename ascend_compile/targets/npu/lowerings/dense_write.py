"""Lowerings of the write to a dense cache."""

from collections.abc import Callable
from typing import Any

import torch
from sympy import Eq
from torch import Tensor

from ascend_compile import ops
from ascend_compile.targets.lowering import size_symbols
from ascend_compile.targets.npu import vendor
from ascend_compile.rewrite.inline import once_a_step
from ascend_compile.targets.npu.limits import CONTIGUOUS_CACHES, LARGE_CHIPS, lowering

(W,) = size_symbols("W")


@once_a_step
def _for_each_batch_entry(positions: Tensor, batch: int) -> Tensor:
    return positions.expand(batch)


def _scatter_update(cache: Tensor, positions: Tensor, fresh: Tensor) -> None:
    vendor.scatter_update_(cache, _for_each_batch_entry(positions, cache.shape[0]), fresh, 2)


@once_a_step
def _places(positions: Tensor, batch: int, heads: int) -> Tensor:
    entries, kv_heads = (torch.arange(count, device=positions.device) for count in (batch, heads))
    axes = (entries[:, None, None], kv_heads[None, :, None], positions.long()[None, None])
    return torch.stack([axis.expand(batch, heads, positions.shape[0]) for axis in axes], dim=-1)


def _scatter_nd_update(cache: Tensor, positions: Tensor, fresh: Tensor) -> None:
    vendor.npu_scatter_nd_update_(cache, _places(positions, *cache.shape[:2]), fresh)


def _index_copy(cache: Tensor, positions: Tensor, fresh: Tensor) -> None:
    cache.index_copy_(2, positions.long(), fresh)


@once_a_step
def _first_slots(rows: int, length: int, device: torch.device) -> Tensor:
    return torch.arange(0, rows * length, length, device=device)[:, None]


def dense_slots(positions: Tensor, rows: int, length: int) -> Tensor:
    return (_first_slots(rows, length, positions.device) + positions).flatten()


def _each_cache(write: Callable[..., None]) -> Callable[..., None]:
    def run(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, positions: Tensor) -> None:
        write(keys, positions, key)
        write(values, positions, value)

    run.__name__ = write.__name__.lstrip("_")
    return run


def scatter_pa_kv_cache(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, positions: Tensor) -> None:
    """One launch for both caches, with each head of each batch entry as a block."""
    batch, heads, length, _ = keys.shape
    fresh = (each.reshape(-1, 1, each.shape[-1]).contiguous() for each in (key, value))
    blocks = (each.view(batch * heads, length, 1, each.shape[-1]) for each in (keys, values))
    vendor.npu_scatter_pa_kv_cache(*fresh, *blocks, dense_slots(positions, batch * heads, length), cache_mode="Norm")


_WRITES: list[tuple[Callable[..., None], dict[str, Any]]] = [
    (
        scatter_pa_kv_cache,
        # GE would copy a cache to write a view of it.
        {
            "chips": LARGE_CHIPS,
            "modes": ("aclgraph", "eager"),
            "needs": [CONTIGUOUS_CACHES],
            "limits": [Eq(W, 1)],
            "source": "op-plugin docs, npu_scatter_pa_kv_cache",
        },
    ),
    # scatter_update_ writes a run of positions from a given start, and one position is always a run.
    (
        _each_cache(_scatter_update),
        {"chips": ("A2", "A3"), "limits": [Eq(W, 1)], "source": "op-plugin docs, scatter_update_"},
    ),
    (_each_cache(_scatter_nd_update), {"modes": ["ge"], "source": "op-plugin docs, npu_scatter_nd_update_"}),
    (_each_cache(_index_copy), {"modes": ("aclgraph", "eager"), "source": "ATen"}),
]
for _write, _fields in _WRITES:
    lowering(ops.dense_write, **_fields)(_write)

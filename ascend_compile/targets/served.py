"""The shapes of a model that is served, as far as choosing a lowering and trying it depend on them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ascend_compile import ops

PAGED_ATTENTIONS = (ops.paged_attention, ops.paged_latent_attention, ops.partial_latent_attention)

Request = tuple[int, int]
"""Its new tokens and its length."""


@dataclass(frozen=True)
class PagedLayer:
    """One kind of attention layer. Layers that are equal in this take the same route, and get the same verdict."""

    op: ops.Op
    dtype: torch.dtype
    heads: int
    caches: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]
    """For each of its two caches, a block's shape and the cache's strides."""
    scalars: tuple[float, bool, int, float]
    """The scale, whether it is causal, the window and the softcap."""
    has_sinks: bool
    longest_context: int

    @property
    def block_size(self) -> int:
        return self.caches[0][0][0]

    @property
    def pages(self) -> int:
        return -(-self.longest_context // self.block_size)

    def largest_call(self, caches: Sequence[Tensor], tokens: int, requests: int) -> ops.Call:
        """For choosing a route. Only the caches have memory."""
        requests = tokens if self.op is ops.partial_latent_attention else requests
        table = torch.empty(requests, self.pages, dtype=torch.int32, device="meta")
        metadata = table, table.new_empty(requests), table.new_empty(requests + 1)
        return ops.Call(self.op, self._operands(tokens, caches, *metadata))

    def step(self, caches: Sequence[Tensor], requests: Sequence[Request]) -> tuple[Any, ...]:
        """The op's operands, with random queries. Requests take blocks of their own, as far as the caches go."""
        blocks = itertools.cycle(reversed(range(len(caches[0]))))
        table = torch.zeros(len(requests), self.pages, dtype=torch.int32)
        for row, (_, length) in zip(table, requests, strict=True):
            used = list(itertools.islice(blocks, -(-length // self.block_size)))
            row[: len(used)] = torch.tensor(used, dtype=torch.int32)
        lengths = torch.tensor([length for _, length in requests], dtype=torch.int32)
        starts = torch.tensor([0, *itertools.accumulate(tokens for tokens, _ in requests)], dtype=torch.int32)
        return self._operands(
            int(starts[-1]), caches, *(each.to(caches[0].device) for each in (table, lengths, starts))
        )

    def scratch_caches(self, blocks: int, device: Any) -> list[Tensor]:
        """A few blocks of random numbers, with the caches' strides."""
        return [
            self._random((blocks * strides[0],), device).as_strided((blocks, *shape), strides)
            for shape, strides in self.caches
        ]

    def _operands(self, tokens: int, caches: Sequence[Tensor], *metadata: Tensor) -> tuple[Any, ...]:
        device = metadata[0].device
        queries = [self._random((tokens, self.heads, each.shape[-1]), device) for each in caches]
        if self.op is ops.partial_latent_attention:
            return *queries, *caches, *metadata[:2], self.scalars[0]
        if self.op is ops.paged_latent_attention:
            return *queries, *caches, *metadata, *self.scalars[:3]
        return (
            queries[0],
            *caches,
            *metadata,
            self._random((self.heads,), device) if self.has_sinks else None,
            *self.scalars,
        )

    def _random(self, shape: Sequence[int], device: Any) -> Tensor:
        if torch.device(device).type == "meta":
            return torch.empty(shape, dtype=self.dtype, device=device)
        return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, self.dtype)


def largest_uncached_call(
    dtype: torch.dtype,
    tokens: int,
    requests: int,
    heads: int,
    kv_heads: int,
    size: int,
    sinks: Any,
    scalars: Sequence[Any],
) -> ops.Call:
    """As `PagedLayer.largest_call`, for an encoder's layer, which attends to this step's tokens alone."""
    query, key = (torch.empty(tokens, each, size, dtype=dtype, device="meta") for each in (heads, kv_heads))
    starts = torch.empty(requests + 1, dtype=torch.int32, device="meta")
    return ops.Call(ops.paged_attention, (query, key[None], key[None], None, starts[1:], starts, sinks, *scalars))


@dataclass(frozen=True)
class ServedModel:
    dtype: torch.dtype
    device: str
    heads: tuple[tuple[int, int, int], ...] = ()
    """Each kind of layer's query heads, KV heads and head size. A kernel is compiled for them."""
    layers: tuple[PagedLayer, ...] = ()

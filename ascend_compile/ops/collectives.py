"""Fusions with communication between ranks."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ascend_compile._torch.distributed import all_reduce, reduce_scatter
from ascend_compile.ops.definition import op
from ascend_compile.ops.matmul import linear, linear_result


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    """There are none outside a process group."""
    for args in linear.samples(dtype) if dist.is_initialized() else ():
        yield *args, dist.group.WORLD.group_name, dist.get_world_size()  # type: ignore[union-attr]


@op(fake=linear_result, samples=_samples, x="... K", weight="N K")
def linear_all_reduce(x: Tensor, weight: Tensor, bias: Tensor | None, group: str, ranks: int) -> Tensor:
    """The sum of `linear` over the `ranks` of the process group with this name."""
    return all_reduce(linear.reference(x, weight, bias), group)


def _scatter_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    if dist.is_initialized():
        x, weight = torch.randn(3 * dist.get_world_size(), 256, dtype=dtype), torch.randn(96, 256, dtype=dtype)
        yield x, weight, dist.group.WORLD.group_name, dist.get_world_size()  # type: ignore[union-attr]


@op(
    fake=lambda x, weight, ranks: x.new_empty(x.shape[0] // ranks, weight.shape[0]),
    samples=_scatter_samples,
    x="rows K",
    weight="N K",
)
def linear_reduce_scatter(x: Tensor, weight: Tensor, group: str, ranks: int) -> Tensor:
    """This rank's rows of the sum of `linear` over the ranks, as sequence parallelism needs them."""
    return reduce_scatter(linear.reference(x, weight, None), group, ranks)


# Other ranks wait for them, even where this one ignores the result.
torch.fx.node.has_side_effect(linear_all_reduce.functional)
torch.fx.node.has_side_effect(linear_reduce_scatter.functional)

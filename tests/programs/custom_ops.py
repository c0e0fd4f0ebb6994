"""Operators that the compiler cannot see into."""

import torch
from torch import Tensor

_TABLES = torch.tensor([2.0]), torch.tensor([-3.0])


@torch.library.custom_op("generated_programs::doubled", mutates_args=())
def doubled(x: Tensor) -> Tensor:
    return x.new_empty(x.shape).copy_(x + x)


@torch.library.custom_op("generated_programs::accumulate", mutates_args=["total"])
def accumulate(total: Tensor, term: Tensor) -> None:
    total.add_(term)


@torch.library.custom_op("generated_programs::exchange", mutates_args=["state"])
def exchange(state: Tensor, new: Tensor) -> Tensor:
    """Overwrite the state, and return what it held."""
    old = state.clone(memory_format=torch.contiguous_format)
    state.copy_(new)
    return old


@torch.library.custom_op("generated_programs::table", mutates_args=())
def table(which: Tensor) -> Tensor:
    """Return a tensor that outlives the call, so that its memory is not the compiler's to reuse."""
    return _TABLES[int(which)]


doubled.register_fake(lambda x: x.new_empty(x.shape))
exchange.register_fake(lambda state, new: state.new_empty(state.shape))
table.register_fake(lambda which: torch.empty(1))

"""Matrix products."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_compile.ops.definition import op, wide


def _result(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    yield torch.randn(1, 128, dtype=dtype), torch.randn(96, 128, dtype=dtype), None
    yield torch.randn(2, 9, 70, dtype=dtype), torch.randn(53, 70, dtype=dtype), torch.randn(53, dtype=dtype)


@op(fake=_result, samples=_samples, x="... K", weight="N K", bias="N")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x @ weight.T + bias."""
    return F.linear(wide(x), wide(weight), None if bias is None else wide(bias)).to(x.dtype).contiguous()

"""Rotary position embedding."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_compile.ops.definition import op, wide
from ascend_compile.ops.norm import rms_norm

HALVES, NEIGHBOURS, NEIGHBOURS_TO_HALVES = PAIRINGS = range(3)
"""Which channels turn together: (i, i + R/2); (2i, 2i + 1); or the latter, with results where the former has them."""


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for pairing in PAIRINGS:
        for x, angles in (
            (torch.randn(5, 4, 64), torch.randn(5, 1, 64)),
            (torch.randn(2, 3, 4, 128).transpose(1, 2), torch.randn(2, 1, 3, 128)),
            (torch.randn(3, 2, 40), torch.randn(3, 1, 10)),
        ):
            yield x.to(dtype), angles.cos().to(dtype), angles.sin().to(dtype), pairing


def neighbours_to_halves(x: Tensor) -> Tensor:
    return torch.cat((x[..., ::2], x[..., 1::2]), dim=-1)


def _result(x: Tensor, *_: Any) -> Tensor:
    """Keeps x's order of dimensions, as eager arithmetic does, so that the transposes around it stay views."""
    like = torch.empty_like(x)
    return like if like.stride(-1) == 1 else x.new_empty(x.shape)


@op(fake=_result, samples=_samples, x="... D", cos="... R", sin="... R")
def rope(x: Tensor, cos: Tensor, sin: Tensor, pairing: int) -> Tensor:
    """Rotate the first R channels of x in pairs.

    cos and sin hold a value for each of those channels, and broadcast over x's other dimensions.
    """
    rotated, passed = wide(x[..., : cos.shape[-1]]), x[..., cos.shape[-1] :]
    if pairing == NEIGHBOURS_TO_HALVES:
        rotated = neighbours_to_halves(rotated)
    if pairing == NEIGHBOURS:
        partners = torch.stack((-rotated[..., 1::2], rotated[..., ::2]), dim=-1).flatten(-2)
    else:
        low, high = rotated.chunk(2, dim=-1)
        partners = torch.cat((-high, low), dim=-1)
    return _result(x).copy_(torch.cat(((rotated * cos + partners * sin).to(x.dtype), passed), dim=-1))


def _normed_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for index, (x, *angles) in enumerate(_samples(dtype)):
        yield x, *angles, torch.randn(x.shape[-1], dtype=dtype), 1e-2, float(index % 2)


@op(fake=_result, samples=_normed_samples, x="... D", cos="... R", sin="... R", weight="D")
def norm_rope(
    x: Tensor, cos: Tensor, sin: Tensor, pairing: int, weight: Tensor | None, eps: float, weight_offset: float
) -> Tensor:
    """`rms_norm` of each head, then `rope`."""
    return _result(x).copy_(rope.reference(rms_norm.reference(wide(x), weight, eps, weight_offset), cos, sin, pairing))
